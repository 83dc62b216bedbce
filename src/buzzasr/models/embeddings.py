"""Replace a model's tokenizer and initialise the new embedding (section 3.1 and appendix D of the paper)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Literal

import torch
from anyascii import anyascii
from torch import Tensor
from torch.nn import functional as F

from buzzasr.models.base import ModelBundle
from buzzasr.models.whisper.model import get_whisper_config
from buzzasr.tokenizer.layout import restore_whisper_token_ids
from buzzasr.tokenizer.whisper import WhisperTokenizer, text_to_token, token_to_bytes

# The remainder of a row, from the token's bytes, distinguishes tokens that have the same romanization.
_ROMANIZATION_WEIGHT = 0.7


def replace_tokenizer(
    bundle: ModelBundle,
    tokenizer: WhisperTokenizer,
    *,
    initialization: Literal["stock", "mean", "romanised", "random"],
    active_token_ids: Sequence[int],
    required_token_ids: Collection[int],
    seed: int,
) -> ModelBundle:
    """Return a new bundle with `tokenizer`, whose embedding has rows for `active_token_ids`.

    "stock" keeps the rows, for an unchanged tokenizer. Suppressed tokens stay so, except for `required_token_ids`.
    """
    old_tokenizer = bundle.require_tokenizer()
    decoder = bundle.model.require_decoder()
    old_active_ids = set(decoder.active_token_ids.tolist())
    embedding = restore_inactive_rows(decoder.get_full_embedding(), old_tokenizer, old_active_ids)
    if initialization == "random":
        embedding = initialize_randomly(embedding, tokenizer, get_whisper_config(bundle.model).init_std, seed)
    elif initialization == "romanised":
        embedding = initialize_from_romanization(embedding, old_tokenizer, tokenizer)
    elif initialization == "mean":
        embedding = initialize_from_subtokens(embedding, old_tokenizer, tokenizer)
    model = bundle.model.replace_decoder(decoder.replace_embedding(embedding, active_token_ids))

    suppressed_tokens = {old_tokenizer.id_to_text_token.get(token_id) for token_id in bundle.suppressed_token_ids}
    suppressed_ids = {token_id for token, token_id in tokenizer.text_ids.items() if token in suppressed_tokens}
    generation_config = {
        **bundle.generation_config,
        "suppress_tokens": [*sorted(suppressed_ids - set(required_token_ids)), *_list_control_ids(old_tokenizer)],
        # Unlike stock Whisper, the end token may come first, so that audio without speech gives no text.
        "begin_suppress_tokens": [tokenizer.space_id],
    }
    return replace(bundle, model=model, tokenizer=tokenizer, generation_config=generation_config)


def convert_to_stock_layout(bundle: ModelBundle) -> ModelBundle:
    """Return another trainer's model with the token ids that runtimes assume, without tokens that do not fit."""
    old_ids = bundle.require_tokenizer().token_to_id
    tokenizer = restore_whisper_token_ids(bundle.require_tokenizer())
    decoder = bundle.model.require_decoder()
    old_embedding = decoder.get_full_embedding()
    new_to_old_id = {
        token_id: old_ids[token]
        for token, token_id in tokenizer.token_to_id.items()
        if token in old_ids and old_ids[token] < len(old_embedding)
    }
    embedding = torch.zeros(tokenizer.size, decoder.width)
    embedding[list(new_to_old_id)] = old_embedding[list(new_to_old_id.values())]
    model = bundle.model.replace_decoder(decoder.replace_embedding(embedding, sorted(new_to_old_id)))
    generation_config = {**bundle.generation_config, "suppress_tokens": _list_control_ids(tokenizer)}
    return replace(bundle, model=model, tokenizer=tokenizer, generation_config=generation_config)


def initialize_from_subtokens(embedding: Tensor, old: WhisperTokenizer, new: WhisperTokenizer) -> Tensor:
    """Return an embedding for `new`: a shared token keeps its row, and any other gets the mean of its `old` pieces."""
    source_ids = {
        token_id: [old.encodable_tokens[token]] if token in old.encodable_tokens else old.encode_token(token)
        for token, token_id in new.encodable_tokens.items()
    }
    return _assign_mean_rows(embedding, source_ids)


def initialize_from_romanization(embedding: Tensor, old: WhisperTokenizer, new: WhisperTokenizer) -> Tensor:
    """As `initialize_from_subtokens`, but interpolate each non-ASCII token with its romanization."""
    source_ids = {}
    for token, token_id in new.encodable_tokens.items():
        token_bytes = token_to_bytes(token)
        romanization = anyascii(token_bytes.decode(errors="ignore"))
        if romanization.strip().isalpha() and not token_bytes.isascii():
            source_ids[token_id] = old.encode_token(text_to_token(romanization.lower()))
    new_embedding = initialize_from_subtokens(embedding, old, new)
    interpolated = new_embedding.lerp(_assign_mean_rows(embedding, source_ids), _ROMANIZATION_WEIGHT)
    new_embedding[list(source_ids)] = interpolated[list(source_ids)]
    return new_embedding


def initialize_randomly(embedding: Tensor, tokenizer: WhisperTokenizer, std: float, seed: int) -> Tensor:
    """Return an embedding with normally distributed rows for the text tokens. Special tokens keep their rows."""
    token_ids = sorted(tokenizer.encodable_tokens.values())
    generator = torch.Generator().manual_seed(seed)
    new_embedding = embedding.clone()
    new_embedding[token_ids] = std * torch.randn(len(token_ids), embedding.shape[1], generator=generator)
    return new_embedding


def restore_inactive_rows(embedding: Tensor, tokenizer: WhisperTokenizer, active_token_ids: set[int]) -> Tensor:
    """Return an embedding in which each token that an earlier run left inactive has the mean row of its bytes."""
    tokens = tokenizer.encodable_tokens
    source_ids = {
        token_id: [tokens[byte] for byte in token]
        for token, token_id in tokens.items()
        if token_id not in active_token_ids
    }
    return _assign_mean_rows(embedding, source_ids)


def _assign_mean_rows(embedding: Tensor, source_ids: Mapping[int, list[int]]) -> Tensor:
    """Return a copy of `embedding` in which the row of each key is the mean of the rows of its source ids."""
    new_embedding = embedding.clone()
    if source_ids:
        offsets = torch.tensor([0, *accumulate(map(len, source_ids.values()))][:-1])
        flat_ids = torch.tensor(list(chain.from_iterable(source_ids.values())))
        new_embedding[list(source_ids)] = F.embedding_bag(flat_ids, embedding, offsets, mode="mean")
    return new_embedding


def _list_control_ids(tokenizer: WhisperTokenizer) -> list[int]:
    """Return the start and task tokens, which the decoder must never generate."""
    return [tokenizer.start_id, *range(tokenizer.translate_id, tokenizer.no_timestamps_id)]
