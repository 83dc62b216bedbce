"""The `--json` output of each command keeps every key that an earlier commit printed, with the same type."""

import pytest
from golden.archives import read_manifests
from golden.probes import run_json_command
from typer.main import get_command

from buzzasr.cli.main import app

STORED_OUTPUTS = {
    (commit, command): output
    for commit, manifest in read_manifests().items()
    for command, output in manifest.get("json_outputs", {}).items()
}


def get_json_type(value):
    return "number" if type(value) in (int, float) else type(value).__name__


def find_incompatibilities(stored, current, path="$"):
    """Yield the path of each value of `stored` that `current` lacks or has with another type.

    A stored null says nothing of the type. Arrays may differ in length, but must not have become empty.
    """
    if stored is None:
        return
    if get_json_type(stored) != get_json_type(current):
        yield f"{path} was {get_json_type(stored)}, and is {get_json_type(current)}"
    elif isinstance(stored, dict):
        for key, value in stored.items():
            if key in current:
                yield from find_incompatibilities(value, current[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is missing"
    elif isinstance(stored, list):
        if stored and not current:
            yield f"{path} is empty"
        for index, (stored_item, current_item) in enumerate(zip(stored, current, strict=False)):
            yield from find_incompatibilities(stored_item, current_item, f"{path}[{index}]")


def list_json_commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_json_commands(command, f"{prefix}{name} ")
        elif any("--json" in parameter.opts for parameter in command.params):
            yield f"{prefix}{name}"


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "command"), STORED_OUTPUTS)
def test_output_keeps_the_stored_keys_and_types(commit, command, open_archive):
    open_archive(commit)
    assert list(find_incompatibilities(STORED_OUTPUTS[commit, command], run_json_command(command))) == []


def test_every_command_with_json_has_a_stored_output():
    stored_commands = [command for _, command in STORED_OUTPUTS]
    names = list(list_json_commands(get_command(app)))
    assert "data check" in names
    assert [name for name in names if not any(command.startswith(f"{name} ") for command in stored_commands)] == []


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ({"rows": [{"cer": 1, "added": 2}], "url": "text"}, []),
        ({"rows": [{"cer": "1.5"}], "url": None}, ["$.rows[0].cer was number, and is str"]),
        ({"rows": [{"cer": None}], "url": None}, ["$.rows[0].cer was number, and is NoneType"]),
        ({"rows": []}, ["$.rows is empty", "$.url is missing"]),
    ],
)
def test_the_comparison_finds_removed_keys_and_changed_types(current, expected):
    assert list(find_incompatibilities({"rows": [{"cer": 1.5}], "url": None}, current)) == expected
