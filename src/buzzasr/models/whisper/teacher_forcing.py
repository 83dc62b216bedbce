"""Teacher forcing with Whisper's attention decoder: the scores of given texts, and their cross-attention weights."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from buzzasr.decoding.prefix_tree import PrefixTree
from buzzasr.decoding.types import IMPOSSIBLE_SCORE
from buzzasr.decoding.word_timestamps import AlignmentInput
from buzzasr.models.base import ModelBundle, TextDecoder
from buzzasr.models.invariance import use_single_thread
from buzzasr.models.kv_cache import CrossAttentionCache
from buzzasr.tokenizer.whisper import MAX_TOKENS, WhisperTokenizer
from buzzasr.utils.arrays import Floats, Ints

_SMOOTHING_FRAMES = 7


def compute_target_logits(
    bundle: ModelBundle, cross_attention: CrossAttentionCache, prefix: Tensor, target_indices: Tensor
) -> Tensor:
    """For one clip, return (targets + 1) x active tokens: the logits at each of `target_indices` and after the last."""
    decoder = bundle.model.require_decoder()
    states = decoder(torch.cat([prefix, decoder.active_token_ids[target_indices]])[None], cross_attention)
    return decoder.compute_logits(states[0, len(prefix) - 1 :])


def _pad_token_ids(decoder: TextDecoder, sequences: Sequence[list[int]]) -> Tensor:
    """Return sequences x tokens. The first active id replaces the padding and any inactive token."""
    width = max(map(len, sequences))
    padded = [sequence + [0] * (width - len(sequence)) for sequence in sequences]
    token_ids = decoder.active_token_ids.new_tensor(padded)
    return decoder.active_token_ids[decoder.token_id_to_index[token_ids].clamp(min=0)]


def compute_decoder_scores(
    bundle: ModelBundle, cross_attention: CrossAttentionCache, prefixes: list[list[int]], text_lists: list[list[str]]
) -> list[Floats]:
    """Return the log probability of each text of each clip, from one decoder pass.

    If one of a clip's texts exceeds `MAX_TOKENS`, all of that clip's scores are 0.
    """
    decoder = bundle.model.require_decoder()
    tokenizer = bundle.require_tokenizer()
    trees = [PrefixTree.from_texts(tokenizer, *pair) for pair in zip(prefixes, text_lists, strict=True)]
    inputs = _pad_token_ids(decoder, [tree.token_ids for tree in trees])
    states = decoder(inputs, cross_attention, ancestors=_build_ancestor_mask(trees).to(inputs.device))

    edges = [
        [edge for path, target in zip(tree.paths, tree.targets, strict=True) for edge in zip(path, target, strict=True)]
        for tree in trees
    ]
    edge_counts = [len(tree_edges) for tree_edges in edges]
    edge_table = inputs.new_tensor([edge for tree_edges in edges for edge in tree_edges]).view(-1, 2)
    nodes, target_ids = edge_table.unbind(dim=1)
    columns = decoder.token_id_to_index[target_ids]
    # Clip by clip, since the logits of a whole batch take gigabytes.
    clips = zip(states, trees, nodes.split(edge_counts), columns.split(edge_counts), strict=True)
    log_probs = []
    for clip_states, tree, clip_nodes, clip_columns in clips:
        logits = decoder.compute_logits(clip_states[: len(tree.token_ids)])
        log_probs.append(logits.float().log_softmax(dim=-1)[clip_nodes, clip_columns])
    token_scores = torch.cat(log_probs).masked_fill(columns < 0, IMPOSSIBLE_SCORE).cpu()
    return [
        np.array([sum(text_scores.tolist()) for text_scores in clip_scores.split([*map(len, tree.targets)])])
        for tree, clip_scores in zip(trees, token_scores.split(edge_counts), strict=True)
    ]


def _build_ancestor_mask(trees: list[PrefixTree]) -> Tensor:
    """Return trees x nodes x nodes. A padding node attends only to itself."""
    node_count = max(len(tree.parents) for tree in trees)
    return torch.from_numpy(np.stack([tree.build_ancestor_mask(node_count) for tree in trees]))


def compute_attention_alignment_inputs(
    bundle: ModelBundle,
    cross_attention: CrossAttentionCache,
    prefixes: Tensor,
    texts: list[str],
    window_frame_counts: list[int],
    audio_frame_counts: list[int],
) -> list[AlignmentInput]:
    """Score each token of `texts` in each frame by the alignment heads' weights, as openai-whisper does.

    The decoder attends to `window_frame_counts` frames, and the scores cover the first `audio_frame_counts`.
    """
    decoder = bundle.model.require_decoder()
    tokenizer = bundle.require_tokenizer()
    prefix_length = prefixes.shape[1]
    targets = [tokenizer.strip_leading_space(ids)[: MAX_TOKENS - prefix_length] for ids in tokenizer.encode(texts)]
    target_ids = _pad_token_ids(decoder, targets)
    layer_inputs: list[Tensor] = []
    states = decoder(torch.cat([prefixes, target_ids], dim=1), cross_attention, cross_attention_inputs=layer_inputs)

    heads = _get_alignment_heads(bundle)
    layers = {layer for layer, _ in heads}
    queries_by_layer = {layer: decoder.project_cross_attention_queries(layer, layer_inputs[layer]) for layer in layers}
    queries = torch.stack([queries_by_layer[layer][:, head] for layer, head in heads], dim=1)
    keys = torch.stack([cross_attention.get_keys(layer)[:, head] for layer, head in heads], dim=1)
    columns = decoder.token_id_to_index[target_ids]
    # All clips are queued on the device before the first transfer to the host.
    results = []
    for row, target in enumerate(targets):
        stop = prefix_length + len(target)
        logits = decoder.compute_logits(states[row, prefix_length - 1 : stop - 1]).float()
        log_probs = logits.log_softmax(dim=1).gather(1, columns[row, : len(target), None])[:, 0]
        clip_queries = queries[row, :, prefix_length - 2 : stop]
        clip_keys = keys[row, :, : window_frame_counts[row]]
        results.append((_score_frames(clip_queries, clip_keys, audio_frame_counts[row]), log_probs))
    return [
        AlignmentInput(
            text,
            frame_scores.cpu().numpy(),
            label_columns=list(range(1, len(target) + 1)),
            character_to_label=_map_characters_to_tokens(tokenizer, text, target),
            label_log_probs=log_probs.cpu().numpy(),
        )
        for (frame_scores, log_probs), text, target in zip(results, texts, targets, strict=True)
    ]


def _get_alignment_heads(bundle: ModelBundle) -> list[Sequence[int]]:
    """Return (layer, head) pairs: those of the generation config, or else all in the upper half of the decoder."""
    decoder = bundle.model.require_decoder()
    heads = [pair for pair in bundle.generation_config.get("alignment_heads") or [] if pair[0] < decoder.layer_count]
    upper_layers = range(decoder.layer_count // 2, decoder.layer_count)
    return heads or list(product(upper_layers, range(decoder.head_count)))


def _score_frames(queries: Tensor, keys: Tensor, frame_count: int) -> Tensor:
    """Return frames x (silence and tokens), from heads x positions x head_dim `queries` and `keys`.

    `queries` has one extra position before and one after those of the text, which attend to the surrounding silence.
    """
    with use_single_thread(keys.device):
        # Contiguous, so that the kernel does not depend on the strides of the batch.
        products = queries.contiguous() @ keys.contiguous().transpose(1, 2)
        weights = (products.float() * keys.shape[2] ** -0.5).softmax(dim=-1)[..., :frame_count]
        # Standardise each frame over the tokens.
        z_scores = (weights - weights.mean(dim=1, keepdim=True)) / weights.std(dim=1, keepdim=True).clamp(min=1e-9)
        smoothed = F.avg_pool1d(z_scores.mean(dim=0), _SMOOTHING_FRAMES, 1, _SMOOTHING_FRAMES // 2)
    silence = torch.maximum(smoothed[:1], smoothed[-1:]).clamp(min=0)
    return torch.cat([silence, smoothed[1:-1]]).T


def _map_characters_to_tokens(tokenizer: WhisperTokenizer, text: str, token_ids: list[int]) -> Ints:
    token_ends = np.cumsum([len(tokenizer.id_to_text_token[token_id]) for token_id in token_ids])
    first_offset = 1 if tokenizer.id_to_text_token[token_ids[0]].startswith("Ġ") else 0
    character_ends = first_offset + np.cumsum([len(character.encode()) for character in text])
    return np.searchsorted(token_ends, character_ends).clip(max=len(token_ids) - 1)
