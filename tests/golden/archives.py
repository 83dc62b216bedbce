"""Pack and extract the golden archives. Stored text has a placeholder instead of the directory's absolute path."""

import io
import json
import lzma
import tarfile
from pathlib import Path

FILES_DIRECTORY = Path(__file__).with_name("files")
INPUTS = "inputs"
ROOT_PLACEHOLDER = "/GOLDEN-ROOT"

_TEXT_SUFFIXES = (".json", ".jsonl", ".txt", ".log", ".md")


def get_archive_path(name):
    return FILES_DIRECTORY / f"{name}.tar.xz"


def read_manifests():
    """Map each commit to the description of what it wrote."""
    return {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(FILES_DIRECTORY.glob("*.json"))}


def write_archive(name, root, directory):
    """Archive the files under `directory` by their paths relative to `root`, without owners or times."""
    # Files of one name are adjacent, so that xz finds the repeated tokenizers.
    paths = sorted((path for path in directory.rglob("*") if path.is_file()), key=lambda path: (path.name, path))
    with tarfile.open(get_archive_path(name), "w:xz", preset=7 | lzma.PRESET_EXTREME) as archive:
        for path in paths:
            content = _replace_root(path, str(root), ROOT_PLACEHOLDER)
            if str(root).encode() in content:
                raise ValueError(f"{path} contains the absolute path {root}.")
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def extract_archive(name, root):
    with tarfile.open(get_archive_path(name)) as archive:
        archive.extractall(root, filter="data")
        paths = [root / member_name for member_name in archive.getnames()]
    for path in paths:
        path.write_bytes(_replace_root(path, ROOT_PLACEHOLDER, root.as_posix()))


def _replace_root(path, old_root, new_root):
    content = path.read_bytes()
    return content.replace(old_root.encode(), new_root.encode()) if path.suffix in _TEXT_SUFFIXES else content
