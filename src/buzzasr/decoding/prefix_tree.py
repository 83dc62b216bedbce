"""The token prefix tree with which the attention decoder scores an n-best list in one pass."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from buzzasr.tokenizer.whisper import MAX_TOKENS, WhisperTokenizer

# After this many tokens of a common suffix, the token scores of two texts are nearly equal, and are reused.
_RESCORED_SUFFIX_TOKENS = 6


@dataclass(frozen=True)
class PrefixTree:
    """One clip's texts. They share their common prefixes, and reuse the scores of the first text's suffix."""

    token_ids: list[int]
    """The token of each node. Parents come before their children."""
    parents: list[int]
    paths: list[list[int]]
    """For each text, the node that predicts each of its targets."""
    targets: list[list[int]]

    @classmethod
    def from_texts(cls, tokenizer: WhisperTokenizer, prefix: list[int], texts: list[str]) -> PrefixTree:
        targets = [[*tokenizer.strip_leading_space(ids), tokenizer.end_id] for ids in tokenizer.encode(texts)]
        if len(prefix) + max(map(len, targets)) > MAX_TOKENS:
            return cls(prefix[:1], [-1], [[] for _ in texts], [[] for _ in texts])
        node_by_edge = {(index - 1, token_id): index for index, token_id in enumerate(prefix)}
        paths: list[list[int]] = []
        for target in targets:
            suffix_length = _count_common_suffix(target, targets[0]) if paths else 0
            reused_count = max(0, suffix_length - _RESCORED_SUFFIX_TOKENS)
            path = [len(prefix) - 1]
            for token_id in target[: len(target) - reused_count - 1]:
                path.append(node_by_edge.setdefault((path[-1], token_id), len(node_by_edge)))
            paths.append(path + paths[0][-reused_count:] if reused_count else path)
        return cls([token_id for _, token_id in node_by_edge], [parent for parent, _ in node_by_edge], paths, targets)

    def build_ancestor_mask(self, node_count: int) -> NDArray[np.bool_]:
        """Return `node_count` x `node_count`: each node's ancestors and itself. A padding node has only itself."""
        mask = np.eye(node_count, dtype=bool)
        for node, parent in enumerate(self.parents[1:], 1):
            mask[node] |= mask[parent]
        return mask


def _count_common_suffix(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((length for length, (left, right) in pairs if left != right), min(len(first), len(second)))
