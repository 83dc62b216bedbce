"""Tell machine text from text that a person has edited or confirmed.

Each segment that nobody has checked is written with the status `unchecked CHECKSUM`, where the checksum is that of its
text. An edit makes the checksum stale. A confirmation is `ok` as the status, or `[ok]` in the text.
"""

import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence

import regex

from buzzasr.text.normalization import find_word_offsets, normalize_whitespace
from buzzasr.text.scripts import UNSPACED
from buzzasr.transcripts.types import Segment

CONFIRMED = "ok"
UNCHECKED = "unchecked"

_CHECKSUM = regex.compile(r"\b[0-9]{1,7}-[0-9a-f]{8}\b")
_UNCHECKED_STATUS = regex.compile(rf"(?i){UNCHECKED}((?:\s+{_CHECKSUM.pattern})+)")
_CONFIRMED_STATUS = regex.compile(r"(?i)(?:\[?(?:all )?ok\]?|checked|confirmed)(?: ?(?:ok|checked|confirmed))*")
_FILE_STATUS = regex.compile(r"(?i)\[?all ok\]?")
_SEGMENT_MARK = regex.compile(r"(?i)\s*\[(?:all )?ok\]")
_FILE_MARK = regex.compile(r"(?i)\[all ok\]")
# What subtitle formats and their editors add or lose: speaker labels, word joiners, direction marks and spaces.
_SUBTITLE_MARKUP = regex.compile(r"^(?:\[[^\[\]]*\]:\s*)+|[\u2060\u200e\u200f\u202a-\u202e]")
_OPTIONAL_SPACE = regex.compile(rf"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
_NARROW_BRACES = str.maketrans("｛｝", "{}")


def compute_checksum(text: str) -> str:
    """Return the length and the CRC-32 of `text`. Files store it, so its definition must not change."""
    return _hash_key(_create_key(text))


def list_checksums(segments: Iterable[Segment]) -> list[str]:
    """Return the checksums of those `segments` that have unchecked text."""
    return [compute_checksum(segment.text) for segment in segments if segment.text and not segment.is_checked]


def format_checksums(checksums: Sequence[str]) -> str:
    """Return the status of a whole file that has the unchecked segments `checksums`."""
    return " ".join([UNCHECKED, *checksums]) if checksums else ""


def format_status(segment: Segment) -> str:
    """Return the status to store beside `segment`, which is empty if it has no text."""
    if not segment.text:
        return ""
    return CONFIRMED if segment.is_checked else format_checksums(list_checksums([segment]))


def parse_checksums(status: str) -> list[str]:
    """Return the checksums in `status`. Merging two annotations joins their statuses."""
    return [checksum for match in _UNCHECKED_STATUS.finditer(status) for checksum in match[1].lower().split()]


def remove_confirmation(text: str) -> str:
    """Return `text` without `[ok]` and `[all ok]`."""
    return _SEGMENT_MARK.sub("", text).strip() if _SEGMENT_MARK.search(text) else text


def is_file_confirmed(texts: Iterable[str], statuses: Iterable[str] = ()) -> bool:
    """Return whether one of `texts` has `[all ok]`, or one of `statuses` is `all ok`."""
    return any(map(_FILE_MARK.search, texts)) or any(_FILE_STATUS.fullmatch(_strip_status(item)) for item in statuses)


def find_unchecked(texts: Sequence[str], statuses: Sequence[Sequence[str]], checksums: Collection[str]) -> list[bool]:
    """Return whether each of `texts`, which are the consecutive segments of one speaker, is unchecked machine text.

    `statuses` has those that are stored at the time of each text. `checksums` are those of the whole transcript, and
    find the machine text that has no status, or that was moved, split or merged without an edit.
    """
    if not checksums:
        return [False] * len(texts)
    keys = [_create_key(remove_confirmation(text)) for text in texts]
    own_checksums = list(map(_hash_key, keys))
    results = list(map(_classify_by_status, texts, own_checksums, statuses, strict=True))
    undecided = [index for index, result in enumerate(results) if result is None]
    claimed = [checksum for checksum, result in zip(own_checksums, results, strict=True) if result is not None]
    unclaimed = subtract_checksums(checksums, claimed)
    known = set(unclaimed)
    unchanged = {index for index in undecided if own_checksums[index] in known}
    if len(unchanged) < len(undecided):
        # One part of a split segment may be confirmed, and the other not.
        indices = [index for index, result in enumerate(results) if not result]
        unchanged |= {indices[item] for item in _find_regrouped([keys[index] for index in indices], unclaimed)}
    return [index in unchanged if result is None else result for index, result in enumerate(results)]


def subtract_checksums(checksums: Iterable[str], removed: Iterable[str]) -> list[str]:
    """Return `checksums` in order, without one occurrence of each of `removed`."""
    counts = Counter(removed)
    remaining = []
    for checksum in checksums:
        counts[checksum] -= 1
        if counts[checksum] < 0:
            remaining.append(checksum)
    return remaining


def merge_checksums(stored: list[str], indexed: Iterable[str]) -> list[str]:
    """Return the checksums in a file, and then those that only the index still has."""
    return stored + subtract_checksums(indexed, stored)


def has_own_checksum(text: str, statuses: Iterable[str]) -> bool:
    """Return whether one of `statuses` marks exactly `text` as unchecked."""
    checksums = [checksum for status in statuses if not _is_confirmed(status) for checksum in parse_checksums(status)]
    return bool(checksums) and compute_checksum(text) in checksums


def has_unchecked_passage(text: str, checksums: Collection[str]) -> bool:
    """Return whether untimed `text`, which is used as a whole, still has a segment of machine text."""
    if not checksums or _SEGMENT_MARK.search(text):
        return False
    key = _create_key(text)
    if len(checksums) == 1:
        # Words that were added to the only segment are an edit of it.
        return _hash_key(key) in checksums
    lengths = _list_lengths(checksums)
    known = set(checksums)
    starts = [0, *find_word_offsets(key)]
    return any(_hash_key(key[start : start + length]) in known for start in starts for length in lengths)


def _create_key(text: str) -> str:
    text = normalize_whitespace(_SUBTITLE_MARKUP.sub("", text.strip()).translate(_NARROW_BRACES))
    return _OPTIONAL_SPACE.sub("", text)


def _hash_key(key: str) -> str:
    return f"{len(key)}-{zlib.crc32(key.encode(errors='replace')):08x}"


def _list_lengths(checksums: Iterable[str]) -> list[int]:
    return sorted({int(checksum.partition("-")[0]) for checksum in checksums}, reverse=True)


def _strip_status(status: str) -> str:
    """Return what a person has added to `status`, or written in place of it."""
    return normalize_whitespace(_CHECKSUM.sub("", _UNCHECKED_STATUS.sub("", status)))


def _is_confirmed(status: str) -> bool:
    return bool(_CONFIRMED_STATUS.fullmatch(_strip_status(status)))


def _classify_by_status(text: str, checksum: str, statuses: Sequence[str]) -> bool | None:
    """Return whether `text` is unchecked, or None if its marks and `statuses` do not decide that."""
    statuses = [status for status in statuses if status.strip()]
    if _SEGMENT_MARK.search(text) or (statuses and all(map(_is_confirmed, statuses))):
        return False
    # A remark such as "ask again" has replaced the checksum, and confirms nothing.
    has_remark = any(not parse_checksums(status) and not _is_confirmed(status) for status in statuses)
    return True if has_remark or any(checksum in parse_checksums(status) for status in statuses) else None


def _find_regrouped(keys: Sequence[str], checksums: Sequence[str]) -> list[int]:
    """Return the indices of the `keys` that consist entirely of machine segments with other boundaries."""
    lengths = _list_lengths(checksums)
    ranks = defaultdict[str, deque[int]](deque)
    for rank, checksum in enumerate(checksums):
        ranks[checksum].append(rank)
    spans = []
    parts = []
    offset = 0
    for index, key in enumerate(keys):
        is_joined = not index or _OPTIONAL_SPACE.search(f"{keys[index - 1][-1:]} {key[:1]}")
        parts.append(key if is_joined else f" {key}")
        offset += len(parts[-1])
        spans.append((offset - len(key), offset))
    text = "".join(parts)
    is_covered = bytearray(character == " " for character in text)
    position = 0
    for start, stop in spans:
        position = max(position, start)
        while position < stop:
            candidates = {_hash_key(text[position : position + length]) for length in lengths}
            if not (matches := [checksum for checksum in candidates if ranks.get(checksum)]):
                break
            # Each machine segment matches once, and the earliest first.
            checksum = min(matches, key=lambda checksum: ranks[checksum][0])
            ranks[checksum].popleft()
            [length] = _list_lengths([checksum])
            is_covered[position : position + length] = b"\1" * length
            position += length
            if text.startswith(" ", position):
                position += 1
    return [index for index, (start, stop) in enumerate(spans) if start < stop and all(is_covered[start:stop])]
