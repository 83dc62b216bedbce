"""Batching, search, rescoring and alignment on any `Backend`: the one path from audio to text for every command."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain, pairwise, zip_longest
from statistics import fmean
from typing import Any

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES, Samples
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.decoding.confidence import WordMarker
from buzzasr.decoding.ctc_beam_search import CtcFrames
from buzzasr.decoding.rescoring import NBEST_SIZE, NbestList
from buzzasr.decoding.types import DecodingOptions, Hypothesis, get_decoding_options
from buzzasr.decoding.weight_tuning import ErrorCounter, TuningResult, tune_rescoring_weights, tune_search_weights
from buzzasr.errors import BuzzError
from buzzasr.inference.backend import Backend, CtcBackend, load_backend
from buzzasr.inference.chunk_results import ChunkResult, merge_chunk_results
from buzzasr.inference.context import ContextReader, check_prompt_length
from buzzasr.inference.ctc_search import CtcSearcher, Hotwords, SearchConfig
from buzzasr.inference.encoded_batch import EncodedBatch, calibrate_confidences, get_items, get_top_token
from buzzasr.inference.search_pool import start_search
from buzzasr.transcripts.types import Transcript, Word
from buzzasr.utils.batching import batch_by_length
from buzzasr.utils.io import StrPath, to_paths

# Shorter audio cannot hold enough speech to reach the token limit, so splitting it would not help.
_MIN_SPLIT_SAMPLES = 4 * SAMPLE_RATE
# With a GPU, the CTC search of this many clips starts while the next ones are encoded.
_GPU_CLIPS_PER_CTC_SEARCH = 32
_TUNING_CLIPS_PER_ROUND = 24

type _PendingSearch = Callable[[], list[list[str]]]


class DecodingDriver:
    """Decodes 16 kHz audio. `language_tokens` have the model's code for each clip's language, or None to detect it.

    `hotwords` are either empty, or have a result of `parse_prompt` for each clip.
    """

    def __init__(self, backend: Backend[Any], options: DecodingOptions, searcher: CtcSearcher | None = None) -> None:
        self.backend = backend
        self.options = options
        self.info = backend.info
        ctc = backend.ctc
        self._searcher = searcher or (CtcSearcher(SearchConfig(ctc.characters, ctc.lm, ctc.weights)) if ctc else None)

    @classmethod
    def load(
        cls,
        model: StrPath,
        decoding: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        *,
        allow_baselines: bool = False,
    ) -> DecodingDriver:
        """Load `model` with `load_backend`, and check that it supports `decoding`."""
        options = get_decoding_options(decoding)
        backend = load_backend(model, device, precision, allow_baselines, options)
        if backend.info.is_baseline and decoding not in ("auto", "greedy"):
            raise BuzzError(f"{model} is not a Whisper model, and supports only greedy decoding. Leave out --decoding.")
        if options.ctc_mode == "only" and not backend.ctc:
            raise BuzzError(f"{model} has no CTC head. Use another --decoding, or train it with --recipe auto.")
        return cls(backend, options)

    @property
    def language(self) -> str | None:
        """The code of the model's main language, if it has one."""
        return next(iter(self.info.language_tokens), None)

    def with_ctc_decoding(self) -> DecodingDriver:
        """Return a driver that uses only the CTC head, or greedy decoding if the model has none."""
        return DecodingDriver(
            self.backend, get_decoding_options("ctc" if self.backend.ctc else "greedy"), self._searcher
        )

    def with_context(
        self, hotwords: StrPath | Iterable[str] | None = None, text: StrPath | Iterable[StrPath] = ()
    ) -> DecodingDriver:
        """Return a driver that favours `hotwords` (a file or the phrases) and the domain of the `text` files."""
        text_paths = to_paths(text)
        if hotwords is None and not text_paths:
            return self
        if not self.backend.ctc:
            raise BuzzError("--hotwords and --text need a model with a CTC head. Train one with --recipe auto.")
        if self._ctc_mode == "off":
            raise BuzzError("--hotwords and --text bias the CTC search. Use --decoding auto or ctc.")
        reader = self._create_context_reader()
        config = replace(
            self._require_searcher().config,
            hotwords=() if hotwords is None else reader.read_hotwords(hotwords),
            domain_lm=reader.estimate_domain_lm(text_paths) if text_paths else None,
        )
        return DecodingDriver(self.backend, self.options, CtcSearcher(config))

    def parse_prompt(self, prompt: str, keywords: Sequence[str] = ()) -> Hotwords:
        """Return the hotwords of one request: those that the model can spell, and none without a CTC search."""
        check_prompt_length(prompt, keywords)
        if self._ctc_mode == "off" or not (prompt or keywords):
            return ()
        return self._create_context_reader().parse_prompt(prompt, keywords)

    def transcribe_clips(
        self, clips: Sequence[Samples], language_tokens: Sequence[str | None], hotwords: Sequence[Hotwords] = ()
    ) -> list[Transcript]:
        """Return the transcript of each of `clips`, which may have any length. Word timestamps are not requested."""
        chunks = [AudioChunk(0, clip) for clip in clips]
        results = self.decode_chunks(chunks, language_tokens, [False] * len(clips), hotwords)
        return [Transcript.from_segments(merge_chunk_results(clip_results)) for clip_results in results]

    def decode_chunks(
        self,
        chunks: Sequence[AudioChunk],
        language_tokens: Sequence[str | None],
        word_timestamps: Sequence[bool],
        hotwords: Sequence[Hotwords] = (),
    ) -> list[list[ChunkResult]]:
        """Return each chunk's results in time order: none if it is silent, and several if it had to be split."""
        hotwords = hotwords or [()] * len(chunks)
        results: list[list[ChunkResult]] = [[] for _ in chunks]
        pending = [
            (index, window)
            for index, chunk in enumerate(chunks)
            if chunk.samples.any()
            for window in ([chunk] if self.info.is_baseline else chunk.split_into_windows())
        ]
        while pending:
            retries = []
            for batch in self._create_batches([window.samples for _, window in pending]):
                indices, windows = zip(*get_items(pending, batch), strict=True)
                tokens = get_items(language_tokens, indices)
                batch_results = self._decode_chunk_batch(
                    windows, tokens, get_items(word_timestamps, indices), get_items(hotwords, indices)
                )
                for index, window, result in zip(indices, windows, batch_results, strict=True):
                    if result:
                        results[index].append(result)
                    else:
                        retries += [(index, half) for half in window.split_in_half()]
            pending = retries
        return [sorted(chunk_results, key=lambda result: result.start) for chunk_results in results]

    def generate_hypotheses(
        self, clips: Sequence[Samples], language_tokens: Sequence[str | None], hotwords: Sequence[Hotwords] = ()
    ) -> list[Hypothesis]:
        """Return the best hypothesis and its scores for each of `clips`, which are at most 30 s and are not split."""
        hotwords = hotwords or [()] * len(clips)
        hypotheses: dict[int, Hypothesis] = {}
        for batch in self._create_batches(clips):
            _, batch_hypotheses = self._decode_batch(
                get_items(clips, batch), get_items(language_tokens, batch), get_items(hotwords, batch)
            )
            hypotheses.update(zip(batch, batch_hypotheses, strict=True))
        return [hypotheses[index] for index in range(len(clips))]

    def generate_alternatives(self, clip: Samples, language_token: str | None) -> list[str]:
        """Return the n-best list of `clip`, which is at most 30 s, the best first. Without a CTC search it has one."""
        if self._ctc_mode == "off":
            return [self.generate_hypotheses([clip], [language_token])[0].text]
        states, [get_result] = self._encode_and_start_searches([clip], [()], NBEST_SIZE)
        if self._ctc_mode == "only":
            return get_result()[0]
        weights = self._require_ctc().weights
        batch = EncodedBatch(self.backend, states, [language_token])
        hypotheses = batch.generate_hypotheses(self.options) if weights.needs_decoder_hypothesis else []
        [nbest] = self._score_searches(batch, [get_result], hypotheses, [()])
        best = nbest.select_result(weights, hypotheses[0] if hypotheses else None)
        return list(dict.fromkeys([best.text, *get_items(nbest.texts, nbest.rank_candidates(weights))]))

    def compute_ctc_hypothesis(self, clip: Samples) -> Hypothesis:
        """Return the best text of the CTC beam search, with its exact `ctc_score`. The model must have a CTC head."""
        ctc = self._require_ctc()
        states = self.backend.encode([clip])
        [texts] = self._require_searcher().generate_nbest(ctc.compute_frames(states), [()], size=1)
        return Hypothesis(texts[0], ctc_score=ctc.score_texts(states, {0: texts})[0].item())

    def align_words(self, chunks: Sequence[AudioChunk], texts: Sequence[str], language_token: str) -> list[list[Word]]:
        """Return the timed words of each of `texts`, by forced alignment to its chunk of at most 30 s."""
        words: dict[int, list[Word]] = {}
        for indices in self._create_batches([chunk.samples for chunk in chunks]):
            batch_chunks = get_items(chunks, indices)
            states = self.backend.encode([chunk.samples for chunk in batch_chunks])
            batch = EncodedBatch(self.backend, states, [language_token] * len(indices))
            batch_words = batch.align_words(batch_chunks, dict(enumerate(get_items(texts, indices))))
            words.update(zip(indices, batch_words.values(), strict=True))
        return [words[index] for index in range(len(chunks))]

    def compute_language_probabilities(self, clips: Sequence[Samples]) -> dict[str, float]:
        """Return each language token's mean probability over the first 30 s of each of `clips`."""
        if not self.info.has_decoder:
            raise BuzzError("A model without an attention decoder cannot detect the language. Give --language.")
        windows = [clip[:WINDOW_SAMPLES] for clip in clips]
        rows = []
        for batch in self._create_batches(windows):
            decoder = self.backend.create_decoder(self.backend.encode(get_items(windows, batch)))
            rows += decoder.compute_language_probabilities()
        return {token: fmean(row[token] for row in rows) for token in rows[0]}

    def detect_language(self, clips: Sequence[Samples]) -> str:
        """Return the language token with the highest mean probability over `clips`."""
        return get_top_token(self.compute_language_probabilities(clips))

    def tune_weights(
        self,
        clips: Sequence[Samples],
        language_tokens: Sequence[str],
        count_errors: ErrorCounter,
        required_count: int = 0,
        max_seconds: float = math.inf,
        clock: Callable[[], float] = time.monotonic,
        mark_words: WordMarker | None = None,
    ) -> TuningResult:
        """Return the weights that minimise `count_errors` on `clips`, which are at most 30 s.

        All clips tune the CTC search. The first `required_count` (0: all) are rescored, and more within `max_seconds`.
        With `mark_words`, all clips then calibrate the word confidences.
        """
        ctc = self._require_ctc()
        deadline = clock() + max_seconds
        boundaries = [0, *range(required_count or len(clips), len(clips), _TUNING_CLIPS_PER_ROUND), len(clips)]
        rounds = [
            [[start + offset for offset in batch] for batch in self._create_batches(clips[start:stop])]
            for start, stop in pairwise(boundaries)
        ]
        states: dict[int, Any] = {}
        frames: dict[int, CtcFrames] = {}
        for indices in chain.from_iterable(rounds):
            batch_states = self.backend.encode(get_items(clips, indices))
            states.update(zip(indices, map(self.backend.offload_states, batch_states), strict=True))
            frames.update(zip(indices, ctc.compute_frames(batch_states), strict=True))
        weights, ctc_texts = tune_search_weights(ctc.characters, ctc.lm, _sort_by_key(frames), count_errors)

        nbest_lists: dict[int, NbestList] = {}
        decoder_texts: dict[int, str] = {}
        start_time = clock()
        for batches in rounds:
            now = clock()
            if nbest_lists and now + (now - start_time) * sum(map(len, batches)) / len(nbest_lists) > deadline:
                break
            for indices in batches:
                batch_states = [states[index] for index in indices]
                batch = EncodedBatch(self.backend, batch_states, get_items(language_tokens, indices))
                hypotheses = batch.generate_hypotheses(self.options)
                batch_lists = batch.score_candidates(get_items(ctc_texts, indices), hypotheses, use_decoder=True)
                nbest_lists.update(zip(indices, batch_lists, strict=True))
                decoder_texts.update(zip(indices, (hypothesis.text for hypothesis in hypotheses), strict=False))
        result = tune_rescoring_weights(weights, _sort_by_key(nbest_lists), _sort_by_key(decoder_texts), count_errors)
        if not mark_words:
            return result
        texts = [*result.joint_texts, *(texts[0] for texts in ctc_texts[len(result.joint_texts) :])]
        confidence = calibrate_confidences(self.backend, clips, _sort_by_key(states), texts, mark_words)
        return replace(result, weights=result.weights.model_copy(update={"confidence": confidence}))

    @property
    def _ctc_mode(self) -> str:
        """`options.ctc_mode`, as far as the model's parts allow it."""
        if not self.backend.ctc:
            return "off"
        return self.options.ctc_mode if self.info.has_decoder else "only"

    def _create_context_reader(self) -> ContextReader:
        ctc = self._require_ctc()
        return ContextReader(ctc.characters, ctc.lm, self.language or "")

    def _require_searcher(self) -> CtcSearcher:
        assert self._searcher, "The model has no CTC head."
        return self._searcher

    def _require_ctc(self) -> CtcBackend[Any]:
        assert self.backend.ctc, "The model has no CTC head."
        return self.backend.ctc

    def _create_batches(self, clips: Sequence[Samples]) -> list[list[int]]:
        """Return the indices of clips of similar length that fit in memory together."""
        sample_counts = [len(clip) for clip in clips]
        max_sizes = self.backend.get_max_batch_sizes(sample_counts, self.options.beam_size)
        return batch_by_length(
            range(len(clips)), sample_counts.__getitem__, lambda batch, index: len(batch) < max_sizes[index]
        )

    def _decode_chunk_batch(
        self,
        chunks: Sequence[AudioChunk],
        language_tokens: Sequence[str | None],
        word_timestamps: Sequence[bool],
        hotwords: Sequence[Hotwords],
    ) -> list[ChunkResult | None]:
        """Return None for a chunk that reached the decoder's token limit and must be split."""
        batch, hypotheses = self._decode_batch([chunk.samples for chunk in chunks], language_tokens, hotwords)
        texts = {
            index: hypothesis.text
            for index, hypothesis in enumerate(hypotheses)
            if hypothesis.is_complete or self.options.max_tokens or len(chunks[index].samples) < _MIN_SPLIT_SAMPLES
        }
        # Overlapping chunks are merged by their word timestamps.
        texts_to_align = {
            index: text
            for index, text in texts.items()
            if text and (word_timestamps[index] or chunks[index].has_overlap)
        }
        words = batch.align_words(chunks, texts_to_align, is_recognized=True)
        return [
            ChunkResult.from_chunk(chunk, texts[index], words.get(index, []), token) if index in texts else None
            for index, (chunk, token) in enumerate(zip(chunks, batch.language_tokens, strict=True))
        ]

    def _decode_batch(
        self, clips: Sequence[Samples], language_tokens: Sequence[str | None], hotwords: Sequence[Hotwords]
    ) -> tuple[EncodedBatch, list[Hypothesis]]:
        if not self._needs_ctc_search(hotwords):
            batch = EncodedBatch(self.backend, self.backend.encode(clips), language_tokens)
            return batch, batch.generate_hypotheses(self.options)

        weights = self._require_ctc().weights
        is_joint = self._ctc_mode == "joint"
        states, searches = self._encode_and_start_searches(clips, hotwords, NBEST_SIZE if is_joint else 1)
        batch = EncodedBatch(self.backend, states, language_tokens)
        needs_hypotheses = is_joint and weights.needs_decoder_hypothesis
        hypotheses = batch.generate_hypotheses(self.options) if needs_hypotheses else []
        if not is_joint:
            return batch, [Hypothesis(texts[0]) for get_result in searches for texts in get_result()]
        nbest_lists = self._score_searches(batch, searches, hypotheses, hotwords)
        return batch, [
            nbest.select_result(weights, hypothesis) for nbest, hypothesis in zip_longest(nbest_lists, hypotheses)
        ]

    def _score_searches(
        self,
        batch: EncodedBatch,
        searches: Sequence[_PendingSearch],
        hypotheses: Sequence[Hypothesis],
        hotwords: Sequence[Hotwords],
    ) -> list[NbestList]:
        """Score the result of each search as soon as it is ready, while the later ones still run."""
        ctc = self._require_ctc()
        use_decoder = ctc.weights.decoder != 0
        bias_scorer = partial(self._require_searcher().compute_bias_scores, hotwords)
        nbest_lists: list[NbestList] = []
        for get_result in searches:
            start = len(nbest_lists)
            nbest_lists += batch.score_candidates(get_result(), hypotheses[start:], use_decoder, bias_scorer, start)
        return nbest_lists

    def _needs_ctc_search(self, hotwords: Sequence[Hotwords]) -> bool:
        if self._ctc_mode != "joint":
            return self._ctc_mode == "only"
        return self._require_ctc().weights.head_proposes or any(map(self._require_searcher().is_biased, hotwords))

    def _encode_and_start_searches(
        self, clips: Sequence[Samples], hotwords: Sequence[Hotwords], nbest_size: int
    ) -> tuple[list[Any], list[_PendingSearch]]:
        """With a GPU, the searches run in the background, on several cores. On a CPU, each runs when it is called."""
        is_cpu = self.info.device_type == "cpu"
        searcher = self._require_searcher()
        states = []
        searches: list[_PendingSearch] = []
        for group in batched(range(len(clips)), len(clips) if is_cpu else _GPU_CLIPS_PER_CTC_SEARCH, strict=False):
            group_states = self.backend.encode(get_items(clips, group))
            states += group_states
            frames = self._require_ctc().compute_frames(group_states)
            arguments = (frames, get_items(hotwords, group), nbest_size)
            searches.append(
                partial(searcher.generate_nbest, *arguments) if is_cpu else start_search(searcher, *arguments).result
            )
        return states, searches


def _sort_by_key[Item](items: Mapping[int, Item]) -> list[Item]:
    return [items[index] for index in sorted(items)]
