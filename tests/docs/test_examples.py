"""Every `sh` and `python` block of the user docs runs, except the commands listed in UNRUNNABLE_COMMANDS."""

import re
from itertools import takewhile

import pytest
from docs.examples import REPOSITORY, UNRUNNABLE_COMMANDS, is_runnable, read_blocks, split_commands, split_words
from docs.running import SHELL_OPERATORS, limit_workloads, run_command, run_python
from docs.stand_ins import StandIns
from typer.main import get_command

from buzzasr.cli.main import app, repeat_list_options

BLOCKS = read_blocks()
PYTHON_BLOCKS = {block.location: block.source for block in BLOCKS if block.language == "python"}
SHELL_BLOCKS = {block.location: split_commands(block.source) for block in BLOCKS if block.language == "sh"}
RUNNABLE_LOCATIONS = [location for location, commands in SHELL_BLOCKS.items() if any(map(is_runnable, commands))]
COMMANDS = [command for commands in SHELL_BLOCKS.values() for command in commands]
BUZZASR_INVOCATION = re.compile(r"(?:^|[&|] |-m |\brun (?:-\S+ )*|bin/)buzzasr (.*)")

pytestmark = pytest.mark.xdist_group("docs")


@pytest.fixture(scope="module")
def shared_stand_ins(tmp_path_factory):
    return StandIns(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def stand_ins(shared_stand_ins, tmp_path, monkeypatch):
    """Enter a directory in which the default base is a local stand-in, and disable downloads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shared_stand_ins.create("openai/whisper-tiny")
    limit_workloads(monkeypatch, shared_stand_ins.base_directory)
    return shared_stand_ins


def parse_arguments(arguments):
    """Parse with the real command, without running it."""
    command = get_command(app)
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    command.make_context("buzzasr", repeat_list_options(arguments))


@pytest.mark.slow
@pytest.mark.parametrize("location", RUNNABLE_LOCATIONS)
def test_a_shell_example_succeeds(location, stand_ins):
    for command in filter(is_runnable, SHELL_BLOCKS[location]):
        run_command(command, stand_ins)


@pytest.mark.slow
@pytest.mark.parametrize("location", PYTHON_BLOCKS)
def test_a_python_example_raises_no_error(location, stand_ins):
    run_python(PYTHON_BLOCKS[location], location, stand_ins)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [("buzzasr evaluate runs/am absent", "failed: error: .*absent"), ("rmdir runs", "Add it to UNRUNNABLE_COMMANDS")],
)
def test_a_broken_or_unlisted_example_fails(command, message, stand_ins):
    with pytest.raises(AssertionError, match=message):
        run_command(command, stand_ins)


@pytest.mark.parametrize("command", sorted(set(filter(BUZZASR_INVOCATION.search, COMMANDS))))
def test_the_arguments_of_a_command_parse(command):
    words = split_words(BUZZASR_INVOCATION.search(command)[1])
    parse_arguments(list(takewhile(lambda word: word not in SHELL_OPERATORS, words)))


def test_every_script_that_an_example_names_exists():
    script_names = re.findall(r"\bpython3? (\S+\.py)", "\n".join(COMMANDS))
    assert script_names
    assert [name for name in script_names if not (REPOSITORY / name).is_file()] == []


@pytest.mark.parametrize("pattern", UNRUNNABLE_COMMANDS)
def test_an_unrunnable_pattern_matches_some_command(pattern):
    assert any(re.search(pattern, command) for command in COMMANDS)


def test_no_code_block_has_a_language_that_the_tests_ignore():
    languages = {"sh", "python", "json", "toml", "yaml", "text", "powershell"}
    assert [block.location for block in BLOCKS if block.language not in languages] == []
