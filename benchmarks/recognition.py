"""Compare `transcribe` with other runtimes on exports of the same model. Times include process start-up."""

import argparse
import os
import resource
import tempfile
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import soundfile
from benchmark_data import compute_cer, join_clips, load_test_utterances
from processes import ProcessResult, run_buzzasr, run_peer_recognition

from buzzasr.audio import SAMPLE_RATE, read_audio
from buzzasr.storage.model_info import has_ctc_head
from buzzasr.text.languages import find_language
from buzzasr.tokenizer.whisper import read_language_tokens
from buzzasr.utils.hub import resolve_model_directory

_SHORT_CLIP_COUNT = 4
_SHORT_CLIP_SECONDS = 3


@dataclass(frozen=True)
class Measurement:
    result: ProcessResult
    cpu_seconds: float


def measure_process(run, *arguments) -> Measurement:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = run(*arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Measurement(result, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


class Comparison:
    def __init__(self, args: argparse.Namespace, work_directory: Path) -> None:
        self.model = args.model
        self.work_directory = work_directory
        self.clip_count = args.clips
        self.minutes = args.minutes
        if args.language:
            self.language = find_language(args.language).code
            self.language_token = find_language(args.language).token_candidates[0]
        else:
            [(self.language, self.language_token)] = read_language_tokens(resolve_model_directory(args.model)).items()
        self.utterances = load_test_utterances(args.corpus, self.language)
        self.ctranslate2_directory = args.ctranslate2 or work_directory / "ct2"
        if not args.ctranslate2:
            run_buzzasr("export", self.model, "--to", "ctranslate2", "-q", "int8", "--out", self.ctranslate2_directory)

    def run_transcribe(self, files, *options) -> Measurement:
        return measure_process(run_buzzasr, "transcribe", self.model, *files, "--language", self.language, *options)

    def run_peer(self, peer, files, export_path=None) -> Measurement:
        export_path = export_path or self.ctranslate2_directory
        return measure_process(run_peer_recognition, peer, export_path, self.language_token, files)

    def print_table(self, references, measurements) -> None:
        print("| System | Seconds | Ratio | CPU seconds | Ratio | CER | Memory |\n|---|---|---|---|---|---|---|")
        first = next(iter(measurements.values()))
        for name, measurement in measurements.items():
            result = measurement.result
            wall_time = f"{result.seconds:.1f} | {first.result.seconds / result.seconds:.1f}x"
            cpu_time = f"{measurement.cpu_seconds:.1f} | {first.cpu_seconds / measurement.cpu_seconds:.1f}x"
            cer = f"{compute_cer(references, result.lines, self.language):.1f}" if references else ""
            print(f"| {name} | {wall_time} | {cpu_time} | {cer} | {result.peak_gb:.2f} GB |", flush=True)

    def measure_short(self) -> None:
        files = [self.work_directory / f"short-{index}.wav" for index in range(_SHORT_CLIP_COUNT)]
        clips = (read_audio(clip.audio, seconds=_SHORT_CLIP_SECONDS) for clip in self.utterances)
        full_clips = (samples for samples in clips if len(samples) == _SHORT_CLIP_SECONDS * SAMPLE_RATE)
        for path, samples in zip(files, full_clips, strict=False):
            soundfile.write(path, samples, SAMPLE_RATE)
        measurements = {"faster-whisper": self.run_peer("faster_whisper_fastest", files)}
        with patch.dict(os.environ, BUZZASR_CACHE=str(self.work_directory / "cache")):
            measurements["auto, first use"] = self.run_transcribe(files)
            measurements["auto"] = self.run_transcribe(files)
        self.print_table(None, measurements)

    def measure_clips(self) -> None:
        clips = list(islice(cycle(self.utterances), self.clip_count or 500))
        files = [clip.audio for clip in clips]
        results = {"faster-whisper": self.run_peer("faster_whisper_fastest", files)}
        decodings = ("auto", "ctc") if has_ctc_head(resolve_model_directory(self.model)) else ("auto",)
        results |= {decoding: self.run_transcribe(files, "--decoding", decoding) for decoding in decodings}
        self.print_table([clip.text for clip in clips], results)

    def measure_recording(self) -> None:
        path = self.work_directory / "long.wav"
        clips = [clip for clip, _, _ in join_clips(self.utterances, self.minutes, path)]
        results = {"faster-whisper": self.run_peer("faster_whisper_batched", [path])}
        self.print_table([" ".join(clip.text for clip in clips)], results | {"auto": self.run_transcribe([path])})
        distinct_clips = list(dict.fromkeys(clips))
        clip_lines = self.run_transcribe([clip.audio for clip in distinct_clips]).result.lines
        separate_texts = dict(zip(distinct_clips, clip_lines, strict=True))
        cer = compute_cer([clip.text for clip in clips], [separate_texts[clip] for clip in clips], self.language)
        print(f"Clip by clip: CER {cer:.1f}")

    def measure_memory(self) -> None:
        for minutes in (18, 180):
            join_clips(self.utterances, minutes, self.work_directory / "long.wav")
            result = self.run_transcribe([self.work_directory / "long.wav"], "--format", "srt").result
            print(f"{minutes} minutes to subtitles: {result.seconds:.0f} s, {result.peak_gb:.2f} GB", flush=True)

    def measure_runtimes(self) -> None:
        clips = self.utterances[: self.clip_count]
        files = [clip.audio for clip in clips]
        run_buzzasr("export", self.model, "--to", "ggml", "--out", self.work_directory / "ggml.bin")
        results = {
            "greedy": self.run_transcribe(files, "--decoding", "greedy"),
            "faster-whisper": self.run_peer("faster_whisper_defaults", files),
            "whisper.cpp": self.run_peer("whisper_cpp_defaults", files, self.work_directory / "ggml.bin"),
        }
        self.print_table([clip.text for clip in clips], results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run, or with --language a stock Whisper")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("parts", nargs="+", choices=["short", "clips", "recording", "memory", "runtimes"])
    parser.add_argument("--clips", type=int, help="default: 500 for clips, and all of test for runtimes")
    parser.add_argument("--minutes", type=float, default=30, help="of the recording")
    parser.add_argument("--language")
    parser.add_argument("--ctranslate2", type=Path, help="an existing int8 export of the model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        comparison = Comparison(args, Path(work_directory))
        for part in args.parts:
            getattr(comparison, f"measure_{part}")()


if __name__ == "__main__":
    main()
