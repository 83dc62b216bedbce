"""The `Backend` of ONNX graphs in ONNX Runtime, on a CPU. It imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import onnxruntime
from safetensors import SafetensorError

from buzzasr.audio import Samples
from buzzasr.decoding.ctc_beam_search import TOP_K_CHARACTERS, CtcFrames
from buzzasr.decoding.ctc_scoring import UNKNOWN_CHARACTER_COST, compute_ctc_scores
from buzzasr.decoding.types import BLANK, RescoringWeights
from buzzasr.decoding.word_timestamps import AlignmentInput
from buzzasr.errors import BuzzError
from buzzasr.inference.backend import BackendInfo, find_language_token
from buzzasr.inference.onnx_decoder import OnnxAttentionDecoder, OnnxDecoderGraph
from buzzasr.inference.worker_pool import WorkerPool
from buzzasr.lm.ngram import NgramLM
from buzzasr.storage.model_info import (
    INFO_FILE,
    NGRAM_FILE,
    ModelInfo,
    is_onnx_export,
    read_model_info,
    verify_checksums,
)
from buzzasr.storage.onnx_export import GRAPH_FILE, read_ngram_arrays, read_onnx_config
from buzzasr.utils.arrays import Floats
from buzzasr.utils.hub import summarize_error

_MAX_BATCH_SIZE = 64
_MAX_BATCH_BYTES = 2**28
_ERROR_SEVERITY = 3


@dataclass(frozen=True)
class OnnxStates:
    log_probs: Floats
    """Frames x CTC symbols."""
    encoder_states: Floats | None = None
    """Frames x width, if the graph returns them for an attention decoder."""


def create_session(path: Path, thread_count: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _ERROR_SEVERITY
    # A pattern is stored for each distinct input length.
    options.enable_mem_pattern = False
    # Spinning threads would take the cores from the search and from the other worker.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise BuzzError(f"{path} cannot be loaded ({summarize_error(error)}). Copy or download it again.") from error


class OnnxBackend:
    """Runs `graph_path`, with the alphabet, the weights and the n-gram model of the model in `directory`."""

    def __init__(
        self,
        directory: Path,
        model_info: ModelInfo,
        graph_path: Path,
        samples_per_frame: int,
        thread_count: int,
        decoder: OnnxDecoderGraph | None = None,
    ) -> None:
        self._session = create_session(graph_path, thread_count)
        self._thread_count = thread_count
        self._decoder = decoder
        self.ctc = OnnxCtcBackend(directory, model_info)
        self.info = BackendInfo(
            device_type="cpu",
            device_name=f"CPU, {thread_count} threads",
            language_tokens=model_info.language_tokens,
            short_context=model_info.short_context,
            samples_per_frame=samples_per_frame,
            tokenizer=decoder.tokenizer if decoder else None,
            has_decoder=decoder is not None,
        )

    @classmethod
    def load_export(cls, directory: Path, thread_count: int) -> OnnxBackend:
        config = read_onnx_config(directory)
        model_info = read_model_info(directory)
        assert model_info, "read_model_info refuses an export without it."
        verify_checksums(directory, model_info)
        return cls(directory, model_info, directory / GRAPH_FILE, config.samples_per_frame, thread_count)

    def get_language_token(self, language: str) -> str | None:
        return find_language_token(self.info, language)

    def get_max_batch_sizes(self, sample_counts: Sequence[int], beam_size: int) -> list[int]:
        frame_bytes = 4 * sum(output.shape[-1] for output in self._session.get_outputs())
        frame_counts = (1 + count // self.info.samples_per_frame for count in sample_counts)
        return [min(_MAX_BATCH_SIZE, _MAX_BATCH_BYTES // (count * frame_bytes)) for count in frame_counts]

    def encode(self, clips: Sequence[Samples]) -> list[OnnxStates]:
        outputs = (self._session.run(None, {"audio": np.asarray(clip, np.float32)[None]}) for clip in clips)
        return [OnnxStates(*(output[0] for output in clip_outputs)) for clip_outputs in outputs]

    def offload_states(self, states: OnnxStates) -> OnnxStates:
        return states

    def create_decoder(self, states: Sequence[OnnxStates]) -> OnnxAttentionDecoder:
        assert self._decoder, "The model has no decoder."
        encoder_states = [clip.encoder_states for clip in states if clip.encoder_states is not None]
        return OnnxAttentionDecoder(self._decoder, encoder_states)

    def create_worker_pool(self) -> WorkerPool:
        """Return two workers: one multiplies matrices while the other searches."""
        return WorkerPool(min(2, self._thread_count), self._thread_count)


def _load_lm(directory: Path) -> NgramLM:
    return (
        NgramLM(**read_ngram_arrays(directory)) if is_onnx_export(directory) else NgramLM.load(directory / NGRAM_FILE)
    )


class OnnxCtcBackend:
    """Implements `CtcBackend`."""

    def __init__(self, directory: Path, model_info: ModelInfo) -> None:
        if not model_info.ctc:
            raise BuzzError(f'{directory / INFO_FILE} has no field "ctc". Copy or download the model again.')
        self.characters = model_info.ctc.characters
        self._character_to_column = {character: column for column, character in enumerate(self.characters, BLANK + 1)}
        try:
            self.lm = _load_lm(directory) if model_info.ctc.ngram else None
            self.weights = RescoringWeights(**model_info.ctc.weights)
        except (OSError, BadZipFile, KeyError, SafetensorError, TypeError, ValueError) as error:
            raise BuzzError(
                f"The n-gram model or decoding weights of {directory} cannot be loaded ({summarize_error(error)}). "
                "Copy or download the model again."
            ) from error

    def compute_frames(self, states: Sequence[OnnxStates]) -> list[CtcFrames]:
        top_k = min(TOP_K_CHARACTERS, len(self.characters))
        frames = []
        for clip in states:
            character_log_probs = clip.log_probs[:, BLANK + 1 :]
            indices = np.argpartition(character_log_probs, -top_k)[:, -top_k:]
            order = np.argsort(-np.take_along_axis(character_log_probs, indices, 1), stable=True)
            columns = np.take_along_axis(indices, order, 1) + BLANK + 1
            log_probs = np.take_along_axis(clip.log_probs, columns, 1)
            frames.append(CtcFrames.from_top_k(clip.log_probs[:, BLANK], columns, log_probs))
        return frames

    def score_texts(self, states: Sequence[OnnxStates], texts: Mapping[int, list[str]]) -> dict[int, Floats]:
        return {
            index: compute_ctc_scores(*self._gather_log_probs(states[index].log_probs, clip_texts))
            for index, clip_texts in texts.items()
        }

    def compute_alignment_inputs(
        self, states: Sequence[OnnxStates], texts: Mapping[int, str], frame_counts: Sequence[int]
    ) -> list[AlignmentInput]:
        inputs = []
        for index, text in texts.items():
            log_probs, [target] = self._gather_log_probs(states[index].log_probs[: frame_counts[index]], [text])
            inputs.append(AlignmentInput(text, log_probs, target, np.arange(len(target))))
        return inputs

    def _gather_log_probs(self, log_probs: Floats, texts: list[str]) -> tuple[Floats, list[list[int]]]:
        """Return the columns of the blank and of the characters of `texts`, and each text as indices into them."""
        alphabet = sorted(set().union(*texts))
        # Column -1 is for a character that the head lacks.
        columns = [BLANK, *(self._character_to_column.get(character, -1) for character in alphabet)]
        if -1 in columns:
            unknown = np.logaddexp.reduce(log_probs[:, BLANK + 1 :], axis=1) - UNKNOWN_CHARACTER_COST
            log_probs = np.column_stack([log_probs, unknown])
        index_by_character = {character: index for index, character in enumerate(alphabet, BLANK + 1)}
        return log_probs[:, columns], [[index_by_character[character] for character in text] for text in texts]
