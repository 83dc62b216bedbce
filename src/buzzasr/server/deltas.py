"""Turn the changing hypotheses of a growing chunk into text that only grows, by the LocalAgreement policy."""

from rapidfuzz.distance import Levenshtein, Prefix

# A revision seldom changes the length of the text that was sent by more characters.
_MAX_LENGTH_CHANGE = 20


class DeltaTracker:
    """Sends the characters on which two consecutive hypotheses agree. Sent text is never retracted."""

    def __init__(self) -> None:
        self._sent_text = ""
        self._previous_tail = ""

    def compute_delta(self, hypothesis: str, is_final: bool = False) -> str:
        """Return the text to append. A final hypothesis needs no agreement."""
        tail = hypothesis[self._find_tail_offset(hypothesis) :]
        delta = tail if is_final else tail[: Prefix.similarity(tail, self._previous_tail)].rstrip()
        self._sent_text += delta
        self._previous_tail = tail[len(delta) :]
        return delta

    def _find_tail_offset(self, hypothesis: str) -> int:
        """Return the length of the prefix of `hypothesis` that is most similar to the sent text."""
        sent_length = len(self._sent_text)
        offsets = range(max(0, sent_length - _MAX_LENGTH_CHANGE), sent_length + _MAX_LENGTH_CHANGE)
        return min(
            offsets,
            key=lambda offset: (Levenshtein.distance(self._sent_text, hypothesis[:offset]), abs(offset - sent_length)),
        )
