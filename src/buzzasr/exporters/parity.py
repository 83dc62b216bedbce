"""Measure whether a runtime decodes an export as buzzasr decodes its source.

Texts cannot be compared directly: rounding flips one near tie, and all later tokens differ. So the source model is
teacher-forced on the runtime's tokens, each of which must be nearly as likely as the model's own best token.
For a CTC head, the runtime's greedy text must be nearly as likely as the source model's own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from rapidfuzz.distance import LCSseq

from buzzasr.audio import Samples
from buzzasr.errors import BuzzError
from buzzasr.exporters.runtimes import MAX_CHECKED_TOKENS, RuntimeOutput, decode_greedily
from buzzasr.models.base import ModelBundle
from buzzasr.models.device import Hardware
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.models.whisper.beam_search import build_prefixes, build_suppression_masks
from buzzasr.models.whisper.teacher_forcing import compute_target_logits


@dataclass(frozen=True)
class Parity:
    tokens: int
    same_tokens: int
    """The number of tokens that are also the source model's best token."""
    shortfall: float
    """The mean log probability of the source model's best tokens minus that of the runtime's tokens, in nats."""


@torch.no_grad()
def measure_parity(
    bundle: ModelBundle, windows: Samples, language_token: str, outputs: Iterable[RuntimeOutput]
) -> Parity:
    """Compare the runtime's `outputs` for `windows` (clips x samples) with the predictions of `bundle`."""
    decoder = bundle.model.require_decoder()
    tokenizer = bundle.require_tokenizer()
    [prefix] = build_prefixes(bundle, [language_token])
    suppression_mask, first_step_mask = build_suppression_masks(bundle)
    shortfalls = []
    for window, output in zip(windows, outputs, strict=True):
        # Stock models may generate a timestamp despite the prefix.
        token_ids = [token_id for token_id in output.tokens if token_id < tokenizer.end_id]
        if tokenizer.decode(token_ids) != output.text.strip():
            raise BuzzError(f"it decodes the tokens of {tokenizer.decode(token_ids)!r} as {output.text!r}")
        target_indices = decoder.token_id_to_index[[*token_ids, tokenizer.end_id][:MAX_CHECKED_TOKENS]]
        if (target_indices < 0).any():
            raise BuzzError(f"it generates tokens that the model does not have, in {output.text!r}")
        states, _ = bundle.model.encoder(torch.from_numpy(window)[None], torch.tensor([window.size]))
        logits = compute_target_logits(bundle, decoder.project_encoder_states(states), prefix, target_indices[:-1])
        target_logits = logits.gather(1, target_indices[:, None])[:, 0]
        logits[:, suppression_mask] = -torch.inf
        logits[0, first_step_mask] = -torch.inf
        # A runtime that suppresses fewer tokens may choose a likelier one.
        shortfalls.append((logits.amax(dim=1) - target_logits).clamp(min=0))
    shortfall = torch.cat(shortfalls)
    return Parity(len(shortfall), int((shortfall == 0).sum()), float(shortfall.mean()))


@torch.no_grad()
def measure_ctc_parity(bundle: ModelBundle, clips: Sequence[Samples], outputs: Iterable[RuntimeOutput]) -> Parity:
    """Compare the runtime's greedy `outputs` for `clips` with those of `bundle`. A token is a character."""
    backend = TorchBackend(bundle, Hardware.detect("cpu"))
    assert backend.ctc
    head = bundle.model.require_ctc_head()
    token_count = 0
    same_count = 0
    total_shortfall = 0.0
    for states, output in zip(backend.encode(clips), outputs, strict=True):
        expected = decode_greedily(head(states).numpy(), head.characters)
        expected_score, score = backend.ctc.score_texts([states], {0: [expected, output.text]})[0].tolist()
        token_count += max(len(expected), len(output.text))
        same_count += LCSseq.similarity(expected, output.text)
        total_shortfall += max(expected_score - score, 0.0)
    return Parity(token_count, same_count, total_shortfall / max(1, token_count))
