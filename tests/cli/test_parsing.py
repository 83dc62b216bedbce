from pathlib import Path

import pytest
from typer.core import TyperOption
from typer.main import get_command

from buzzasr import BuzzError
from buzzasr.cli import parsing
from buzzasr.cli.main import app, repeat_list_options


def list_commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, f"{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(list_commands(get_command(app)))


def parse_arguments(command_name, arguments):
    return COMMANDS[command_name].make_context(command_name, repeat_list_options(arguments.split())).params


def test_a_list_option_takes_several_values():
    expanded_arguments = repeat_list_options(["train", "c", "--text", "a", "b", "--out", "r", "--set", "x=1", "y=2"])
    assert " ".join(expanded_arguments) == "train c --text a --text b --out r --set x=1 --set y=2"


@pytest.mark.parametrize("command_name", COMMANDS)
def test_every_parameter_is_described_in_sentences(command_name):
    for parameter in COMMANDS[command_name].params:
        assert parameter.help.endswith("."), parameter.name


@pytest.mark.parametrize("command_name", COMMANDS)
def test_every_single_valued_option_rejects_two_values(command_name):
    for option in COMMANDS[command_name].params:
        if isinstance(option, TyperOption) and not option.multiple and not option.is_flag:
            with pytest.raises(BuzzError, match=f"{option.opts[0]} takes one value"):
                parse_arguments(command_name, f"{option.opts[0]}=1 {option.opts[-1]} 2")


def test_a_setting_rejects_two_values():
    with pytest.raises(BuzzError, match="--set gives seed different values"):
        parse_arguments("train", "corpus -l am --out run --set seed=1 alpha=1 --set seed=2")


def test_repeating_the_same_value_or_flag_is_accepted():
    assert parse_arguments("score", "a b -l am --language am --json --json")["language"] == "am"


@pytest.fixture
def windows_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "SHELL_EXPANDS_WILDCARDS", False)
    monkeypatch.chdir(tmp_path)
    for name in ("b.wav", "a.wav", "take[1].wav", "tx@1", "text.txt"):
        Path(name).touch()


@pytest.mark.parametrize(
    ("command_name", "arguments", "parameter", "expected"),
    [
        ("transcribe", "model *.wav", "audio", ["a.wav", "b.wav", "take[1].wav"]),
        ("transcribe", "model take[1]*.wav ?.wav", "audio", ["take[1].wav", "a.wav", "b.wav"]),
        ("transcribe", "model *.mp3 -", "audio", ["*.mp3", "-"]),
        ("train", "corpus -l am --out run --text *.txt", "text", ["text.txt"]),
        ("train", "corpus -l am --out run --tier tx@*", "tier", ["tx@*"]),
        ("sweep", "auto --out sweep --text text*", "text", ["text*"]),
    ],
)
def test_windows_wildcards_expand_in_paths_only(windows_directory, command_name, arguments, parameter, expected):
    assert list(map(str, parse_arguments(command_name, arguments)[parameter])) == expected


def test_a_wildcard_for_one_path_needs_one_match(windows_directory):
    assert str(parse_arguments("data align", "model a*.wav *.txt --out corpus")["audio"]) == "a.wav"
    with pytest.raises(BuzzError, match="matches 3 paths"):
        parse_arguments("data align", "model *.wav text.txt --out corpus")
