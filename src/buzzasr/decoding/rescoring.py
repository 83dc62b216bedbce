"""N-best rescoring: the CTC head, the attention decoder and the LM rank the hypotheses of the first two."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from buzzasr.decoding.ctc_beam_search import CtcBeamSearch, CtcFrames
from buzzasr.decoding.types import Hypothesis, RescoringWeights
from buzzasr.lm.ngram import NgramLM
from buzzasr.text.normalization import normalize_whitespace, strip_punctuation
from buzzasr.utils.arrays import Floats

NBEST_SIZE = 8

# Up to this many times more texts than are needed are examined, since most are formatting variants.
_OVERSAMPLING_FACTOR = 5
_MAX_FORMATTING_VARIANTS = 2
# The attention decoder is as surprised by a hotword as the search is, so the bias grows with the decoder's weight.
_BIAS_WEIGHT_PER_DECODER_WEIGHT = 0.5
_MIN_BIAS_GAIN = 0.5

type TextScorer = Callable[[Mapping[int, list[str]]], dict[int, Floats]]
"""Maps the texts of each clip index to their log probabilities."""


@dataclass(frozen=True)
class NbestList:
    """One clip's candidates. Each array has one value for each text, and is None if it was not computed."""

    texts: list[str]
    """Those of the CTC search, the best first, and then that of the attention decoder if it is different."""
    ctc_text_count: int
    lengths: list[int]
    """The number of characters of each text that the LM scores."""
    ctc_scores: Floats | None
    decoder_scores: Floats | None
    lm_scores: Floats | None
    bias_scores: Floats | None = None
    """What hotwords and a domain LM add to each text's score in the search."""

    def build_score_matrix(self) -> Floats:
        """Return texts x 4: the CTC, decoder and LM scores (0 if not computed), and the length."""
        columns = (self.ctc_scores, self.decoder_scores, self.lm_scores, self.lengths)
        zeros = np.zeros(len(self.texts))
        return np.stack([zeros if column is None else column for column in columns], axis=1, dtype=np.float64)

    def rank_candidates(self, weights: RescoringWeights) -> list[int]:
        """Return the indices of the candidates, by descending weighted sum of scores."""
        candidate_count = len(self.texts) if weights.decoder_proposes else self.ctc_text_count
        scores = (self.build_score_matrix() * [1, weights.decoder, weights.ngram, weights.bonus]).sum(axis=1)
        if self.bias_scores is not None:
            scores += (1 + _BIAS_WEIGHT_PER_DECODER_WEIGHT * weights.decoder) * self.bias_scores
        indices: list[int] = np.argsort(-scores[:candidate_count], stable=True).tolist()
        return indices

    def select_best(self, weights: RescoringWeights) -> Hypothesis:
        """Return the candidate with the highest weighted sum of scores."""
        index = self.rank_candidates(weights)[0]
        return Hypothesis(
            self.texts[index],
            ctc_score=None if self.ctc_scores is None else float(self.ctc_scores[index]),
            decoder_score=None if self.decoder_scores is None else float(self.decoder_scores[index]),
            lm_score=None if self.lm_scores is None else float(self.lm_scores[index]),
        )

    def select_result(self, weights: RescoringWeights, decoder_hypothesis: Hypothesis | None) -> Hypothesis:
        """Return the best candidate. Unless `weights.head_proposes`, only a bias can displace `decoder_hypothesis`."""
        best = self.select_best(weights)
        if weights.head_proposes or not decoder_hypothesis:
            return best
        if self.bias_scores is None:
            return decoder_hypothesis
        bias_by_text = dict(zip(self.texts, self.bias_scores.tolist(), strict=True))
        bias_gain = bias_by_text[best.text] - bias_by_text.get(decoder_hypothesis.text, 0)
        return best if bias_gain > _MIN_BIAS_GAIN else decoder_hypothesis


def generate_ctc_nbest(search: CtcBeamSearch, clips: Sequence[CtcFrames], size: int = NBEST_SIZE) -> list[list[str]]:
    """Return at most `size` diverse texts for each of `clips`, the best first."""
    return [_select_diverse_texts(texts, size) for texts in search.decode_clips(clips, with_alternatives=size > 1)]


def _select_diverse_texts(texts: Iterable[str], size: int) -> list[str]:
    """Keep only the first few texts that differ from an earlier one just in spaces, case or punctuation."""
    kept_texts: list[str] = []
    spellings: set[str] = set()
    for text in map(normalize_whitespace, islice(texts, _OVERSAMPLING_FACTOR * size)):
        spelling = strip_punctuation(text).replace(" ", "").casefold()
        is_allowed = spelling not in spellings or len(kept_texts) - len(spellings) < _MAX_FORMATTING_VARIANTS
        if is_allowed and text not in kept_texts:
            kept_texts.append(text)
            spellings.add(spelling)
        if len(kept_texts) == size:
            break
    return kept_texts


def build_nbest_lists(
    ctc_texts: Sequence[list[str]],
    decoder_hypotheses: Sequence[Hypothesis],
    ctc_scorer: TextScorer,
    decoder_scorer: TextScorer | None,
    lm: NgramLM | None,
    rarity_weight: float,
    bias_scorer: TextScorer | None = None,
) -> list[NbestList]:
    """Combine and score each clip's `ctc_texts` and its entry in `decoder_hypotheses`, which may be empty.

    An incomplete hypothesis is no candidate. A clip with a single candidate is not passed to the scorers.
    """
    text_lists = [list(texts) for texts in ctc_texts]
    for texts, hypothesis in zip(text_lists, decoder_hypotheses, strict=False):
        if hypothesis.is_complete and hypothesis.text not in texts:
            texts.append(hypothesis.text)
    ambiguous_lists = {index: texts for index, texts in enumerate(text_lists) if len(texts) > 1}
    ctc_scores = ctc_scorer(ambiguous_lists)
    decoder_scores = decoder_scorer(ambiguous_lists) if decoder_scorer else {}
    bias_scores = bias_scorer(ambiguous_lists) if bias_scorer else {}
    lm_scores = _compute_lm_scores(lm, text_lists, rarity_weight) if lm else {}
    return [
        NbestList(
            texts,
            ctc_text_count=len(ctc_texts[index]),
            lengths=[len(lm.prepare_text(text) if lm else text) for text in texts],
            ctc_scores=ctc_scores.get(index),
            decoder_scores=decoder_scores.get(index),
            lm_scores=lm_scores.get(index),
            bias_scores=bias_scores.get(index),
        )
        for index, texts in enumerate(text_lists)
    ]


def _compute_lm_scores(lm: NgramLM, text_lists: list[list[str]], rarity_weight: float) -> dict[int, Floats]:
    all_texts = [text for texts in text_lists for text in texts]
    scores = lm.score_lines(all_texts) + [rarity_weight * lm.compute_rarities(text).sum() for text in all_texts]
    boundaries = np.cumsum([len(texts) for texts in text_lists[:-1]], dtype=int)
    return dict(enumerate(np.split(scores, boundaries)))
