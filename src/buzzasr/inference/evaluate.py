"""Score a model on a split of a corpus."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from itertools import batched, islice
from pathlib import Path
from typing import Unpack

from buzzasr.audio import SAMPLE_RATE, Samples
from buzzasr.corpus.fingerprints import TRAINING_AUDIO, FingerprintIndex, load_fingerprints
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.types import SPLITS, Clip, Problem, Utterance
from buzzasr.corpus.validation import iterate_usable_clips, report_problems
from buzzasr.errors import BuzzError, OutputExistsError
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.language_selection import ModelLanguages
from buzzasr.metrics.error_rates import ErrorCounts, Scores, compute_scores, count_errors
from buzzasr.storage.model_info import INFO_FILE, get_model_id
from buzzasr.text.languages import resolve_language
from buzzasr.text.normalization import TextNormalizer
from buzzasr.transcripts.types import Transcript
from buzzasr.utils.concurrency import prefetch
from buzzasr.utils.hub import get_model_name, resolve_model_directory
from buzzasr.utils.io import StrPath, format_json_line, hash_file, to_paths
from buzzasr.utils.logging import log
from buzzasr.utils.outputs import check_output_file, find_unused_path, write_output

# The total over all workers.
_CONCURRENT_CLIP_COUNT = 96
_LANGUAGE_DETECTION_CLIP_COUNT = 16
_POSITION_IN_FILE = re.compile(r", (?:line|sheet|item|row|tier) .*")


@dataclass(frozen=True)
class UtteranceResult:
    utterance: Utterance
    seconds: float
    hypothesis: str
    counts: ErrorCounts


@dataclass(frozen=True)
class Evaluation(Scores):
    """The scores of all sources together, and in `sources` those of each."""

    sources: dict[str, Scores]
    left_out: dict[str, int]
    """The number of utterances with unusable audio, or audio that the model was trained on, by kind of problem."""
    results: str
    """The path of the file with a line for each utterance."""


@dataclass(frozen=True)
class EvaluationSettings:
    """Stored in each row of a results file, under these field names."""

    split: str
    decoding: str
    model_id: str | None
    ignore_spaces: bool
    keep: str
    includes_training_audio: bool = False


def evaluate(
    model: StrPath,
    corpus: StrPath | Iterable[StrPath],
    *,
    split: str = "test",
    language: str | None = None,
    decoding: str = "auto",
    hotwords: StrPath | Iterable[str] | None = None,
    text: StrPath | Iterable[StrPath] = (),
    ignore_spaces: bool = False,
    keep: str = "",
    include_training_audio: bool = False,
    out: StrPath | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    **read_options: Unpack[ReadOptions],
) -> Evaluation:
    """Return corpus-level CER and WER. Each utterance's result goes to `out`, by default a new file in `evaluations/`.

    In dev and test, audio that the model was trained on is excluded and counted, unless `include_training_audio`.
    `hotwords` and `text` bias the search, as in `transcribe`.
    """
    if split not in SPLITS:
        raise BuzzError(f"There is no split {split!r}. Use one of: {', '.join(SPLITS)}.")
    corpus_paths = to_paths(corpus)
    if out and _is_corpus_file(Path(out), corpus_paths):
        raise BuzzError(f"{out} is, or would be read as, one of the corpus's manifests. Give --out another file name.")
    if out:
        check_output_file(Path(out), overwrite)
    driver = DecodingDriver.load(model, decoding, device, precision, allow_baselines=True).with_context(hotwords, text)
    splits = load_corpus(corpus_paths, resolve_language_code(driver, language, model), read_options, [split]).splits

    model_directory = resolve_model_directory(model, weights=not driver.info.is_baseline)
    language_tokens = {}
    if not driver.info.is_baseline:
        language_tokens = _find_language_tokens(ModelLanguages(model_directory, str(model)), splits[split])
    if out:
        check_output_file(Path(out), overwrite, _list_input_files(splits.values(), model_directory))

    problems: list[Problem] = []
    clips = iterate_usable_clips(splits[split], problems, f"Recognising {split}")
    if split != "train" and not include_training_audio:
        training_audio = load_fingerprints(model_directory)
        if not training_audio.fingerprints and (model_directory / INFO_FILE).is_file():
            log.info("%s has no fingerprints of its training audio, so %s is not checked for that audio.", model, split)
        clips = _exclude_training_audio(clips, training_audio, problems)
    results = [
        UtteranceResult(utterance, seconds, hypothesis, _score_hypothesis(utterance, hypothesis, ignore_spaces, keep))
        for utterance, seconds, hypothesis in recognize_clips(driver, clips, language_tokens)
    ]
    rejected_counts = report_problems(problems)
    if not results and TRAINING_AUDIO in rejected_counts:
        raise BuzzError(
            f"{model} was trained on all usable audio of this {split} split. Give audio that it was not trained on, "
            "or --include-training-audio for a score that does not measure generalisation."
        )
    if not results:
        raise BuzzError(
            f"{', '.join(map(str, corpus_paths))}: no usable utterance in {split}. "
            "Try another --split; a corpus without splits is read as train."
        )

    source_scores = _compute_source_scores(results)
    results_name = f"{'+'.join(source_scores)[:100]}-{split}-{decoding}"
    results_path = Path(out) if out else _choose_results_path(model, results_name)
    model_id = get_model_id(model_directory)
    settings = EvaluationSettings(split, decoding, model_id, ignore_spaces, keep, include_training_audio)
    _write_results(results_path, format_results(results, settings), overwrite)
    scores = compute_scores([result.counts for result in results])
    return Evaluation(**vars(scores), sources=source_scores, left_out=rejected_counts, results=str(results_path))


def resolve_language_code(driver: DecodingDriver, language: str | None, model: StrPath) -> str:
    """Return the code of `language`, or else that of the model's main language. `model` names it in the error."""
    code = resolve_language(language).code if language else driver.language
    if not code:
        raise BuzzError(f"{model} does not name its language. Give --language.")
    return code


def select_language_token(driver: DecodingDriver, language: str, clips: Iterable[Samples]) -> str:
    """Return the model's token for `language`, or else a proxy token that is detected from the first `clips`."""
    if token := driver.backend.get_language_token(language):
        return token
    token = driver.detect_language(list(islice(clips, _LANGUAGE_DETECTION_CLIP_COUNT)))
    log.info("Whisper has no token for %s. Using the proxy token <|%s|>, detected from the audio.", language, token)
    return token


def recognize_clips(
    driver: DecodingDriver, clips: Iterable[Clip], language_tokens: Mapping[str, str] | None = None
) -> Iterator[tuple[Utterance, float, str]]:
    """Yield each utterance with its duration in seconds and its hypothesis, in order and in bounded memory.

    A language that is not in `language_tokens` gets the token from `select_language_token`.
    """
    token_by_language = dict(language_tokens or {})

    def submit_batch(batch: Sequence[Clip]) -> tuple[Sequence[Clip], Future[list[Transcript]]]:
        for language in {utterance.language for utterance, _ in batch} - token_by_language.keys():
            waveforms = (samples for utterance, samples in batch if utterance.language == language)
            token_by_language[language] = select_language_token(driver, language, waveforms)
        return batch, worker_pool.submit(_transcribe_clips, driver, batch, token_by_language)

    with driver.backend.create_worker_pool() as worker_pool:
        batches = batched(clips, _CONCURRENT_CLIP_COUNT // worker_pool.worker_count, strict=False)
        for batch, future in prefetch(map(submit_batch, batches), max_weight=worker_pool.worker_count):
            for (utterance, samples), transcript in zip(batch, future.result(), strict=True):
                yield utterance, len(samples) / SAMPLE_RATE, transcript.text


def score_clips(
    driver: DecodingDriver,
    clips: Sequence[Clip],
    language_tokens: Mapping[str, str],
    ignore_spaces: bool = False,
    keep: str = "",
) -> list[ErrorCounts]:
    """Return the error counts of each clip, decoding on the calling thread. `language_tokens` is keyed by language."""
    transcripts = _transcribe_clips(driver, clips, language_tokens)
    return [
        _score_hypothesis(utterance, transcript.text, ignore_spaces, keep)
        for (utterance, _), transcript in zip(clips, transcripts, strict=True)
    ]


def format_results(results: Iterable[UtteranceResult], settings: EvaluationSettings) -> str:
    """Return the content of a results file, with one JSON line for each utterance."""
    return "".join(format_json_line(_build_result_row(result) | vars(settings)) for result in results)


def _transcribe_clips(
    driver: DecodingDriver, clips: Sequence[Clip], language_tokens: Mapping[str, str]
) -> list[Transcript]:
    tokens = [language_tokens[utterance.language] for utterance, _ in clips]
    return driver.transcribe_clips([samples for _, samples in clips], tokens)


def _score_hypothesis(utterance: Utterance, hypothesis: str, ignore_spaces: bool, keep: str) -> ErrorCounts:
    return count_errors(utterance.text, hypothesis, TextNormalizer(utterance.language, ignore_spaces, keep))


def _compute_source_scores(results: Iterable[UtteranceResult]) -> dict[str, Scores]:
    counts_by_source: dict[str, list[ErrorCounts]] = {}
    for result in results:
        counts_by_source.setdefault(result.utterance.source, []).append(result.counts)
    return {source: compute_scores(counts) for source, counts in counts_by_source.items()}


def _find_language_tokens(languages: ModelLanguages, utterances: Sequence[Utterance]) -> dict[str, str]:
    """Return the token of each language of `utterances`. Only a stock Whisper may lack one, and then uses a proxy."""
    tokens = {}
    for code in dict.fromkeys(utterance.language for utterance in utterances):
        selected = languages.select_language(code) if languages.trained else languages.find_language(code)
        if selected:
            tokens[code] = selected.token
    return tokens


def _exclude_training_audio(clips: Iterable[Clip], index: FingerprintIndex, problems: list[Problem]) -> Iterator[Clip]:
    get_file_hash = cache(hash_file)
    for utterance, samples in clips:
        if index.fingerprints and index.contains(utterance, samples, get_file_hash(utterance.audio)):
            detail = "the model was trained on its audio. Keep it in one split."
            problems.append(Problem(utterance.origin, TRAINING_AUDIO, detail))
        else:
            yield utterance, samples


def _list_input_files(splits: Iterable[Sequence[Utterance]], model_directory: Path) -> Iterator[Path]:
    utterances = [utterance for split in splits for utterance in split]
    # An origin is the path of a manifest, table or transcript, and then the position in it.
    yield from map(Path, {_POSITION_IN_FILE.sub("", utterance.origin) for utterance in utterances})
    yield from {utterance.audio for utterance in utterances}
    yield from model_directory.rglob("*")


def _write_results(path: Path, text: str, overwrite: bool) -> None:
    try:
        write_output(path, text, overwrite)
    except OutputExistsError as error:
        alternative_path = find_unused_path(path.parent, path.stem, path.suffix)
        write_output(alternative_path, text, overwrite=False)
        raise OutputExistsError(
            f"{path} appeared during the command, and was kept. The results are in {alternative_path}."
        ) from error


def _is_corpus_file(path: Path, corpora: list[Path]) -> bool:
    corpus_paths = [corpus.resolve() for corpus in corpora]
    directories = [corpus if corpus.is_dir() else corpus.parent for corpus in corpus_paths]
    return path.resolve() in corpus_paths or (path.resolve().parent in directories and path.stem.lower() in SPLITS)


def _choose_results_path(model: StrPath, name: str) -> Path:
    is_run = Path(model, "model").is_dir()
    directory = Path(model if is_run else ".", "evaluations")
    stem = name if is_run else f"{get_model_name(model).replace('/', '-')}-{name}"
    return find_unused_path(directory, stem, ".jsonl")


def _build_result_row(result: UtteranceResult) -> dict[str, object]:
    utterance = result.utterance
    return {
        "audio_filepath": utterance.audio.absolute(),
        "audio_channel": utterance.channel,
        "offset": utterance.offset,
        "duration": utterance.duration,
        "seconds": round(result.seconds, 3),
        "source": utterance.source,
        "language": utterance.language,
        "speaker": utterance.speaker,
        "reference": utterance.text,
        "hypothesis": result.hypothesis,
        **result.counts._asdict(),
    }
