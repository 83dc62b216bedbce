"""The inputs of every stage: the arguments of `train`, the digests that identify the run, and its resources."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import cast

from filelock import FileLock

from buzzasr.corpus.audio_store import AudioStore
from buzzasr.corpus.fingerprints import FingerprintIndex, load_fingerprints
from buzzasr.corpus.text import TextSource
from buzzasr.corpus.types import Corpus, Span, Utterance
from buzzasr.data.pseudo_labels import PseudoLabel
from buzzasr.errors import BuzzError
from buzzasr.models.device import Hardware
from buzzasr.storage.identity import compute_digest
from buzzasr.storage.model_info import get_model_id
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.storage.schemas import RUN_FORMAT, RunIdentity, RunRecord, Settings
from buzzasr.text.languages import Language
from buzzasr.training.config import SetupConfig
from buzzasr.training.distributed import DistributedContext
from buzzasr.training.time_budget import TimeBudget
from buzzasr.utils.hub import get_model_name, resolve_model_directory
from buzzasr.utils.io import StrPath, hash_file, read_json, read_lines, write_json

_DIGESTED_LINE_COUNT = 10_000


@dataclass(frozen=True)
class RoundArguments:
    """What a round of self-training has in addition to the arguments of an ordinary run."""

    total_minutes: float | None
    """The time limit of all rounds together."""
    pseudo_labels: Sequence[PseudoLabel] = ()


@dataclass(frozen=True)
class TrainArguments:
    """The parameters of `train`, with defaults applied and the corpus metadata loaded."""

    corpus: Corpus
    language: Language
    text_sources: Sequence[TextSource]
    base: StrPath
    recipe: str
    faithful: bool
    minutes: float | None
    overrides: Settings
    licences: Sequence[str]
    max_lost: float
    overwrite: bool
    cache_directory: Path | None
    on_score: Callable[[dict[str, float]], None] | None
    unlabeled_files: Sequence[Path] = ()
    unlabeled_spans: Mapping[Path, Sequence[Span]] = field(default_factory=dict)
    """The parts to label of those `unlabeled_files` that are the corpus's own recordings."""
    teachers: Sequence[StrPath] = ()
    round_arguments: RoundArguments | None = None

    def __post_init__(self) -> None:
        if self.teachers and not self.unlabeled_files:
            raise BuzzError("--teacher labels untranscribed audio, and there is none. Give --unlabeled too.")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise BuzzError(f"--minutes is {self.minutes}. Give a number above 0.")

    @cached_property
    def audio_digests(self) -> dict[Path, str]:
        """The SHA-256 of each readable audio file of the corpus."""
        paths = dict.fromkeys(utterance.audio for utterances in self.corpus.splits.values() for utterance in utterances)
        return {path: hash_file(path) for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)}

    @cached_property
    def checksums(self) -> dict[str, str]:
        """Digests of the content of the input files, which `identity` covers only by name and size."""
        base_directory = resolve_model_directory(self.base) if Path(self.base).is_dir() else None
        base_paths = sorted(base_directory.rglob("*.safetensors")) if base_directory else []
        return {
            "audio": compute_digest(self.audio_digests.values()),
            "text": compute_digest(hash_file(source) for source in self.text_sources if isinstance(source, Path)),
            "base": compute_digest(map(hash_file, base_paths)),
        }

    @cached_property
    def identity(self) -> RunIdentity:
        """Contains no paths, so a run and its data can move to another machine and resume there."""
        row_keys = (
            _get_row_key(split, utterance)
            for split, utterances in self.corpus.splits.items()
            for utterance in utterances
        )
        identity = RunIdentity(
            language=self.language.code,
            base=get_model_name(self.base),
            recipe=self.recipe,
            faithful=self.faithful,
            minutes=self.minutes,
            settings=self.overrides,
            corpus=compute_digest(row_keys),
            text=compute_digest(map(_get_text_key, self.text_sources)),
        )
        if self.unlabeled_files:
            identity["unlabeled"] = compute_digest(
                (path.name, path.stat().st_size, *map(list, self.unlabeled_spans.get(path, ())))
                for path in self.unlabeled_files
            )
            identity["teachers"] = [_identify_teacher(teacher) for teacher in self.teachers]
        return identity

    def create_record(self, config: Settings, choices: list[str], language_tokens: dict[str, str]) -> RunRecord:
        """Return the content of `run.json`."""
        return RunRecord(
            format=RUN_FORMAT,
            request=self.identity,
            checksums=self.checksums,
            overwrite=self.overwrite,
            config=config,
            choices=choices,
            language_tokens=language_tokens,
        )


@dataclass(frozen=True)
class RunContext:
    arguments: TrainArguments
    run: RunDirectory
    """The directory to train in."""
    resumed_record: RunRecord | None
    """The `run.json` of the run to resume, or None for a new run."""
    setup_config: SetupConfig
    base_directory: Path
    hardware: Hardware
    distributed: DistributedContext
    budget: TimeBudget
    store: AudioStore

    @cached_property
    def base_fingerprints(self) -> FingerprintIndex:
        """The fingerprints of the audio that the base model was trained on."""
        return load_fingerprints(self.base_directory)

    @property
    def state_cache_directory(self) -> Path:
        """Where a frozen encoder's states are stored. In the user's cache directory, they outlast the run."""
        return (self.arguments.cache_directory or self.run.cache_directory) / "encoder-states"

    def compute_cached[Value](self, name: str, key: object, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, from the cache directory if a run with the same inputs, `name` and `key` stored it.

        The value must be unchanged by a JSON round trip. Of two concurrent runs, one waits for the other.
        """
        arguments = self.arguments
        if not arguments.cache_directory:
            return compute()
        identity = arguments.identity
        input_key = [arguments.checksums, identity["language"], identity["base"], identity["corpus"], identity["text"]]
        path = arguments.cache_directory / f"{name}-{compute_digest([version('buzzasr'), input_key, key])}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_json(path, {"value": compute()})
        return cast(Value, read_json(path)["value"])


def _get_row_key(split: str, utterance: Utterance) -> tuple[object, ...]:
    """Runs store a digest of these keys, so their representation must not change."""
    return (
        split,
        utterance.audio.name,
        os.path.isfile(utterance.audio) and utterance.audio.stat().st_size,
        utterance.offset,
        utterance.duration,
        utterance.text,
        utterance.language,
        utterance.speaker,
        *([utterance.channel] if utterance.channel else []),
    )


def _identify_teacher(teacher: StrPath) -> str:
    model_id = get_model_id(resolve_model_directory(teacher, weights=False))
    return f"{get_model_name(teacher)} ({model_id})" if model_id else get_model_name(teacher)


def _get_text_key(source: TextSource) -> object:
    if not isinstance(source, Path):
        return source.name
    return list(islice(read_lines(source), _DIGESTED_LINE_COUNT)), source.stat().st_size
