"""Score an export on a sample of its run's dev utterances, and compare it with the run's model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from buzzasr.audio import Samples
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.validation import iterate_usable_clips
from buzzasr.exporters.runtimes import transcribe_in_runtime
from buzzasr.inference.driver import DecodingDriver
from buzzasr.metrics.error_rates import Scores, compute_scores, count_errors
from buzzasr.models.base import ModelBundle
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.text.normalization import TextNormalizer
from buzzasr.tokenizer.whisper import read_language_tokens
from buzzasr.utils.logging import log

_MAX_UTTERANCES = 30
# An export whose CER is within this factor of its source's has no better alternative.
_MAX_CER_RATIO = 1.1

Transcriber = Callable[[Sequence[Samples], str], list[str]]
"""Maps clips and a language token to the clips' texts."""


@dataclass(frozen=True)
class ExportScores:
    """Scores on the same dev utterances."""

    export: Scores
    source: Scores
    """Of the model that was exported, in buzzasr."""
    in_transformers: Scores | None = None
    """Of a `transformers` export in that library, which runs only the decoder. `export` is then in buzzasr."""


def score_export(model_directory: Path, export_path: Path, runtime: str) -> ExportScores | None:
    """Return None unless `model_directory` is in its run, and the audio of the run's dev sample is still there."""
    run = RunDirectory(model_directory.parent)
    has_dev_sample = run.model_directory == model_directory and run.dev_sample_path.is_file()
    record = run.read_record() if has_dev_sample else None
    if record is None:
        return None
    language, language_token = next(iter(read_language_tokens(model_directory).items()))
    splits = load_corpus(run.dev_sample_path, language, {"keep_marks": True}).splits
    utterances = [utterance for utterance in splits["dev"] if utterance.language == language][:_MAX_UTTERANCES]
    clips = list(iterate_usable_clips(utterances, [], "Reading dev"))
    if not clips:
        return None
    config = record["config"]
    normalizer = TextNormalizer(language, config["ignore_spaces"], config["keep"])

    def score_transcriber(transcriber: Transcriber) -> Scores:
        hypotheses = transcriber([samples for _, samples in clips], language_token)
        pairs = zip(clips, hypotheses, strict=True)
        return compute_scores([count_errors(utterance.text, text, normalizer) for (utterance, _), text in pairs])

    log.info("Scoring the export and its source on %d dev utterances.", len(clips))
    source_scores = score_transcriber(partial(transcribe_in_buzzasr, model_directory))
    in_buzzasr = partial(transcribe_in_buzzasr, export_path)
    in_runtime = partial(transcribe_in_runtime, runtime, export_path)
    if runtime == "transformers":
        return ExportScores(score_transcriber(in_buzzasr), source_scores, score_transcriber(in_runtime))
    return ExportScores(score_transcriber(in_buzzasr if runtime == "onnxruntime" else in_runtime), source_scores)


def recommend_export(bundle: ModelBundle, to: str, scores: ExportScores | None) -> str | None:
    """Return a sentence that names a more accurate export of `bundle` than `to`, or None if there is none."""
    if to == "arpa" or (scores and (scores.in_transformers or scores.export).cer <= _MAX_CER_RATIO * scores.source.cer):
        return None
    has_decoder = bundle.model.decoder is not None
    uses_ctc_head = bundle.model.ctc_head and (bundle.decoding_weights.head_proposes or not has_decoder)
    if to not in ("onnx", "sherpa-onnx"):
        if not uses_ctc_head:
            return None
        return (
            "This runtime runs only the decoder. `buzzasr export --to onnx` and `--to sherpa-onnx` run the CTC head "
            "with the n-gram model, which was more accurate on dev."
        )
    if not uses_ctc_head:
        return (
            "This format has only the CTC head. `buzzasr export --to ctranslate2` runs the decoder, "
            "which was at least as accurate on dev."
        )
    if scores and to == "sherpa-onnx":
        return "`buzzasr export --to onnx` has a larger n-gram model and buzzasr's own search, so is more accurate."
    if scores and has_decoder:
        return "`buzzasr export --to transformers` keeps the decoder's scores, so is more accurate in buzzasr."
    return None


def transcribe_in_buzzasr(model_directory: Path, clips: Sequence[Samples], language_token: str) -> list[str]:
    transcripts = DecodingDriver.load(model_directory).transcribe_clips(clips, [language_token] * len(clips))
    return [transcript.text for transcript in transcripts]
