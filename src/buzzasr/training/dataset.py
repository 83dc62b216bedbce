"""The `load_data` stage: decode and validate the corpus, ensure a dev split, and read the training text."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from buzzasr.audio import Samples, read_audio
from buzzasr.corpus.fingerprints import TRAINING_AUDIO
from buzzasr.corpus.leakage import CONFLICTING_TRANSCRIPTS, SHARED_AUDIO
from buzzasr.corpus.splitting import DEV_SHARE, HeldOutSplit, create_held_out_split
from buzzasr.corpus.text import read_training_text
from buzzasr.corpus.types import Problem, Utterance
from buzzasr.corpus.validation import CorpusValidator, RowCounts, check_rejected_rows, report_problems
from buzzasr.data.segmentation import load_clip_splitter, segment_utterance
from buzzasr.decoding.types import DecodingOptions
from buzzasr.errors import BuzzError
from buzzasr.inference.driver import DecodingDriver
from buzzasr.models.base import ModelBundle
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.storage.identity import compute_digest
from buzzasr.storage.migrations import DataRules, get_data_rules
from buzzasr.storage.schemas import RUN_FORMAT
from buzzasr.text.normalization import TextStyle
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.training.context import RunContext
from buzzasr.training.examples import MAX_LABEL_TOKENS, Clip
from buzzasr.training.recipes import is_text_used
from buzzasr.training.validation import StoredUtterances
from buzzasr.utils.logging import log, track_progress

# It segments the rows over 30 s if the base cannot transcribe.
_SEGMENTATION_MODEL = "openai/whisper-tiny"
# The largest share of the speech that is new to the base that may become the dev split.
_MAX_UNSEEN_DEV_SHARE = 0.25
# A character that occurs only in the text needs this count, and this share of the text, to enter the alphabet.
_MIN_TEXT_CHARACTER_COUNT = 3
_MIN_TEXT_CHARACTER_SHARE = 1e-5


@dataclass(frozen=True)
class TrainingData:
    train: StoredUtterances
    dev: StoredUtterances
    is_dev_generated: bool
    """Whether `dev` was split from the training data, because the corpus has no usable dev split."""
    text_lines: list[str]
    """The cleaned lines of the text sources."""
    problems: list[Problem]
    row_counts: RowCounts
    pseudo_labeled: StoredUtterances = field(default_factory=list)
    """Speech that a model transcribed. It reaches neither dev, the alphabet, the tokenizer nor the n-gram model."""

    @cached_property
    def transcripts(self) -> list[str]:
        return [utterance.text for utterance, _ in self.train]

    @cached_property
    def alphabet(self) -> str:
        return select_alphabet(self.transcripts, self.text_lines)

    @property
    def train_seconds(self) -> float:
        return sum(audio.seconds for _, audio in self.train)


def load_data(context: RunContext, base: ModelBundle) -> TrainingData:
    """Decode the usable utterances into `context.store`, and read the text. `base` segments rows over 30 s."""
    config = context.setup_config
    rules = get_data_rules(context.resumed_record["format"] if context.resumed_record else RUN_FORMAT)
    data = _load_speech(context, _create_corpus_validator(context, base, rules))
    if not data.dev:
        data = _split_dev(context, data)
    if config.plain_targets:
        style = TextStyle(cased=False, punctuated=False, keep=config.keep)
        data = replace(data, train=_convert_transcripts(data.train, style), dev=_convert_transcripts(data.dev, style))
    _require_same_data_on_all_ranks(context, data)
    data = replace(data, text_lines=_read_text(context, data, rules))
    return replace(data, pseudo_labeled=_load_pseudo_labels(context, data))


def encode_transcripts(
    context: RunContext, data: TrainingData, tokenizer: WhisperTokenizer | None, language_tokens: Mapping[str, str]
) -> tuple[TrainingData, list[Clip]]:
    """Return `data` without the training utterances over `MAX_LABEL_TOKENS`, and a labelled clip for each other one."""
    if tokenizer is None:
        return data, create_ctc_clips(data)
    train = []
    clips = []
    problems = []
    for (utterance, audio), token_ids in zip(data.train, tokenizer.encode(data.transcripts), strict=True):
        if len(token_ids) > MAX_LABEL_TOKENS:
            detail = f"its transcript has {len(token_ids)} tokens, and the limit is {MAX_LABEL_TOKENS}. Split the clip."
            problems.append(Problem(utterance.origin, "label too long", detail))
        else:
            language_id = tokenizer.language_ids[language_tokens[utterance.language]]
            clips.append(Clip(audio, token_ids, language_id, utterance.text))
            train.append((utterance, audio))
    row_counts = replace(data.row_counts, rejected=data.row_counts.rejected + len(problems))
    data = replace(data, train=train, problems=[*data.problems, *problems], row_counts=row_counts)
    _require_enough_rows(context, data)
    pseudo_texts = [utterance.text for utterance, _ in data.pseudo_labeled]
    for (utterance, audio), token_ids in zip(data.pseudo_labeled, tokenizer.encode(pseudo_texts), strict=True):
        if len(token_ids) <= MAX_LABEL_TOKENS:
            language_id = tokenizer.language_ids[language_tokens[utterance.language]]
            clips.append(Clip(audio, token_ids, language_id, utterance.text, is_pseudo_labeled=True))
    return data, clips


def create_ctc_clips(data: TrainingData) -> list[Clip]:
    """Return the training clips of a model without a decoder."""
    clips = [Clip(audio, [], 0, utterance.text) for utterance, audio in data.train]
    return clips + [Clip(audio, [], 0, row.text, is_pseudo_labeled=True) for row, audio in data.pseudo_labeled]


def select_alphabet(transcripts: Sequence[str], text_lines: Sequence[str]) -> str:
    """Return the transcripts' characters by descending frequency, then the frequent characters of `text_lines`."""
    transcript_counts = Counter(" " + " ".join(transcripts))
    text_counts = Counter("".join(text_lines))
    min_count = max(_MIN_TEXT_CHARACTER_COUNT, _MIN_TEXT_CHARACTER_SHARE * text_counts.total())
    characters = [character for character, _ in transcript_counts.most_common()]
    characters += [character for character, count in text_counts.most_common() if count >= min_count]
    return "".join(dict.fromkeys(characters))


def _create_corpus_validator(context: RunContext, base: ModelBundle, rules: DataRules) -> CorpusValidator:
    kept_kinds = []
    if not rules.excludes_conflicting_transcripts:
        kept_kinds.append(CONFLICTING_TRANSCRIPTS)
    if not rules.excludes_shared_audio or context.setup_config.train_on_held_out_audio:
        kept_kinds.append(SHARED_AUDIO)
    corpus = context.arguments.corpus
    if not rules.segments_long_audio:
        # A splitter that returns no clips rejects every long row.
        return CorpusValidator(corpus, lambda *_: ([], []), kept_kinds=kept_kinds)
    if not base.can_transcribe:
        load_splitter = cache(partial(load_clip_splitter, _SEGMENTATION_MODEL, str(context.hardware.device)))
        return CorpusValidator(corpus, lambda *arguments: load_splitter()(*arguments), kept_kinds=kept_kinds)
    driver = DecodingDriver(TorchBackend(base, context.hardware), DecodingOptions())
    return CorpusValidator(corpus, partial(segment_utterance, driver), kept_kinds=kept_kinds)


def _load_speech(context: RunContext, validator: CorpusValidator) -> TrainingData:
    train = [(utterance, context.store.add(samples)) for utterance, samples in validator.iterate_clips("train")]
    dev = []
    for utterance, samples in validator.iterate_clips("dev"):
        if _is_base_training_audio(context, utterance, samples):
            detail = "the base was trained on its audio, so it cannot serve as dev. Move it to train."
            validator.problems.append(Problem(utterance.origin, TRAINING_AUDIO, detail))
        else:
            dev.append((utterance, context.store.add(samples)))
    data = TrainingData(
        train,
        dev,
        is_dev_generated=False,
        text_lines=[],
        problems=validator.problems,
        row_counts=validator.count_rows(),
    )
    _require_enough_rows(context, data)
    return data


def _is_base_training_audio(context: RunContext, utterance: Utterance, samples: Samples) -> bool:
    if not context.base_fingerprints.fingerprints or context.setup_config.train_on_held_out_audio:
        return False
    return context.base_fingerprints.contains(utterance, samples, context.arguments.audio_digests[utterance.audio])


def _require_enough_rows(context: RunContext, data: TrainingData) -> None:
    if not data.train:
        report_problems(data.problems)
        raise BuzzError("The corpus has no usable training utterance. `buzzasr data check` lists its problems.")
    # A resumed run passed this check when it started.
    if not context.resumed_record:
        check_rejected_rows(data.row_counts, context.arguments.max_lost, data.problems)


def _split_dev(context: RunContext, data: TrainingData) -> TrainingData:
    audio_by_utterance = dict(data.train)

    def is_seen(utterance: Utterance) -> bool:
        return _is_base_training_audio(context, utterance, context.store.read(audio_by_utterance[utterance]))

    split = _create_unseen_dev_split(list(audio_by_utterance), is_seen)
    return replace(
        data,
        train=[(utterance, audio_by_utterance[utterance]) for utterance in split.train],
        dev=[(utterance, audio_by_utterance[utterance]) for utterance in split.held_out],
        is_dev_generated=True,
        problems=[*data.problems, *split.problems],
    )


def _create_unseen_dev_split(utterances: list[Utterance], is_seen: Callable[[Utterance], bool]) -> HeldOutSplit:
    """Hold out some of `utterances`, but none that the base was trained on (`is_seen`)."""
    split = create_held_out_split(utterances)
    if not any(map(is_seen, split.held_out)):
        log.info("%s", split.description)
        return split
    unseen = [utterance for utterance in utterances if not is_seen(utterance)]
    if len(unseen) < 2:
        raise BuzzError(
            "The base was trained on all of this audio, so none of it can serve as dev. "
            "Add new speech, or the dev split of the base's run (its dev-sample.jsonl)."
        )
    split = create_held_out_split(unseen, share=min(_MAX_UNSEEN_DEV_SHARE, DEV_SHARE * len(utterances) / len(unseen)))
    log.info(
        "There is no dev split, so %d utterances that the base was not trained on are held out.", len(split.held_out)
    )
    excluded = {*split.held_out, *split.dropped}
    return replace(split, train=[utterance for utterance in utterances if utterance not in excluded])


def _convert_transcripts(utterances: StoredUtterances, style: TextStyle) -> StoredUtterances:
    return [
        (replace(utterance, text=style.convert_text(utterance.text, utterance.language)), audio)
        for utterance, audio in utterances
    ]


def _require_same_data_on_all_ranks(context: RunContext, data: TrainingData) -> None:
    distributed = context.distributed
    if distributed.world_size == 1:
        return
    digest = compute_digest((utterance.text, audio.length) for utterance, audio in data.train)
    if distributed.broadcast_object(digest) != digest:
        raise BuzzError(
            f"Rank {distributed.rank} loaded other training utterances than rank 0. "
            "Write the corpus with `buzzasr data prepare`, and give every process the result."
        )


def _load_pseudo_labels(context: RunContext, data: TrainingData) -> StoredUtterances:
    """Decode the round's pseudo-labelled speech, except where its text needs a character that the alphabet lacks."""
    round_arguments = context.arguments.round_arguments
    if not round_arguments or not round_arguments.pseudo_labels:
        return []
    language = context.arguments.language.code
    style = TextStyle.from_transcripts(data.transcripts)
    alphabet = set(data.alphabet)
    utterances = []
    for label in track_progress(round_arguments.pseudo_labels, "Reading pseudo-labelled speech"):
        text = style.convert_text(label.text, language)
        if text and alphabet.issuperset(text):
            path = context.arguments.unlabeled_files[label.file_index]
            utterance = Utterance(path, text, language, "unlabeled", str(path), label.duration, label.offset)
            utterances.append((utterance, context.store.add(read_audio(path, label.offset, label.duration))))
    if dropped_count := len(round_arguments.pseudo_labels) - len(utterances):
        log.info("Left out %d pseudo-labels with characters that the transcripts and the text lack.", dropped_count)
    return utterances


def _read_text(context: RunContext, data: TrainingData, rules: DataRules) -> list[str]:
    arguments = context.arguments
    if not arguments.text_sources:
        return []
    if not is_text_used(arguments.recipe, arguments.overrides):
        log.warning("This recipe trains on speech alone, so --text is not used.")
        return []
    language = arguments.language.code
    max_lines = context.setup_config.text_lines
    transcripts = [utterance.text for utterance, _ in data.train if utterance.language == language]
    held_out = [utterance.text for split in ("dev", "test") for utterance in arguments.corpus.splits[split]]
    held_out += [utterance.text for utterance, _ in data.dev]
    return context.compute_cached(
        "text",
        (max_lines, compute_digest(transcripts), rules.maps_confusables),
        lambda: read_training_text(
            arguments.text_sources, language, transcripts, held_out, max_lines, rules.maps_confusables
        ),
    )
