"""Keep text that could identify one line of `--text` out of an export."""

from dataclasses import replace

from buzzasr.decoding.types import RescoringWeights
from buzzasr.lm.pruning import prune_private_ngrams
from buzzasr.models.base import ModelBundle
from buzzasr.utils.logging import log


def remove_private_text(bundle: ModelBundle) -> ModelBundle:
    """Return `bundle` with its language model pruned or removed, or `bundle` itself if it has no private n-grams."""
    lm = bundle.lm
    if lm is None:
        return bundle
    if lm.is_private is not None:
        if not lm.is_private.any():
            return bundle
        log.info(
            "Omitted the %s n-grams that occur in only one line of the text. --include-private-text keeps them.",
            f"{lm.is_private.sum():,}",
        )
        return replace(bundle, lm=prune_private_ngrams(lm))
    if _is_trained_without_text(bundle):
        return bundle
    log.warning(
        "Omitted the n-gram model, which lowers accuracy: a model of format 2 does not record which n-grams occur in "
        "only one line of the text. Train again, or give --include-private-text."
    )
    defaults = RescoringWeights.create_default(None, 0.0)
    lm_weights = defaults.model_dump(include={"search_ngram", "search_bonus", "ngram", "bonus"})
    return replace(bundle, lm=None, decoding_weights=bundle.decoding_weights.model_copy(update=lm_weights))


def _is_trained_without_text(bundle: ModelBundle) -> bool:
    runs = bundle.training_runs
    # A run from any other base may have inherited its n-gram model.
    starts_from_stock = bool(runs) and runs[0].get("base", "").startswith("openai/whisper-")
    return starts_from_stock and not any(run.get("text_lines") for run in runs)
