"""The input and output types of readers, and the parsing of split and locale names."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from buzzasr.audio import is_media
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.types import SPLITS, UNCHECKED_TEXT, Fault, Problem, Utterance
from buzzasr.errors import BuzzError
from buzzasr.text.languages import find_language
from buzzasr.text.normalization import normalize_whitespace
from buzzasr.transcripts.types import Annotation
from buzzasr.utils.io import list_visible_files
from buzzasr.utils.logging import log

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# Only these words can follow the split, because a recording's directory can have a name like `test 2` or `tone-test`.
_SPLIT_DIRECTORY = re.compile(
    rf"({'|'.join(SPLIT_NAMES)})(?:[-_. ]?(?:set|split|data|dataset|audio|wavs?|clips|(?:clean|other)[-.\d]*))?"
)
_MAX_LISTED_ITEMS = 30

type Reader = Callable[[CorpusSource], ParsedCorpus | None]
"""Returns None if the source is not in its format."""


@dataclass(frozen=True)
class CorpusSource:
    """The input of a reader."""

    path: Path
    """A file or a directory."""
    language: str
    name: str
    """The `source` of its utterances."""
    options: ReadOptions

    @property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def documents(self) -> list[Path]:
        """The sorted paths of all files except audio and video."""
        if not self.path.is_dir():
            return [self.path]
        return sorted(Path(file) for file in list_visible_files(self.path) if not is_media(file))

    def list_documents(self, *suffixes: str) -> list[Path]:
        """Return the `documents` that end in one of the lower-case `suffixes`."""
        return [path for path in self.documents if path.name.lower().endswith(suffixes)]

    def create_utterance(
        self,
        audio: Path,
        text: str,
        origin: str,
        *,
        offset: float | None = None,
        duration: float | None = None,
        speaker: str | None = None,
        language: str | None = None,
        channel: int | None = None,
        fault: Fault | None = None,
        dropped_marks: tuple[str, ...] = (),
        is_marked: bool = False,
        is_unchecked: bool = False,
    ) -> Utterance:
        """Return an utterance with normalised `text`, and this source's language and channel as defaults."""
        return Utterance(
            audio=audio,
            text=normalize_whitespace(text),
            language=language or self.language,
            source=self.name,
            origin=origin,
            duration=duration,
            offset=offset,
            speaker=speaker or None,
            channel=channel or self.options.get("channel"),
            fault=fault,
            dropped_marks=dropped_marks,
            is_marked=is_marked and not self.options.get("keep_marks"),
            is_unchecked=is_unchecked,
        )

    def get_directory_split(self, path: Path) -> str | None:
        """Return the split that the nearest directory between `root` and the file `path` is named for, if any."""
        parts = path.parent.relative_to(self.root).parts if path.parent.is_relative_to(self.root) else ()
        matches = (_SPLIT_DIRECTORY.fullmatch(part.lower()) for part in reversed(parts))
        return next((SPLIT_NAMES[match[1]] for match in matches if match), None)

    def select_language_directory(self, directories: Iterable[Path]) -> Path:
        """Return the only one of `directories`, or the one that is named for `language`."""
        directories = sorted(set(directories))
        if len(directories) == 1:
            return directories[0]
        matches = [directory for directory in directories if parse_locale(directory.name) == self.language]
        if len(matches) != 1:
            raise BuzzError(f"{self.path} holds several corpora ({format_list(directories)}). Name one directory.")
        return matches[0]


@dataclass
class ParsedCorpus:
    """The output of a reader."""

    splits: dict[str, list[Utterance]] = field(default_factory=lambda: {split: [] for split in SPLITS})
    licences: dict[str, str | None] = field(default_factory=dict)
    """The licence of each source."""
    locale: str | None = None
    """The language code that the corpus states."""
    search_directories: list[Path] = field(default_factory=list)
    """The directories in which to search for missing audio files."""
    fetch_audio: Callable[[set[Path]], None] | None = None
    """Downloads or extracts the audio files that it is given."""
    is_common_voice: bool = False
    over_caps: Counter[str] = field(default_factory=Counter)
    """The number of rows that the reader's own sampling removed from each split."""
    excluded: list[Problem] = field(default_factory=list)
    """Rows that the corpus itself marks as unused."""
    may_have_source_times: bool = False
    """Whether its times can be positions in recordings from which its audio files were already cut."""
    unlabeled: list[Utterance] = field(default_factory=list)
    """The spans of train whose machine text is unchecked, without that text."""

    def exclude_row(self, origin: str, kind: str, detail: str) -> None:
        self.excluded.append(Problem(origin, kind, detail))

    def exclude_unchecked_rows(self) -> None:
        """Remove the machine text from the splits. Recordings of dev and test must not be trained on in any way."""
        detail = "nobody has edited or confirmed it. Correct it, or add [ok] to it, or [all ok] for its whole file."
        for split, utterances in self.splits.items():
            unchecked = [utterance for utterance in utterances if utterance.is_unchecked]
            utterances[:] = [utterance for utterance in utterances if not utterance.is_unchecked]
            self.excluded += [Problem(utterance.origin, UNCHECKED_TEXT, detail) for utterance in unchecked]
            if split == "train":
                self.unlabeled += [replace(row, text="", is_marked=False) for row in unchecked if not row.fault]

    def set_language(self, language: str) -> None:
        """Set the language code of every utterance."""
        for utterances in self.splits.values():
            utterances[:] = [replace(utterance, language=language) for utterance in utterances]


@dataclass(frozen=True)
class Interval(Annotation):
    """An annotation from which its parser removed the markup of its format."""

    dropped_marks: tuple[str, ...] = ()
    fault: Fault | None = None
    is_unchecked: bool = False


@dataclass(frozen=True)
class AnnotationFile:
    """The output of a parser of time-aligned annotations."""

    tiers: dict[str, list[Interval]] = field(default_factory=dict)
    media_name: str | None = None
    """The recording that the file names, with or without a suffix."""
    has_statuses: bool = False
    """Whether the parser has set `is_unchecked` from stored checksums."""


def join_path(directory: Path, raw_path: str) -> Path:
    """Return `raw_path`, a value in a corpus file that may have backslashes, joined to `directory`."""
    return directory / raw_path.strip().replace("\\", os.sep)


@cache
def get_language_code(query: str) -> str:
    return find_language(query).code


@cache
def parse_locale(name: str) -> str | None:
    """Return the language code of a name such as `am`, `zh-TW` or `am_et`, or None for any other name."""
    if not re.fullmatch(r"[a-z]{2,3}([-_]\w+)*", name):
        return None
    try:
        code = get_language_code(name)
    except BuzzError:
        return None
    return None if code.startswith("x-") else code


def parse_split_name(name: str) -> str | None:
    """Return the only split that is a word of `name`, as train is of `cuts_train.jsonl`."""
    words = (word.removesuffix("set") for word in re.findall("[a-z]+", name.lower()))
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def get_subset_split(directory_name: str) -> str | None:
    """Return the split of a directory named like `train`, `dev-clean` or `train.other.500`."""
    return SPLIT_NAMES.get(re.split("[-.]", directory_name.lower())[0])


def select_split_files[File](candidates: Mapping[File, tuple[str | None, Path]]) -> dict[File, str | None]:
    """Return the files to read, with their splits. `candidates` maps each file to its split and its directory.

    Files without a split are skipped if there is a train file. Two files of one split and directory are an error.
    """
    has_train_file = any(split == "train" for split, _ in candidates.values())
    unassigned_files = [file for file, (split, _) in candidates.items() if not split]
    if has_train_file and unassigned_files:
        log.warning(
            "Not read, because the split is ambiguous: %s. To use one, put train, dev or test in its name.",
            format_list(unassigned_files),
        )
        candidates = {file: (split, directory) for file, (split, directory) in candidates.items() if split}
    for (split, directory), count in Counter(candidates.values()).items():
        if count > 1:
            conflicting_files = format_list(file for file in candidates if candidates[file] == (split, directory))
            raise BuzzError(
                f"These could each be the {split or 'corpus'}: {conflicting_files}. "
                "Give only the ones to use, or name one each train, dev and test."
            )
    return {file: split for file, (split, _) in candidates.items()}


def format_list(items: Iterable[object]) -> str:
    """Return the first 30 `items` separated by commas, and the number of the others."""
    names = list(map(str, items))
    text = ", ".join(names[:_MAX_LISTED_ITEMS])
    return f"{text} and {len(names) - _MAX_LISTED_ITEMS} more" if len(names) > _MAX_LISTED_ITEMS else text
