"""Rank transcripts by their edit distance from a model's hypotheses."""

from collections.abc import Iterable

from rapidfuzz.distance import Levenshtein

from buzzasr.corpus.types import Clip
from buzzasr.data.checking import SuspectTranscript
from buzzasr.data.statistics import RowAudio
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import recognize_clips
from buzzasr.text.normalization import compute_sentence_key
from buzzasr.utils.io import StrPath


def rank_transcripts(model: StrPath, device: str, clips: Iterable[Clip]) -> list[SuspectTranscript]:
    """Return every clip, the one whose transcript differs most from the hypothesis of `model` first."""
    # Use CTC decoding: the attention decoder can memorise mislabelled transcripts.
    driver = DecodingDriver.load(model, device=device).with_ctc_decoding()
    suspects = []
    for utterance, seconds, hypothesis in recognize_clips(driver, clips):
        reference_key = compute_sentence_key(utterance.text, utterance.language)
        hypothesis_key = compute_sentence_key(hypothesis, utterance.language)
        mismatch = Levenshtein.normalized_distance(reference_key, hypothesis_key)
        row = RowAudio.from_utterance(utterance, seconds)
        suspects.append(SuspectTranscript(**vars(row), heard=hypothesis, mismatch=round(mismatch, 4)))
    return sorted(suspects, key=lambda suspect: -suspect.mismatch)
