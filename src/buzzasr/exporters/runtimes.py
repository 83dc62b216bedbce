"""Decode audio with an export in its runtime: greedily for the parity check, or as in its card for scoring."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from buzzasr.audio import SAMPLE_RATE, Samples
from buzzasr.decoding.types import BLANK
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import normalize_whitespace
from buzzasr.utils.arrays import Floats
from buzzasr.utils.io import read_json

# Below every runtime's limit on generated tokens.
MAX_CHECKED_TOKENS = 200
# The default threshold rejects correct text in scripts whose letters take three bytes.
FASTER_WHISPER_OPTIONS = {"compression_ratio_threshold": None, "condition_on_previous_text": False}


@dataclass(frozen=True)
class RuntimeOutput:
    tokens: list[int]
    text: str


def decode_in_runtime(
    runtime: str, path: Path, clips: Samples | Sequence[Samples], language: str, mode: str = "check"
) -> list[RuntimeOutput]:
    """Decode `clips` with the export at `path` in a subprocess, because a runtime may crash on an invalid file.

    `mode` is `check`, or `transcribe` for the settings of the card's example, which gives no tokens.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "outputs.json")
        np.savez(output_path.with_suffix(".npz"), *clips)
        command = [sys.executable, "-P", "-m", __name__, runtime, mode, path, language, output_path]
        process = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True)
        if process.returncode:
            error_lines = process.stderr.decode(errors="replace").strip().splitlines()[-2:]
            raise BuzzError(f"it exited with status {process.returncode}: {' '.join(error_lines)}")
        return [RuntimeOutput(**output) for output in json.loads(output_path.read_text())]


def transcribe_in_runtime(runtime: str, path: Path, clips: Sequence[Samples], language: str) -> list[str]:
    return [output.text for output in decode_in_runtime(runtime, path, clips, language, "transcribe")]


def decode_greedily(log_probs: Floats, characters: str) -> str:
    """Return the text of the best CTC path through `log_probs` (frames x symbols)."""
    columns = [column for column, _ in groupby(log_probs.argmax(axis=1).tolist()) if column != BLANK]
    return normalize_whitespace("".join(characters[column - 1] for column in columns))


def _decode_in_onnxruntime(path: Path, clips: Sequence[Samples], _: str) -> Iterator[RuntimeOutput]:
    from buzzasr.inference.backend import load_backend

    backend = load_backend(path)
    assert backend.ctc
    for states in backend.encode(clips):
        yield RuntimeOutput([], decode_greedily(states.log_probs, backend.ctc.characters))


def _run_sherpa_example(path: Path, clips: Sequence[Samples], _: str, use_lm: bool) -> Iterator[RuntimeOutput]:
    from buzzasr.exporters.sherpa_example import create_recognizer, transcribe_samples

    # The parity check does not use the FST, but it must load.
    recognizer = create_recognizer(path)
    if not use_lm:
        recognizer = create_recognizer(path, use_lm=False)
    for clip in clips:
        yield RuntimeOutput([], transcribe_samples(recognizer, clip, SAMPLE_RATE))


def _decode_in_transformers(path: Path, windows: Sequence[Samples], language: str) -> Iterator[RuntimeOutput]:
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model: Any = WhisperForConditionalGeneration.from_pretrained(path, dtype=torch.float32)
    processor: Any = WhisperProcessor.from_pretrained(path)
    for window in windows:
        inputs = processor(window, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True)
        tokens = model.generate(**inputs, language=language, max_length=2 * MAX_CHECKED_TOKENS)[0].tolist()
        yield RuntimeOutput(tokens, processor.decode(tokens, skip_special_tokens=True))


def _decode_in_faster_whisper(path: Path, windows: Sequence[Samples], language: str) -> Iterator[RuntimeOutput]:
    from faster_whisper import WhisperModel

    model = WhisperModel(str(path), "cpu", compute_type="float32")
    suppressed_ids = read_json(path / "config.json")["suppress_ids"]
    for window in windows:
        segments, _ = model.transcribe(
            window,
            language,
            beam_size=1,
            temperature=0,
            without_timestamps=True,
            no_speech_threshold=None,
            suppress_tokens=suppressed_ids,
        )
        segment = next(iter(segments), None)
        yield RuntimeOutput(segment.tokens, segment.text) if segment else RuntimeOutput([], "")


def _decode_in_whisper_cpp(path: Path, windows: Sequence[Samples], language: str) -> Iterator[RuntimeOutput]:
    import _pywhispercpp as bindings
    from pywhispercpp.model import Model

    options: Any = {"no_timestamps": True, "temperature_inc": 0.0, "no_speech_thold": 1.0, "suppress_blank": False}
    model = Model(str(path), print_progress=False, language=language, **options)
    # The wrapper does not expose token ids.
    context = model._ctx  # type: ignore[attr-defined]
    for window in windows:
        segments = model.transcribe(window)
        token_count = bindings.whisper_full_n_tokens(context, 0) if segments else 0
        tokens = [bindings.whisper_full_get_token_id(context, 0, index) for index in range(token_count)]
        yield RuntimeOutput(tokens, segments[0].text if segments else "")


def _transcribe_in_transformers(path: Path, clips: Sequence[Samples], _: str) -> Iterator[RuntimeOutput]:
    from transformers import pipeline

    recognize: Any = pipeline("automatic-speech-recognition", model=str(path))
    for clip in clips:
        yield RuntimeOutput([], recognize(clip, return_timestamps=True)["text"])


def _transcribe_in_faster_whisper(path: Path, clips: Sequence[Samples], language: str) -> Iterator[RuntimeOutput]:
    from faster_whisper import WhisperModel

    model = WhisperModel(str(path), "cpu")
    for clip in clips:
        segments, _ = model.transcribe(clip, language=language, **FASTER_WHISPER_OPTIONS)
        yield RuntimeOutput([], "".join(segment.text for segment in segments))


def _transcribe_in_whisper_cpp(path: Path, clips: Sequence[Samples], language: str) -> Iterator[RuntimeOutput]:
    from pywhispercpp.model import Model

    model = Model(str(path), language=language)
    for clip in clips:
        yield RuntimeOutput([], " ".join(segment.text for segment in model.transcribe(clip)))


_DECODERS: dict[tuple[str, str], Callable[[Path, Sequence[Samples], str], Iterator[RuntimeOutput]]] = {
    ("onnxruntime", "check"): _decode_in_onnxruntime,
    ("sherpa_onnx", "check"): partial(_run_sherpa_example, use_lm=False),
    ("transformers", "check"): _decode_in_transformers,
    ("faster_whisper", "check"): _decode_in_faster_whisper,
    ("pywhispercpp", "check"): _decode_in_whisper_cpp,
    ("sherpa_onnx", "transcribe"): partial(_run_sherpa_example, use_lm=True),
    ("transformers", "transcribe"): _transcribe_in_transformers,
    ("faster_whisper", "transcribe"): _transcribe_in_faster_whisper,
    ("pywhispercpp", "transcribe"): _transcribe_in_whisper_cpp,
}

if __name__ == "__main__":
    runtime, mode, path, language, output_path = sys.argv[1:]
    clips = list(np.load(Path(output_path).with_suffix(".npz")).values())
    outputs = _DECODERS[runtime, mode](Path(path), clips, language)
    Path(output_path).write_text(json.dumps([asdict(output) for output in outputs]))
