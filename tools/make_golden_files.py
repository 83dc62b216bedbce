"""Write the golden files of commits into tests/golden/files: `python tools/make_golden_files.py COMMIT...`.

Run it once for the first commit of each new stored format, and commit the result. The tests discover it.
Existing archives represent users' files, so the script never overwrites one. It needs the internal interfaces of
COMMIT, so for an earlier commit use the version of the script that added that archive.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path += [str(REPOSITORY / "tests"), str(REPOSITORY / "benchmarks")]

from golden.archives import (  # noqa: E402
    FILES_DIRECTORY,
    INPUTS,
    ROOT_PLACEHOLDER,
    extract_archive,
    get_archive_path,
    write_archive,
)

_ROW_COUNTS = {"train": 4, "dev": 2, "test": 2}
_TEXT_LINE_COUNT = 30


def write_base(directory: Path) -> None:
    """Write a random Whisper of width 16. Its embeddings are constant or periodic, so that they compress."""
    import torch
    from random_whisper import write_random_whisper
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    write_random_whisper(directory, "miniature")
    generation_config = (directory / "generation_config.json").read_bytes()
    config = WhisperConfig.from_pretrained(directory)
    config.update({"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_mel_bins": 80, "init_std": 0.1})
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        if "embed_" in name:
            period = 1 if "embed_tokens" in name else 64
            parameter.data = parameter.data[torch.arange(len(parameter)) % period]
    model.half().save_pretrained(directory)
    WhisperFeatureExtractor(feature_size=80).save_pretrained(directory)
    (directory / "generation_config.json").write_bytes(generation_config)


def write_corpus(root: Path) -> None:
    """Copy the shortest clips of the demo's synthetic speech, one per file, and write a text corpus."""
    import av

    from buzzasr.audio import SAMPLE_RATE, read_audio
    from buzzasr.example import DEMO_CORPUS
    from buzzasr.utils.io import read_json_lines, write_json_lines, write_text

    (root / "corpus").mkdir()
    for split, row_count in _ROW_COUNTS.items():
        source_rows = sorted(read_json_lines(DEMO_CORPUS / f"{split}.jsonl"), key=lambda row: row["duration"])
        rows = []
        for index, row in enumerate(source_rows[:row_count]):
            samples = read_audio(DEMO_CORPUS / row["audio_filepath"], row["offset"], row["duration"])
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = SAMPLE_RATE
            filename = f"{split}-{index}.opus"
            with av.open(root / "corpus" / filename, "w") as container:
                stream = container.add_stream("libopus", SAMPLE_RATE, layout="mono", bit_rate=24_000)
                container.mux([*stream.encode(frame), *stream.encode(None)])
            rows.append({"audio_filepath": filename, "text": row["text"], "speaker": row["speaker"]})
        write_json_lines(root / "corpus" / f"{split}.jsonl", rows)
    text_rows = read_json_lines(DEMO_CORPUS / "train.jsonl")[:_TEXT_LINE_COUNT]
    write_text(root / "text.txt", "".join(f"{row['text']}\n" for row in text_rows))


def write_inputs(root: Path) -> None:
    write_base(root / "base")
    write_corpus(root)
    write_archive(INPUTS, root, root)


def write_outputs(commit: str, directory: Path) -> None:
    """Run make_golden_outputs.py on the source of `commit`, and store what it writes."""
    source = subprocess.run(["git", "archive", commit, "src"], cwd=REPOSITORY, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(source)) as archive:
        archive.extractall(directory, filter="data")
    root = directory / "root"
    extract_archive(INPUTS, root)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(directory / "src"), str(REPOSITORY / "tests")]),
        "BUZZASR_CACHE": str(directory / "cache"),
        "HF_HUB_OFFLINE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    script = Path(__file__).with_name("make_golden_outputs.py")
    subprocess.run([sys.executable, script, commit], cwd=root, env=environment, check=True)
    write_archive(commit, root, root / "stored")
    manifest = json.loads((root / "manifest.json").read_text("utf-8").replace(str(root), ROOT_PLACEHOLDER))
    (FILES_DIRECTORY / f"{commit}.json").write_text(json.dumps(manifest, ensure_ascii=False, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    for name in [INPUTS, *sys.argv[1:]]:
        if get_archive_path(name).exists():
            continue
        with tempfile.TemporaryDirectory() as temporary_directory:
            if name == INPUTS:
                write_inputs(Path(temporary_directory).resolve())
            else:
                write_outputs(name, Path(temporary_directory).resolve())
