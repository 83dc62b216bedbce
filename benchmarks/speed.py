"""Time each feature through each interface, on a small input and one ten times as large, against the peers.

Give a corpus in a language that Whisper supports, with a file for each clip, and a run that was trained on it.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, product
from pathlib import Path

from benchmark_data import write_joined_clips
from processes import Corpus, run_buzzasr, run_peer_recognition, run_peer_training, run_python, run_steps
from serving import start_server

from buzzasr.corpus.loading import load_corpus
from buzzasr.text.languages import find_language
from buzzasr.utils.io import read_lines, write_json_lines

THROUGHPUT_KEY = "audio_seconds_per_second"
JIWER_SCRIPT = """
import sys, jiwer
normalize = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces(), jiwer.Strip()])
references, hypotheses = (normalize(open(name, encoding="utf-8").read().splitlines()) for name in sys.argv[1:])
print(jiwer.cer(references, hypotheses), jiwer.wer(references, hypotheses))
"""
TEXT_MODELS_SCRIPT = """
import sys, buzzasr
from buzzasr.lm.kneser_ney import estimate_ngram_lm
buzzasr.tokenizer.train(sys.argv[1], language="und", out=sys.argv[2])
estimate_ngram_lm(open(sys.argv[1], encoding="utf-8").read().splitlines())
"""
CTRANSLATE2_EXPORT_SCRIPT = """
import sys
from ctranslate2.converters import TransformersConverter
converter = TransformersConverter(sys.argv[1], copy_files=["tokenizer.json", "preprocessor_config.json"])
converter.convert(sys.argv[2], quantization="int8")
"""


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def run_python_call(call: str, *arguments: object):
    return run_python("-c", f"import sys, buzzasr; _, first, *rest = sys.argv; buzzasr.{call}", *arguments)


class Benchmark:
    def __init__(self, args: argparse.Namespace, work_directory: Path) -> None:
        self.args = args
        self.work_directory = work_directory
        self.language = args.corpus.language
        self.language_token = find_language(self.language).token_candidates[0]
        self.splits = load_corpus(args.corpus.directory, self.language).splits

    def _create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.work_directory))

    def measure_start(self) -> None:
        commands = {"--help": ["-m", "buzzasr", "--help"], "import buzzasr": ["-c", "import buzzasr"]}
        for name, arguments in commands.items():
            print_row(name, min(run_python(*arguments).seconds for _ in range(3)))

    def measure_score(self) -> None:
        print_row("Utterances", "jiwer", "Command", "Python", "Ratio")
        rng = random.Random(0)
        words = [word for clip in self.splits["test"] for word in clip.text.split() if word[0].isalpha()]
        for count in (10_000, 100_000):
            references = [rng.choices(words, k=rng.randint(4, 16)) for _ in range(count)]
            hypotheses = [[rng.choice(words) if rng.random() < 0.2 else word for word in line] for line in references]
            files = [self.work_directory / "references", self.work_directory / "hypotheses"]
            for path, lines in zip(files, (references, hypotheses), strict=True):
                path.write_text("\n".join(map(" ".join, lines)), "utf-8")
            peer_seconds = run_python("-c", JIWER_SCRIPT, *files).seconds
            cli_seconds = run_buzzasr("score", *files, "-l", self.language).seconds
            python_seconds = run_python_call(f"score(first, *rest, language='{self.language}')", *files).seconds
            print_row(count, peer_seconds, cli_seconds, python_seconds, peer_seconds / cli_seconds)

    def measure_text(self) -> None:
        """Train a tokenizer and an LM on randomly drawn words, which give more distinct n-grams than real text."""
        print_row("Lines", "Seconds", "GB")
        lines = [line.split() for _, line in read_lines(self.args.text)]
        rng = random.Random(0)
        words = [word for line in lines for word in line]
        for count in (50_000, 500_000):
            generated_lines = (" ".join(rng.choices(words, k=len(line))) for line in islice(cycle(lines), count))
            text_path = self.work_directory / "text"
            text_path.write_text("\n".join(generated_lines), "utf-8")
            result = run_python("-c", TEXT_MODELS_SCRIPT, text_path, self.work_directory / f"tokenizer-{count}")
            print_row(count, result.seconds, result.peak_gb)

    def measure_training(self) -> None:
        print_row("Base", "Clips", "Peer", "Peer, LoRA", "buzzasr", "Ratio to the faster", "Share of the matrix rate")
        for base, seconds in product(self.args.bases, self.args.seconds):
            directory = self._create_directory()
            rows = write_joined_clips(self.splits["train"], seconds, 60, directory)
            write_json_lines(directory / "train.jsonl", rows[1:])
            write_json_lines(directory / "dev.jsonl", rows[:1])
            print_row(base, f"{seconds} s", *self._compare_training_speeds(Corpus(self.language, directory), base))

    def _compare_training_speeds(self, corpus: Corpus, base: str) -> list:
        args = argparse.Namespace(base=f"openai/whisper-{base}", minutes=self.args.minutes)
        is_tiny = base == "tiny"
        # Full fine-tuning of a large model does not fit in 24 GB.
        ranks = [32] if "large" in base else [0, 32]
        warmup_options = ["--untimed-steps", 3 if is_tiny else 1]
        peer_options = [*warmup_options, "--batch", 4 if is_tiny else 1, "--no-model"]
        if self.args.single_precision:
            peer_options.append("--single-precision")
        peer_speeds = {}
        for rank in ranks:
            peer_summary = run_peer_training(corpus, self._create_directory(), args, *peer_options, "--lora", rank)
            peer_speeds[rank] = peer_summary[THROUGHPUT_KEY]
        settings = [f"lora_rank={ranks[0]}", f"bfloat16_on_cpu={not self.args.single_precision}"]
        step_options = [*warmup_options, "--count-operations", "--set", *settings]
        summary = run_steps(corpus, self._create_directory(), args, *step_options)
        speed = summary[THROUGHPUT_KEY]
        ratio = speed / max(peer_speeds.values())
        return [peer_speeds.get(0, ""), peer_speeds[32], speed, ratio, summary["flops_utilization"]]

    def measure_first_step(self) -> None:
        """Time `train` up to its first step, with an empty and then a filled set-up cache."""
        arguments = [self.args.corpus.directory, "-l", self.language, "--text", self.args.text]
        arguments += ["--cache", self._create_directory()]
        for attempt in ("first", "second"):
            start_time = time.perf_counter()
            run_directory = self.work_directory / attempt
            command = [sys.executable, "-m", "buzzasr", "train", *arguments, "--out", run_directory]
            with subprocess.Popen(command) as process:
                # metrics.jsonl is created just before the first step.
                while not (run_directory / "metrics.jsonl").exists() and process.poll() is None:
                    time.sleep(0.02)
                print_row(f"To the first step, the {attempt} time", time.perf_counter() - start_time)
                process.kill()

    def measure_recognition(self) -> None:
        """The base `tiny` is the trained run. The others are stock models, which are slow and get only two clips."""
        for base in self.args.bases:
            is_run = base == "tiny"
            export_directory = self._create_directory()
            model = self.args.run / "model" if is_run else f"openai/whisper-{base}"
            run_python("-c", CTRANSLATE2_EXPORT_SCRIPT, model, export_directory / "ct2")
            peers = {"faster_whisper_fastest": export_directory / "ct2"}
            if is_run:
                result = run_buzzasr("export", model, "--to", "ggml", "--out", export_directory / "ggml")
                print_row("Export to ggml, with its check", result.seconds)
                peers |= {"whisper_cpp_defaults": export_directory / "ggml", "transformers_pipeline": model}
            peer_names = ["faster-whisper", "whisper.cpp", "Pipeline"]
            print_row("Base", "Clips", *peer_names, "Command", "Python", "HTTP", "Ratio")
            for seconds, count in product(self.args.seconds, (4, 40) if is_run else (2,)):
                rows = write_joined_clips(self.splits["test"], seconds, count, self._create_directory())
                files = [row["audio_filepath"] for row in rows]
                cells = self._compare_recognition_times(model, peers, files, is_run)
                print_row(base, f"{count} of {seconds} s", *cells)

    def _compare_recognition_times(
        self, model: object, peers: dict[str, Path], files: list[Path], is_run: bool
    ) -> list:
        # The slower peers get the small input only.
        selected_peers = list(peers.items())[: 1 if len(files) > 4 else None]
        peer_seconds = [
            run_peer_recognition(peer, path, self.language_token, files).seconds for peer, path in selected_peers
        ]
        cli_seconds = run_buzzasr("transcribe", model, *files, "-l", self.language).seconds
        python_seconds = http_seconds = ""
        if is_run:
            python_seconds = run_python_call("transcribe(first, rest, format='txt')", model, *files).seconds
            http_seconds = measure_http_seconds(model, files)
        peer_cells = peer_seconds + [""] * (3 - len(peer_seconds))
        return [*peer_cells, cli_seconds, python_seconds, http_seconds, min(peer_seconds) / cli_seconds]

    def measure_corpora(self) -> None:
        print_row("Clips", "data check", "data prepare", "evaluate", "latency", "report")
        for count in (15, 150):
            directory = self._create_directory()
            rows = [{"audio_filepath": clip.audio, "text": clip.text} for clip in self.splits["test"][:count]]
            write_json_lines(directory / "test.jsonl", rows)
            commands = [
                ["data", "check", directory, "-l", self.language],
                ["data", "prepare", directory, "-l", self.language, "--out", directory / "prepared"],
                ["evaluate", self.args.run, directory, "--out", directory / "results"],
                ["latency", self.args.run, directory, "--utterances", count // 5],
                ["report", self.args.run, "--results", directory / "results", "--out", directory / "report"],
            ]
            print_row(count, *(run_buzzasr(*command).seconds for command in commands))


def measure_http_seconds(model: Path, files: list[Path]) -> float:
    """Return the seconds for all `files`, excluding server start-up and model loading."""
    with start_server(model) as (post_file, _), ThreadPoolExecutor(16) as pool:
        post_file(files[0])
        start_time = time.perf_counter()
        assert all(json.loads(response.content)["text"] is not None for response in pool.map(post_file, files))
        return time.perf_counter() - start_time


def main() -> None:
    parts = [name.removeprefix("measure_") for name in vars(Benchmark) if name.startswith("measure_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("run", type=Path)
    parser.add_argument("text", type=Path, help="plain text; for first_step, in the corpus's language")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--bases", nargs="+", default=["tiny", "small", "large-v3-turbo"])
    parser.add_argument("--seconds", nargs="+", type=int, default=[3, 12, 25], help="the lengths of clips")
    parser.add_argument("--minutes", type=float, default=0.2, help="for each timing of training")
    parser.add_argument("--single-precision", action="store_true", help="train as on a processor without bfloat16")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        benchmark = Benchmark(args, Path(work_directory))
        for part in args.parts:
            print(f"\n{part}")
            getattr(benchmark, f"measure_{part}")()


if __name__ == "__main__":
    main()
