"""Batched beam search with Whisper's attention decoder. Greedy decoding is a beam size of 1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from buzzasr.decoding.types import DecodingOptions, Hypothesis
from buzzasr.models.base import ModelBundle
from buzzasr.models.cuda_graph import GraphedStep
from buzzasr.models.invariance import compute_log_softmax
from buzzasr.models.kv_cache import CrossAttentionCache, KvCache
from buzzasr.text.normalization import normalize_whitespace
from buzzasr.tokenizer.whisper import MAX_TOKENS

# A repetition loop must reach both of these, which repetition in real speech rarely does.
_MIN_LOOP_REPEATS = 6
_MIN_LOOP_TOKENS = 48
_STEPS_BETWEEN_LOOP_CHECKS = 8
# The KV cache grows by this many positions. On CUDA, each new shape costs a graph capture.
_CPU_CACHE_INCREMENT = 32
_GPU_CACHE_INCREMENT = 64
# On a GPU, a step takes no less time for fewer rows than this.
_MIN_ROWS_TO_COMPACT = 32


@dataclass(frozen=True)
class _SearchResult:
    token_ids: list[int]
    is_complete: bool
    step_count: int
    sum_logprob: float | None = None


def truncate_repetition_loop(token_ids: list[int]) -> list[int] | None:
    """If `token_ids` end in a repetition loop, return them up to the end of its first period; otherwise None."""
    for period in range(1, len(token_ids) // _MIN_LOOP_REPEATS + 1):
        start = len(token_ids) - period
        while start and token_ids[start - 1] == token_ids[start - 1 + period]:
            start -= 1
        if len(token_ids) - start >= max(_MIN_LOOP_TOKENS, _MIN_LOOP_REPEATS * period):
            return token_ids[: start + period]
    return None


def build_prefixes(bundle: ModelBundle, language_tokens: Sequence[str]) -> Tensor:
    """Return clips x 4 token ids on the model's device: start, language, transcribe and no timestamps."""
    tokenizer = bundle.require_tokenizer()
    task_ids = (tokenizer.transcribe_id, tokenizer.no_timestamps_id)
    prefixes = [(tokenizer.start_id, tokenizer.language_ids[token], *task_ids) for token in language_tokens]
    return bundle.model.require_decoder().active_token_ids.new_tensor(prefixes)


def build_suppression_masks(bundle: ModelBundle) -> tuple[Tensor, Tensor]:
    """Return boolean masks over the active tokens: those suppressed at every step, and those at the first step."""
    token_ids = bundle.model.require_decoder().active_token_ids
    output_ids = torch.from_numpy(bundle.require_tokenizer().output_token_ids).to(token_ids.device)
    suppressed_ids = token_ids.new_tensor(bundle.suppressed_token_ids)
    first_step_ids = token_ids.new_tensor(bundle.generation_config.get("begin_suppress_tokens") or [])
    mask = ~torch.isin(token_ids, output_ids) | torch.isin(token_ids, suppressed_ids)
    return mask, mask | torch.isin(token_ids, first_step_ids)


def run_beam_search(
    bundle: ModelBundle, cross_attention: CrossAttentionCache, prefixes: Tensor, options: DecodingOptions
) -> list[Hypothesis]:
    """Return the best hypothesis for each row of `prefixes`. Greedy decoding computes no `decoder_score`.

    A GPU is synchronised only at the loop checks; a beam that has ended repeats the end token until then.
    """
    state = _SearchState(bundle, cross_attention, prefixes, options)
    clip_indices = list(range(len(prefixes)))
    results: dict[int, _SearchResult] = {}
    while True:
        state.generate_token()
        at_limit = state.length == state.max_length
        check_loops = at_limit or state.length % _STEPS_BETWEEN_LOOP_CHECKS == 0
        if not check_loops and not prefixes.is_cpu:
            continue
        for position, result in state.collect_finished(check_loops, at_limit).items():
            results.setdefault(clip_indices[position], result)
        active_positions = [position for position, index in enumerate(clip_indices) if index not in results]
        if not active_positions:
            break
        if _should_compact(len(active_positions), len(clip_indices), options.beam_size, prefixes.device):
            clip_indices = [clip_indices[position] for position in active_positions]
            state.select_clips(active_positions)
    tokenizer = bundle.require_tokenizer()
    return [
        Hypothesis(
            normalize_whitespace(tokenizer.decode(result.token_ids)),
            result.is_complete,
            result.step_count,
            decoder_score=result.sum_logprob if options.beam_size > 1 else None,
        )
        for _, result in sorted(results.items())
    ]


def _should_compact(active_count: int, clip_count: int, beam_size: int, device: torch.device) -> bool:
    """Return whether to drop the finished clips, which on a GPU costs a copy of both caches and a graph capture."""
    if device.type == "cpu":
        return active_count < clip_count
    return 2 * active_count <= clip_count and clip_count * beam_size > _MIN_ROWS_TO_COMPACT


class _SearchState:
    """One row for each beam of each clip. Tokens are indices into the active embedding."""

    def __init__(
        self, bundle: ModelBundle, cross_attention: CrossAttentionCache, prefixes: Tensor, options: DecodingOptions
    ) -> None:
        self._decoder = bundle.model.require_decoder()
        self._cross_attention = cross_attention
        self._beam_size = options.beam_size
        self._end_id = bundle.require_tokenizer().end_id
        self._end_index = int(self._decoder.token_id_to_index[self._end_id])
        self._active_token_ids = self._decoder.active_token_ids.cpu().numpy()
        self._suppressed, self._suppressed_first = build_suppression_masks(bundle)
        self._apply_penalties = _create_penalties(options)
        self._prefix_length = prefixes.shape[1]
        self.length = self._prefix_length
        self.max_length = min(MAX_TOKENS, self.length + (options.max_tokens or MAX_TOKENS))

        row_count = len(prefixes) * self._beam_size
        self._tokens = prefixes.new_zeros(row_count, self.max_length)
        prefix_indices = self._decoder.token_id_to_index[prefixes]
        self._tokens[:, : self.length] = prefix_indices.repeat_interleave(self._beam_size, dim=0)
        self._sum_logprobs = torch.full((len(prefixes), self._beam_size), -math.inf, device=prefixes.device)
        self._sum_logprobs[:, 0] = 0
        self._end_logprobs = torch.full_like(self._suppressed, -math.inf, dtype=torch.float32)
        self._end_logprobs[self._end_index] = 0
        self._cache_increment = _CPU_CACHE_INCREMENT if prefixes.is_cpu else _GPU_CACHE_INCREMENT
        self._kv_cache = KvCache(cross_attention, row_count, self._cache_increment)
        self._graph = GraphedStep(prefixes.device)

    def generate_token(self) -> None:
        """Append one token to each row."""
        if self.length > self._kv_cache.capacity:
            self._kv_cache.extend_capacity(self._cache_increment)
            self._graph.reset()
        if self.length == self._prefix_length:
            self._append_tokens(self._tokens[:, : self.length], self._suppressed_first)
        # The penalties' shapes change with each token.
        elif self._tokens.is_cuda and not self._apply_penalties:
            self._graph.run(self._run_step)
        else:
            self._run_step()
        self.length += 1

    def collect_finished(self, check_loops: bool, at_limit: bool) -> dict[int, _SearchResult]:
        """Return the result of each finished clip, by its position in the current batch."""
        generated = self._active_token_ids[self._tokens[:, self._prefix_length : self.length].cpu().numpy()]
        generated = generated.reshape(len(self._sum_logprobs), self._beam_size, -1)
        sum_logprobs = self._sum_logprobs.tolist()
        all_ended = (generated[:, :, -1] == self._end_id).all(axis=1)
        finished = {}
        for position in (all_ended | check_loops).nonzero()[0].tolist():
            beams = generated[position].tolist()
            if result := _select_result(beams, sum_logprobs[position], self._end_id, at_limit):
                finished[position] = result
        return finished

    def select_clips(self, positions: list[int]) -> None:
        beams = range(self._beam_size)
        rows = self._tokens.new_tensor([position * self._beam_size + beam for position in positions for beam in beams])
        self._tokens = self._tokens[rows]
        self._sum_logprobs = self._sum_logprobs[positions]
        self._kv_cache.select_rows(rows)
        self._cross_attention = self._cross_attention.select_clips(positions)
        self._graph.reset()

    def _run_step(self) -> None:
        self._append_tokens(self._tokens.index_select(1, self._kv_cache.length), self._suppressed)

    def _append_tokens(self, inputs: Tensor, suppressed: Tensor) -> None:
        states = self._decoder(self._decoder.active_token_ids[inputs], self._cross_attention, self._kv_cache)
        logits = self._decoder.compute_logits(states[:, -1].contiguous()).float()
        if self._apply_penalties:
            logits = self._apply_penalties(self._tokens[:, : self.length], logits)
        logits = logits.masked_fill_(suppressed, -math.inf)
        has_ended = inputs[:, -1:] == self._end_index
        if self._beam_size == 1:
            next_tokens = logits.max(dim=1, keepdim=True).indices.masked_fill_(has_ended, self._end_index)
        else:
            next_tokens = self._extend_beams(torch.where(has_ended, self._end_logprobs, compute_log_softmax(logits)))
        self._tokens.index_copy_(1, self._kv_cache.length, next_tokens)

    def _extend_beams(self, logprobs: Tensor) -> Tensor:
        """Reorder the rows to the parents of each clip's best continuations, and return those tokens."""
        clip_count = len(self._sum_logprobs)
        token_count = logprobs.shape[1]
        totals = self._sum_logprobs.view(-1, 1) + logprobs
        best_totals, best_indices = totals.view(clip_count, -1).topk(self._beam_size)
        first_rows = self._beam_size * torch.arange(clip_count, device=logprobs.device)
        parents = (first_rows[:, None] + best_indices // token_count).view(-1)
        self._sum_logprobs.copy_(best_totals)
        self._tokens.copy_(self._tokens[parents])
        self._kv_cache.reorder_rows(parents)
        return (best_indices % token_count).view(-1, 1)


def _select_result(beams: list[list[int]], scores: list[float], end_id: int, at_limit: bool) -> _SearchResult | None:
    """Return a clip's result once each of its `beams` has ended or is in a loop, or at the token limit."""
    unfinished_beams = [truncate_repetition_loop(beam) for beam in beams if beam[-1] != end_id]
    if None in unfinished_beams and not at_limit:
        return None
    step_count = max(beam.index(end_id) + 1 if end_id in beam else len(beam) for beam in beams)
    finished = [(ids[: ids.index(end_id)], score) for ids, score in zip(beams, scores, strict=True) if end_id in ids]
    if finished:
        # Length normalisation, with the end token counted.
        token_ids, sum_logprob = max(finished, key=lambda pair: pair[1] / (len(pair[0]) + 1))
        return _SearchResult(token_ids, True, step_count, sum_logprob)
    truncated_ids = unfinished_beams[0]
    return _SearchResult(truncated_ids or beams[0], truncated_ids is not None, step_count)


def _create_penalties(options: DecodingOptions) -> Callable[..., Tensor] | None:
    if options.repetition_penalty == 1 and not options.no_repeat_ngram_size:
        return None
    from transformers import LogitsProcessorList, NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

    repetition_penalty = RepetitionPenaltyLogitsProcessor(options.repetition_penalty)
    return LogitsProcessorList([repetition_penalty, NoRepeatNGramLogitsProcessor(options.no_repeat_ngram_size)])
