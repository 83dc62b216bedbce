"""Extract the fenced blocks of the user docs, and list the commands that the tests cannot run."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
# The blocks of the generated references are signatures, and not examples.
_PAGES_WITH_EXAMPLES = [page for page in PAGES if not page.name.endswith("-reference.md")]

# A regular expression for each kind of command that is only parsed, and the reason.
UNRUNNABLE_COMMANDS = {
    r"\bpip install |^python3? install\.py|^uv ": "installs packages",
    r"^(\S*/)?pytest\b": "runs this test suite",
    r"^python benchmarks/": "is a benchmark, which needs real corpora and an idle machine",
    r"^buzzasr .* (amharic|czech-part)( |$)": "reproduces a benchmark on a real corpus",
    r"^(ray start|srun) |^head=|^buzzasr .* --address ": "needs a Ray or Slurm cluster",
    r"^(torchrun|accelerate launch) ": "needs several GPUs",
    r"^buzzasr .* --push ": "uploads to the Hugging Face hub",
    r"^buzzasr .* --live$": "needs a microphone",
}
FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

_OPTIONAL_ARGUMENTS = re.compile(r"\[(--[^\]]*)\]")
_PLACEHOLDERS = {"MODEL": "runs/am", "CORPUS...": "my-corpus"}


@dataclass(frozen=True)
class Block:
    location: str
    language: str
    source: str


def read_blocks():
    blocks = []
    for page in _PAGES_WITH_EXAMPLES:
        markdown = page.read_text("utf-8")
        for match in FENCED_BLOCK.finditer(markdown):
            line_number = markdown.count("\n", 0, match.start()) + 1
            blocks.append(Block(f"{page.name}:{line_number}", match[1], textwrap.dedent(match[2])))
    return blocks


def split_commands(source):
    """Return the commands of an `sh` block, with their optional arguments included and placeholders replaced."""
    source = _OPTIONAL_ARGUMENTS.sub(r"\1", source.replace("\\\n", " "))
    for placeholder, value in _PLACEHOLDERS.items():
        source = source.replace(f" {placeholder} ", f" {value} ")
    return [line.strip() for line in source.splitlines() if split_words(line)]


def split_words(command):
    """Split as the shell does. An operator such as `|` or `&&` is a word, and comments are dropped."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return list(lexer)


def is_runnable(command):
    return not any(re.search(pattern, command) for pattern in UNRUNNABLE_COMMANDS)
