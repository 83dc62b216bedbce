"""Check that a command has the same arguments as the one that wrote an output directory."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from buzzasr.errors import BuzzError

Identity = Mapping[str, object]
"""Arguments by name. A value may be another `Identity`."""


def compute_digest(items: Iterable[object]) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the items' ASCII representations. Runs store these digests."""
    digest = hashlib.sha256()
    for item in items:
        digest.update(ascii(item).encode())
    return digest.hexdigest()[:16]


def list_changes(stored: Identity, requested: Identity, digest_keys: Collection[str] = ()) -> list[str]:
    """Describe each difference between two identities. The values of `digest_keys` are not shown."""
    changes = []
    for key in {**stored, **requested}:
        stored_value = stored.get(key)
        requested_value = requested.get(key)
        if stored_value == requested_value:
            continue
        if key in digest_keys:
            changes.append(f"the {key} has changed")
        elif isinstance(stored_value, Mapping) and isinstance(requested_value, Mapping):
            changes += [f"in {key}, {change}" for change in list_changes(stored_value, requested_value)]
        else:
            changes.append(f"{key} was {_format_value(stored_value)}, and is {_format_value(requested_value)}")
    return changes


def require_no_changes(changes: list[str], directory: Path, description: str, can_overwrite: bool = False) -> None:
    """Raise `BuzzError` if there are `changes`. `description` names what `directory` contains, such as "a sweep"."""
    if changes:
        remedy = "Give another --out, or --overwrite to replace it." if can_overwrite else "Give another --out."
        raise BuzzError(f"{directory} contains {description} with other settings: {'; '.join(changes)}. {remedy}")


def _format_value(value: object) -> object:
    return "not set" if value is None else value
