"""Teacher forcing with Whisper's attention decoder in ONNX Runtime: n-best rescoring and language detection."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from buzzasr.decoding.prefix_tree import PrefixTree
from buzzasr.decoding.types import IMPOSSIBLE_SCORE
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.utils.arrays import Floats


class OnnxDecoderGraph:
    """`session` has one embedding row, and one output column, for each of `active_token_ids`."""

    def __init__(self, session: Any, tokenizer: WhisperTokenizer, active_token_ids: Sequence[int]) -> None:
        self._session = session
        self.tokenizer = tokenizer
        self.token_id_to_index = np.full(max(tokenizer.size, active_token_ids[-1] + 1), -1)
        self.token_id_to_index[active_token_ids] = np.arange(len(active_token_ids))

    def compute_log_probs(self, encoder_states: Floats, tree: PrefixTree) -> Floats:
        """Return nodes x active tokens. The first active token replaces an inactive one in `tree`."""
        ancestors = tree.build_ancestor_mask(len(tree.parents))
        inputs = {
            "states": encoder_states[None],
            "token_indices": self.token_id_to_index[tree.token_ids].clip(min=0)[None],
            "positions": ancestors.sum(axis=1) - 1,
            "attention_bias": np.where(ancestors, np.float32(0), np.float32(-np.inf)),
        }
        log_probs: Floats = self._session.run(None, inputs)[0][0]
        return log_probs


class OnnxAttentionDecoder:
    """Implements the part of `AttentionDecoder` that a model needs if only its CTC head proposes texts."""

    def __init__(self, graph: OnnxDecoderGraph, encoder_states: Sequence[Floats]) -> None:
        self._graph = graph
        self._tokenizer = graph.tokenizer
        self._encoder_states = encoder_states

    def compute_language_probabilities(self) -> list[dict[str, float]]:
        language_ids = self._tokenizer.language_ids
        columns = self._graph.token_id_to_index[list(language_ids.values())]
        tree = PrefixTree([self._tokenizer.start_id], [-1], [], [])
        rows = []
        for states in self._encoder_states:
            log_probs = self._graph.compute_log_probs(states, tree)[0, columns]
            probabilities = np.exp(log_probs - np.logaddexp.reduce(log_probs))
            rows.append(dict(zip(language_ids, probabilities.tolist(), strict=True)))
        return rows

    def score_texts(self, language_tokens: Sequence[str], texts: Mapping[int, list[str]]) -> dict[int, Floats]:
        scores: dict[int, Floats] = {}
        tokenizer = self._tokenizer
        for index, clip_texts in texts.items():
            language_id = tokenizer.language_ids[language_tokens[index]]
            prefix = [tokenizer.start_id, language_id, tokenizer.transcribe_id, tokenizer.no_timestamps_id]
            tree = PrefixTree.from_texts(tokenizer, prefix, clip_texts)
            log_probs = self._graph.compute_log_probs(self._encoder_states[index], tree)
            text_scores = []
            for path, target in zip(tree.paths, tree.targets, strict=True):
                columns = self._graph.token_id_to_index[target]
                text_scores.append(np.where(columns < 0, IMPOSSIBLE_SCORE, log_probs[path, columns]).sum(dtype=float))
            scores[index] = np.array(text_scores)
        return scores

    def _raise_unsupported(self, *_: object) -> NoReturn:
        raise NotImplementedError("The ONNX decoder only scores texts. Pass the driver's options to load_backend.")

    generate_hypotheses = compute_alignment_inputs = _raise_unsupported
