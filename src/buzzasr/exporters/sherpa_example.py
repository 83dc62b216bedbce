"""Transcribe audio files with sherpa-onnx, and print one line for each.

pip install sherpa-onnx soundfile
python example.py FILE...
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import sherpa_onnx
import soundfile


def create_recognizer(directory: Path, use_lm: bool = True) -> Any:
    """Return a recognizer of the model in `directory`. Without the language model, it decodes greedily."""
    fst_path = directory / "lm.fst"
    # `OfflineRecognizer.from_omnilingual_asr_ctc` has no argument for the FST.
    config = sherpa_onnx.OfflineRecognizerConfig()
    config.model_config.omnilingual.model = str(directory / "model.onnx")
    config.model_config.tokens = str(directory / "tokens.txt")
    if use_lm and fst_path.exists():
        config.ctc_fst_decoder_config.graph = str(fst_path)
        # The default of 3000 paths is no more accurate, and several times as slow.
        config.ctc_fst_decoder_config.max_active = 300
    return sherpa_onnx.offline_recognizer._Recognizer(config)


def transcribe_samples(recognizer: Any, samples: Any, sample_rate: int) -> str:
    """Return the text of mono `samples`."""
    # sherpa-onnx scales the samples to unit variance, which digital silence does not have.
    if not samples.any():
        return ""
    stream = recognizer.create_stream()
    stream.accept_waveform(sample_rate, samples)
    recognizer.decode_stream(stream)
    return " ".join(stream.result.text.split())


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe audio files, and print one line for each.")
    parser.add_argument("files", nargs="+", metavar="FILE", help="WAV, FLAC, Ogg, Opus or MP3, at any sample rate")
    paths = parser.parse_args().files
    recognizer = create_recognizer(Path(__file__).parent)
    for path in paths:
        try:
            samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            sys.exit(f"error: {error} Check the path, or convert the file to WAV.")
        text = transcribe_samples(recognizer, samples.mean(axis=1), sample_rate)
        sys.stdout.buffer.write(f"{text}\n".encode())


if __name__ == "__main__":
    main()
