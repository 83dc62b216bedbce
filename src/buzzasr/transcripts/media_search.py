"""Find the recording of an annotation file. `transcribe` and the corpus readers share this search."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath

from buzzasr.audio import is_media
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import fold_name
from buzzasr.utils.io import list_visible_files
from buzzasr.utils.logging import log

MAX_SEARCHED_FILE_COUNT = 2_000_000

_MAX_ANCESTORS = 2
_MEDIA_DIRECTORY = re.compile(r"(audio|flac|media|mp[34]|recording|sound|video|wave?)s?([ _-]?files)?", re.I)
_ANNOTATION_DIRECTORY = re.compile(
    r"(annotation|eaf|elan|label|praat|srt|subtitle|textgrid|transcript|transcription|trs|vtt)s?([ _-]?files)?", re.I
)


class MissingRecordingError(BuzzError):
    """No file, or more than one, can be the recording. `expected_path` is what the annotation file names."""

    def __init__(self, message: str, expected_path: Path = Path()) -> None:
        super().__init__(message)
        self.expected_path = expected_path


@dataclass
class _DirectoryIndex:
    media_by_stem: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    document_suffixes: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The suffixes of the other files in each directory, except .txt, which any note has."""


class MediaSearch:
    """Lists each directory once, so use one instance for all the files of a corpus."""

    def __init__(self, corpus_directory: Path | None = None) -> None:
        self._corpus_directories = [Path(os.path.abspath(corpus_directory))] if corpus_directory else []
        self._indexes: dict[tuple[Path, bool], _DirectoryIndex] = {}
        self._logged_directories: set[Path] = set()
        self._media_directories: dict[Path, list[Path]] = {}

    def find_linked(self, document: Path, link: str) -> Path | None:
        """Return the media file with the base name of `link`, which may be a stale path or lack a suffix.

        A file with the same stem and another suffix counts as a converted copy.
        """
        link_path = parse_link(link)
        stem = link_path.stem if is_media(link_path.name) else link_path.name
        return self._find_by_stems(document, [stem], link_path)

    def find_by_stem(self, document: Path) -> Path | None:
        """Return the media file named like `document`: talk.wav for talk.srt, talk.ka.srt or talk_labels.txt."""
        stems = [document.stem]
        for _ in range(2):
            stems.append(os.path.splitext(stems[-1])[0])
        stems.append(re.sub(r"(?i)[ _-]labels?$", "", document.stem))
        return self._find_by_stems(document, list(dict.fromkeys(stems)), PurePosixPath(document.stem))

    def _find_by_stems(self, document: Path, stems: Sequence[str], link_path: PurePosixPath) -> Path | None:
        directory = Path(os.path.abspath(document.parent))
        for indexes in self._list_scopes(directory):
            for stem in stems:
                candidates = {
                    path
                    for index in indexes
                    for path in index.media_by_stem.get(fold_name(stem), [])
                    # Recorders reuse names such as ZOOM0001, so skip directories that have their own annotations.
                    if path.parent == directory
                    or document.suffix.lower() not in index.document_suffixes[str(path.parent)]
                }
                if candidates:
                    audio = _choose_candidate(document, sorted(candidates), link_path)
                    self._log_distant_match(document, audio)
                    # Keep a relative path relative, as the user gave it.
                    return audio if document.is_absolute() else Path(os.path.relpath(audio))
        return None

    def _log_distant_match(self, document: Path, audio: Path) -> None:
        if audio.parent != Path(os.path.abspath(document.parent)) and audio.parent not in self._logged_directories:
            self._logged_directories.add(audio.parent)
            log.info("Found recordings by name in %s, such as %s for %s.", audio.parent, audio.name, document)

    def _list_scopes(self, directory: Path) -> Iterator[list[_DirectoryIndex]]:
        """Yield the directories to search, nearest first."""
        yield [self._get_index(directory, is_recursive=False)]
        yield [self._get_index(directory)]
        for child in [directory, *directory.parents][:_MAX_ANCESTORS]:
            if _ANNOTATION_DIRECTORY.fullmatch(child.name):
                yield [self._get_index(child.parent)]
            else:
                yield [self._get_index(sibling) for sibling in self._list_media_directories(child.parent)]
        yield [self._get_index(corpus_directory) for corpus_directory in self._corpus_directories]

    def _list_media_directories(self, parent: Path) -> list[Path]:
        if parent not in self._media_directories:
            names = filter(_MEDIA_DIRECTORY.fullmatch, _list_names(parent))
            self._media_directories[parent] = [parent / name for name in names]
        return self._media_directories[parent]

    def _get_index(self, directory: Path, is_recursive: bool = True) -> _DirectoryIndex:
        if (directory, is_recursive) not in self._indexes:
            index = self._indexes[directory, is_recursive] = _DirectoryIndex()
            if is_recursive:
                files = list_visible_files(directory)
            else:
                files = (str(directory / name) for name in _list_names(directory))
            for file in islice(files, MAX_SEARCHED_FILE_COUNT):
                parent, name = os.path.split(file)
                stem, suffix = os.path.splitext(name)
                if is_media(name) and os.path.isfile(file):
                    index.media_by_stem[fold_name(stem)].append(Path(file))
                elif suffix.lower() != ".txt":
                    index.document_suffixes[parent].add(suffix.lower())
        return self._indexes[directory, is_recursive]


def parse_link(link: str) -> PurePosixPath:
    """Parse a path that was written on any operating system."""
    return PurePosixPath(link.replace("\\", "/"))


def _list_names(directory: Path) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(directory))
    return []


def _choose_candidate(document: Path, candidates: list[Path], link_path: PurePosixPath) -> Path:
    """Prefer the link's file name, then most directory names in common with the link and `document`, then WAV."""
    known_names = {fold_name(part) for part in (*link_path.parts[:-1], *Path(os.path.abspath(document)).parts[:-1])}

    def compute_score(path: Path) -> tuple[bool, int, bool]:
        shared_names = known_names.intersection(map(fold_name, path.parent.parts))
        has_linked_name = fold_name(path.name) == fold_name(link_path.name)
        return has_linked_name, len(shared_names), path.suffix.lower() == ".wav"

    best_score = max(map(compute_score, candidates))
    best_paths = [path for path in candidates if compute_score(path) == best_score]
    if len(best_paths) > 1:
        raise MissingRecordingError(
            f"{best_paths[0]} and {best_paths[1]} could both be the recording of {document}. "
            "Keep only the one that was annotated beside it.",
            document.parent / link_path.name,
        )
    return best_paths[0]
