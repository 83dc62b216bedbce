"""Small files for the names that the examples use. The speech is synthetic Georgian, transcribed in Ethiopic."""

import lzma
import shutil
from fnmatch import fnmatch
from pathlib import Path

import av
import pympi
from ctc_miniatures import write_miniature
from docs.examples import read_blocks
from golden.archives import INPUTS, extract_archive
from helpers import read_rows, write_rows

import buzzasr
from buzzasr.audio import SAMPLE_RATE, read_audio

_ETHIOPIC_FOR_GEORGIAN = {ord("ა") + index: ord("ሀ") + index for index in range(33)}
_AUDIO_CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3", ".mp4": "aac", ".m4a": "aac", ".opus": "libopus"}
_TRAINING_SETTINGS = {
    **dict.fromkeys(("decoder_rate", "encoder_rate", "embedding_rate", "head_rate"), 0.005),
    **dict.fromkeys(("packed_share", "padded_share", "speed_change", "noise_share", "masked_time", "masked_bins"), 0),
    "max_steps": 150,
    "eval_every": 150,
    "bfloat16_on_cpu": False,
}


class StandIns:
    def __init__(self, directory):
        """Build a random base, and a run that has memorised the training clips, in `directory`."""
        extract_archive(INPUTS, directory)
        self.base_directory = _write_base(directory / "base")
        self._directory = directory
        self._rows = {split: self._read_split(split) for split in ("train", "dev", "test")}
        self._write_corpus(directory / "my-corpus")
        self._write_text(directory / "amharic.txt")
        buzzasr.train(
            directory / "my-corpus",
            language="am",
            text=directory / "amharic.txt",
            base=self.base_directory,
            out=directory / "am",
            settings=_TRAINING_SETTINGS,
            device="cpu",
        )

    def create(self, name):
        """Write the stand-in for `name` into the working directory, if there is one and the path does not exist."""
        # The first matching pattern applies.
        writers = {
            "openai/whisper-*": lambda path: shutil.copytree(self.base_directory, path),
            "facebook/w2v-bert-2.0": lambda path: write_miniature("w2v-bert", path),
            "runs/am": self._copy_run,
            "runs/am/*": lambda path: self.create("runs/am"),
            "runs": lambda path: self.create("runs/am"),
            "*-corpus": self._write_corpus,
            "corpora/{language}": self._write_corpora,
            "plan.toml": self._write_plan,
            "*.csv": self._write_table,
            "fieldwork": self._write_fieldwork,
            "*.eaf": lambda path: self._write_elan(path, "utterances", self._rows["train"][0]),
            "recordings": lambda path: self.create("recordings/interview.wav"),
            "story.txt": lambda path: path.write_text(self._rows["train"][0]["text"], "utf-8"),
            "names.txt": lambda path: path.write_text(self._rows["train"][0]["text"].replace(" ", "\n"), "utf-8"),
            "*.txt": self._write_text,
            "*.txt.xz": self._write_text,
            **{f"*{suffix}": self._write_clip for suffix in _AUDIO_CODECS},
        }
        path = Path(name)
        writer = next((writer for pattern, writer in writers.items() if fnmatch(path.as_posix(), pattern)), None)
        if writer and not path.is_absolute() and not path.exists():
            if not path.is_relative_to("runs"):
                path.parent.mkdir(parents=True, exist_ok=True)
            writer(path)

    def _read_split(self, split):
        rows = read_rows(self._directory / "corpus" / f"{split}.jsonl")
        for row in rows:
            row["audio_filepath"] = str(self._directory / "corpus" / row["audio_filepath"])
            row["text"] = row["text"].translate(_ETHIOPIC_FOR_GEORGIAN)
        return rows

    def _copy_run(self, path):
        shutil.copytree(self._directory / "am", path)

    def _write_corpus(self, path):
        for split, rows in self._rows.items():
            write_rows(path / f"{split}.jsonl", rows)

    def _write_corpora(self, _path):
        self._write_corpus(Path("corpora/am"))
        self._write_text(Path("corpora/am/text.txt"))

    def _write_plan(self, path):
        """The plan is the example of docs/sweeps.md."""
        plan = next(block for block in read_blocks() if block.language == "toml" and "sweeps" in block.location)
        path.write_text(plan.source, "utf-8")
        self._write_corpora(path)

    def _write_text(self, path):
        content = (self._directory / "text.txt").read_text("utf-8").translate(_ETHIOPIC_FOR_GEORGIAN).encode()
        path.write_bytes(lzma.compress(content) if path.suffix == ".xz" else content)

    def _write_table(self, path):
        lines = [f"{row['audio_filepath']},{row['text']}\n" for row in self._rows["train"]]
        path.write_text("".join(["file,text\n", *lines]), "utf-8")

    def _write_fieldwork(self, path):
        path.mkdir()
        for index, row in enumerate(row for rows in self._rows.values() for row in rows):
            self._write_elan(path / f"recording-{index}.eaf", f"tx@{row['speaker']}", row)

    def _write_elan(self, path, tier_name, row):
        audio_path = path.with_suffix(".wav")
        sample_count = _convert_audio(row["audio_filepath"], audio_path)
        document = pympi.Eaf()
        document.add_linked_file(audio_path.absolute().as_uri(), f"./{audio_path.name}")
        document.add_tier(tier_name, part=row["speaker"])
        document.add_annotation(tier_name, 0, 1000 * sample_count // SAMPLE_RATE, row["text"])
        document.to_file(str(path))

    def _write_clip(self, path):
        _convert_audio(self._rows["train"][0]["audio_filepath"], path)


def _write_base(directory):
    """Widen the golden base: ggml quantises blocks of 32, and assumes feed-forward layers of 4 times the width."""
    import torch
    from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    config = WhisperConfig.from_pretrained(directory, d_model=32, encoder_ffn_dim=128, decoder_ffn_dim=128)
    model = WhisperForConditionalGeneration(config)
    model.generation_config = GenerationConfig.from_pretrained(directory)
    model.save_pretrained(directory)
    return directory


def _convert_audio(source_path, path):
    """Encode by the suffix of `path`, and return the sample count."""
    samples = read_audio(Path(source_path))
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    with av.open(path, "w") as container:
        stream = container.add_stream(_AUDIO_CODECS[path.suffix], SAMPLE_RATE, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return len(samples)
