"""Interpret a run's summary, and describe it in sentences for the command line, the model card and reports."""

from typing import TYPE_CHECKING

from buzzasr.metrics.error_rates import Scores
from buzzasr.storage.schemas import ScoreName, ScoresRecord, Summary

if TYPE_CHECKING:
    from buzzasr.models.base import ModelBundle

SCORE_LABELS: dict[ScoreName, str] = {
    "before": "Base",
    "base_decoder_alone": "The base's decoder alone",
    "after": "This model",
    "decoder_alone": "Its decoder alone, as other runtimes run it",
    "rejected": "The trained model (rejected)",
}


def create_scores_record(scores: Scores) -> ScoresRecord:
    return ScoresRecord(
        cer=scores.cer,
        wer=scores.wer,
        cer_interval=scores.cer_interval,
        wer_interval=scores.wer_interval,
        character_errors=scores.character_errors,
        characters=scores.characters,
        word_errors=scores.word_errors,
        words=scores.words,
        utterances=scores.utterances,
    )


def list_score_rows(summary: Summary) -> list[tuple[str, ScoresRecord]]:
    """Return the label and the scores of each system in `summary`, in display order."""
    return [(label, summary.scores[name]) for name, label in SCORE_LABELS.items() if name in summary.scores]


def should_keep_base(summary: Summary) -> bool:
    """Only the `auto` recipe falls back to a base whose error rate is no higher than the trained model's."""
    return summary.recipe == "auto" and not _has_fewer_errors(summary)


def describe_decoding(bundle: ModelBundle) -> str:
    """Name the components that `--decoding auto` uses."""
    weights = bundle.decoding_weights
    if not bundle.model.ctc_head or not weights.head_proposes:
        return "the decoder alone"
    component_weights = {
        "the n-gram model": weights.ngram or weights.search_ngram,
        "the decoder's scores": bundle.model.decoder and weights.decoder,
        "the decoder's own hypothesis": bundle.model.decoder and weights.decoder_proposes,
    }
    components = [name for name, weight in component_weights.items() if weight]
    return f"the CTC head with {', '.join(components)}" if components else "the CTC head alone"


def describe_outcome(summary: Summary) -> str:
    """State whether the trained model is better than the base, with the error rates and the p-value."""
    trained_scores = summary.scores.get("rejected", summary.scores["after"])
    evidence = (
        f"dev {summary.measure.upper()} {trained_scores[summary.measure]:.1f} "
        f"against the base's {summary.scores['before'][summary.measure]:.1f}"
    )
    if summary.comparison:
        evidence += f", p = {summary.comparison['p_value']:.2g} by a paired permutation test"
    if summary.improved:
        return f"Training beat the base ({evidence})."
    if _has_fewer_errors(summary):
        return f"The gain over the base could be chance ({evidence})."
    return f"Training did not beat the base ({evidence})."


def describe_sample(summary: Summary) -> str:
    """State which utterances `summary.scores` were measured on."""
    count = summary.scores["after"]["utterances"]
    tuning_count = summary.comparison["tuning_utterances"] if summary.comparison else count
    sample = f"Measured on {count:,} dev utterance{'s' if count > 1 else ''}"
    if not tuning_count:
        return f"{sample}, none of which chose the checkpoint or tuned the decoding."
    share = "all" if tuning_count == count else f"{tuning_count:,}"
    return f"{sample}, {share} of which also chose the checkpoint or tuned the decoding, so the figure is optimistic."


def _has_fewer_errors(summary: Summary) -> bool:
    return summary.scores["after"][summary.measure] < summary.scores["before"][summary.measure]
