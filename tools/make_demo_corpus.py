"""Generate the demo's corpus: Georgian sentences synthesised by espeak-ng, which must be on PATH."""

import itertools
import random
import subprocess
import tempfile
from pathlib import Path

import av
import numpy as np

from buzzasr.audio import SAMPLE_RATE, Samples, read_audio
from buzzasr.utils.io import write_json_lines

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "src" / "buzzasr" / "example" / "synthetic-georgian"

TIME_ADVERBS = ["დღეს", "ახლა", "დილით", "საღამოს", "ხშირად", "ზოგჯერ", "ყოველთვის", "იშვიათად"]
SUBJECTS = ["დედა", "მამა", "ბებია", "ბაბუა", "ექიმი", "მეზობელი", "სტუმარი", "ბავშვი", "მეგობარი", "მასწავლებელი"]
OBJECTS_AND_VERBS = [
    (["წიგნს", "წერილს", "ლექსს", "ზღაპარს"], ["კითხულობს", "წერს", "თარგმნის"]),
    (["პურს", "ყველს", "ვაშლს", "თევზს"], ["ჭამს", "ყიდულობს", "ჭრის"]),
    (["წყალს", "ჩაის", "ყავას", "რძეს"], ["სვამს", "ადუღებს"]),
    (["სახლს", "ხიდს", "კედელს", "კოშკს"], ["აშენებს", "ხატავს", "ხედავს"]),
]
# Each recording's clip count and voices. No voice is in two splits.
RECORDINGS = {
    "train-1": (200, ["m1", "m2", "m3", "f1", "f2"]),
    "train-2": (200, ["m4", "m5", "f3", "f5"]),
    "dev": (30, ["m6"]),
    "test": (50, ["m7", "f4"]),
}
PAUSE = np.zeros(SAMPLE_RATE // 10, np.float32)


def synthesize_speech(text: str, voice: str, rng: random.Random) -> Samples:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "speech.wav")
        voice_options = ["-v", f"ka+{voice}", "-s", str(rng.randint(160, 200)), "-p", str(rng.randint(35, 65))]
        subprocess.run(["espeak-ng", *voice_options, "-z", "-w", str(path), text], check=True)
        return read_audio(path)


def write_opus(path: Path, samples: Samples) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libopus", SAMPLE_RATE, layout="mono", bit_rate=12_000)
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux(stream.encode(frame) + stream.encode(None))


def main() -> None:
    rng = random.Random(0)
    sentences = [
        " ".join(words)
        for objects, verbs in OBJECTS_AND_VERBS
        for words in itertools.product(TIME_ADVERBS, SUBJECTS, objects, verbs)
    ]
    rng.shuffle(sentences)
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    manifests: dict[str, list[dict]] = {}
    for name, (clip_count, voices) in RECORDINGS.items():
        waveforms = []
        sample_offset = 0
        for _ in range(clip_count):
            text = sentences.pop()
            voice = rng.choice(voices)
            clip = synthesize_speech(text, voice, rng)
            span = {"offset": round(sample_offset / SAMPLE_RATE, 3), "duration": round(len(clip) / SAMPLE_RATE, 3)}
            row = {"audio_filepath": f"{name}.opus", **span, "text": text, "speaker": f"espeak-{voice}"}
            manifests.setdefault(name.split("-")[0], []).append(row)
            waveforms += [clip, PAUSE]
            sample_offset += len(clip) + len(PAUSE)
        write_opus(OUTPUT_DIRECTORY / f"{name}.opus", np.concatenate(waveforms))
    for split, rows in manifests.items():
        write_json_lines(OUTPUT_DIRECTORY / f"{split}.jsonl", rows)


if __name__ == "__main__":
    main()
