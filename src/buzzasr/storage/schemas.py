"""The schemas of the JSON records of runs, prepared corpora and sweeps. docs/runs.md documents those of a run.

Each key of a `TypedDict` is a stored name. Code converts its own objects to and from these records key by key, so
renaming an attribute cannot change a format. A change to a schema needs a new format number and a migration.
"""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

RUN_FORMAT = 6
CORPUS_FORMAT = 1
SWEEP_FORMAT = 1

Settings = dict[str, Any]
"""Values by the name of their setting. `training.config.Config` is their schema."""
ErrorRateName = Literal["cer", "wer"]
ScoreName = Literal["before", "base_decoder_alone", "after", "decoder_alone", "rejected"]


class RunIdentity(TypedDict):
    """The arguments that decide whether two `train` commands describe the same run. It contains no paths."""

    language: str
    base: str
    recipe: str
    faithful: bool
    minutes: float | None
    settings: Settings
    corpus: str
    """A digest of the corpus rows."""
    text: str
    """A digest of the sizes and first lines of the text files."""
    unlabeled: NotRequired[str]
    """A digest of the names and sizes of the untranscribed recordings."""
    teachers: NotRequired[list[str]]


class RunRecord(TypedDict):
    """`run.json`."""

    format: int
    request: RunIdentity
    checksums: dict[str, str]
    """Digests of the content of the `audio`, `text` and `base` files. Empty before run format 6."""
    overwrite: bool
    config: Settings
    choices: list[str]
    language_tokens: dict[str, str]


class BaseScoresRecord(TypedDict):
    """The base model's error counts per dev utterance, in a checkpoint or in the setup cache."""

    counts: list[list[int]]
    decoder_counts: list[list[int]] | None
    seconds: float
    has_short_context: bool


class BaseEvaluationRecord(TypedDict, total=False):
    """The evaluation of the base model before training. Empty for a run without a time limit."""

    base_scores: BaseScoresRecord
    extra_seconds: float
    """The extension of the time limit."""
    utterances: int
    """Only before run format 6: see `migrations.get_legacy_selection_count`."""


class ScoresRecord(TypedDict):
    """Corpus-level error rates in percent, with their 95% intervals and counts."""

    cer: float
    wer: float
    cer_interval: tuple[float, float] | None
    wer_interval: tuple[float, float] | None
    character_errors: int
    characters: int
    word_errors: int
    words: int
    utterances: int


class SummaryScores(TypedDict):
    split: str
    before: ScoresRecord
    after: ScoresRecord
    decoder_alone: NotRequired[ScoresRecord]
    base_decoder_alone: NotRequired[ScoresRecord]
    rejected: NotRequired[ScoresRecord]


class SummaryComparison(TypedDict):
    measure: ErrorRateName
    p_value: float
    utterances: int
    tuning_utterances: int


class SummarySteps(TypedDict):
    total: int
    speech: int
    text: int
    skipped: int
    best: int


class SummaryData(TypedDict):
    sources: dict[str, str | None]
    licences: list[str]
    utterances: int
    hours: float
    left_out: dict[str, int]
    text_files: list[str]
    text_lines: int
    pseudo_labeled_hours: NotRequired[float]


class RoundRecord(TypedDict):
    """One round of self-training. Round 0 has only the transcribed speech."""

    round: int
    pseudo_labeled_hours: float
    cer: float
    wer: float
    selected: bool


@dataclass(frozen=True)
class Summary:
    """`summary.json`, and the result of `train`. Its field names are public, and are the stored names."""

    format: int
    language: str
    language_name: str
    language_token: str
    base: str
    base_licence: str | None
    recipe: str
    faithful: bool
    device: str
    data: SummaryData
    vocabulary_size: int
    steps: SummarySteps
    stopped_early: bool
    audio_seconds: float
    audio_seconds_per_second: float
    seconds: dict[str, float]
    scores: SummaryScores
    improved: bool
    decoding: str
    comparison: SummaryComparison | None
    """The paired test behind `improved`. None before run format 6."""
    rounds: list[RoundRecord] | None = None
    """None without `--unlabeled`."""

    @property
    def measure(self) -> ErrorRateName:
        """The error rate by which the model was compared with its base."""
        return self.comparison["measure"] if self.comparison else "cer"


class TrainingRunRecord(TypedDict, total=False):
    """The base, data and licences of one run that produced a model. Empty if the run is unknown."""

    base: str
    base_licence: str | None
    sources: dict[str, str | None]
    licences: list[str]
    utterances: int
    hours: float
    text_files: list[str]
    text_lines: int
    pseudo_labeled_hours: float


class CorpusInfo(TypedDict):
    """`buzzasr-corpus.json` in a prepared corpus."""

    format: int
    licences: dict[str, str | None]


class SweepRecord(TypedDict):
    """`sweep.json`."""

    format: int
    asked: Settings
    """The plan's options, and the arguments of each language's data and of each run."""
    systems: list[str]
    failures: list[dict[str, str]]
