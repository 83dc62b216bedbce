"""The options, weights and results of decoding."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from buzzasr.errors import BuzzError
from buzzasr.lm.ngram import NgramLM

BLANK = 0
"""The column of the CTC blank. Column n is character n - 1 of the alphabet."""
IMPOSSIBLE_SCORE = -1e6
"""The log probability of a text that a model cannot produce. It is finite, so that a weight of 0 cancels it."""
DEFAULT_LM_WEIGHT = 0.8
DEFAULT_EXTRA_BONUS = 0.6

# The typical ratio of the LM's per-character entropy to its unigram entropy.
_CONDITIONAL_ENTROPY_RATIO = 0.7


@dataclass(frozen=True)
class DecodingOptions:
    beam_size: int = 1
    """The attention decoder's beam size; 1 is greedy decoding."""
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    """No token n-gram of this size may occur twice; 0 disables the constraint."""
    max_tokens: int | None = None
    """Truncates the hypothesis, so it is only for probes and benchmarks."""
    ctc_mode: Literal["off", "joint", "only"] = "off"
    """`joint` rescores the CTC n-best list with the model's weights, and equals `off` without a CTC head."""


_OPTIONS_BY_NAME = {
    "auto": DecodingOptions(ctc_mode="joint"),
    "greedy": DecodingOptions(),
    "beam": DecodingOptions(beam_size=5),
    "ctc": DecodingOptions(ctc_mode="only"),
    "paper": DecodingOptions(repetition_penalty=1.2, no_repeat_ngram_size=3),
}


def get_decoding_options(name: str) -> DecodingOptions:
    """Return the options that `--decoding name` selects."""
    if name not in _OPTIONS_BY_NAME:
        raise BuzzError(f"There is no decoding {name!r}. Use one of: {', '.join(_OPTIONS_BY_NAME)}.")
    return _OPTIONS_BY_NAME[name]


class ConfidenceWeights(BaseModel):
    """A logistic regression from a word's features to the probability that it is right. The field names are stored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    intercept: float
    peak_probability: float
    """Of the geometric mean of the characters' highest CTC posteriors."""
    log_length: float
    log_path_cost: float
    """Of log(1 + the cost of the aligned path from the previous word to the next), which reveals missing characters."""
    lm_log_prob: float
    """Of the characters' mean log probability in the LM."""


class RescoringWeights(BaseModel):
    """Weights of log probabilities, relative to a CTC weight of 1. The field names are stored in `buzzasr.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    search_ngram: float = 0.0
    """The LM weight for shallow fusion in the CTC beam search."""
    search_bonus: float = 0.0
    """The insertion bonus in the CTC beam search, for each character that the LM scores."""
    decoder: float = 0.5
    """The attention decoder's weight in n-best rescoring."""
    ngram: float = 0.0
    """The LM weight in n-best rescoring."""
    bonus: float = 0.0
    """The insertion bonus in n-best rescoring."""
    rarity: float = 0.6
    """The fraction of the unigram prior that is subtracted from the LM score, since the CTC head has learned it too."""
    decoder_proposes: bool = True
    """Whether the attention decoder's hypothesis is added to the n-best list."""
    head_proposes: bool = True
    """If false, the attention decoder's hypothesis is the result, with no rescoring."""
    confidence: ConfidenceWeights | None = Field(default=None, exclude_if=lambda weights: weights is None)
    """None if word confidences are not calibrated."""

    @property
    def needs_decoder_hypothesis(self) -> bool:
        return self.decoder_proposes or not self.head_proposes

    @classmethod
    def create_default(
        cls, lm: NgramLM | None, lm_weight: float = DEFAULT_LM_WEIGHT, extra_bonus: float = DEFAULT_EXTRA_BONUS
    ) -> RescoringWeights:
        """Return weights whose insertion bonus is the expected LM cost of a character plus `extra_bonus`."""
        entropy = lm.entropy if lm else 0
        bonus = round(extra_bonus + lm_weight * _CONDITIONAL_ENTROPY_RATIO * entropy, 2)
        return cls(search_ngram=lm_weight, search_bonus=bonus, ngram=lm_weight, bonus=bonus)


@dataclass(frozen=True)
class Hypothesis:
    """A decoded text. Each score is a log probability of the whole text, or None if decoding did not compute it."""

    text: str
    is_complete: bool = True
    """False if the attention decoder reached its token limit."""
    step_count: int = 0
    """The tokens that the attention decoder generated for it, including the end token and any repetition loop."""
    ctc_score: float | None = None
    decoder_score: float | None = None
    lm_score: float | None = None
