"""The metadata of a corpus: the YAML header of its README, and its licence."""

import os
import re
from collections.abc import Mapping
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import yaml

from buzzasr.corpus.download import format_licence
from buzzasr.errors import BuzzError
from buzzasr.utils.io import read_lines
from buzzasr.utils.logging import log

CARD_NAME = "README.md"

_LICENCE_NAME = re.compile(r"(?i)(licen[cs]e|copying)(-[\w-]+(\.\d)?)?(\.txt|\.md)?")


def read_front_matter(path: Path) -> Mapping[str, Any]:
    """Return the YAML header of the Markdown file `path`, or an empty mapping if it has none."""
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        if file.readline(16).removeprefix(b"\xef\xbb\xbf").strip() != b"---":
            return {}
    lines = takewhile(lambda line: line.rstrip() != "---", (line for _, line in islice(read_lines(path), 1, None)))
    text = "\n".join(lines)
    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        message = f"{path}: its YAML header is invalid ({' '.join(str(error).split())})."
        if "data_files" in text:
            raise BuzzError(f"{message} Correct it.") from error
        log.warning("%s It is not used.", message)
        return {}
    return content if isinstance(content, dict) else {}


def find_licence(directory: Path, root: Path | None = None) -> str | None:
    """Return the first line of a licence file, or else the card's `license`, in `directory` or above, up to `root`."""
    parents = [parent for parent in directory.parents if root and parent.is_relative_to(root)]
    for candidate in (directory, *parents):
        paths = sorted(candidate / name for name in os.listdir(candidate) if _LICENCE_NAME.fullmatch(name))
        lines = (line.strip("# \t") for path in paths if path.is_file() for _, line in read_lines(path))
        if licence := next(filter(None, lines), None):
            return licence
        if licence := format_licence(read_front_matter(candidate / CARD_NAME).get("license")):
            return licence
    return None
