"""Score models on clean and degraded speech. The generators share no code or noise with training's augmentation.

The telephone is FFmpeg's filters and G.711 A-law, the rooms are image-source simulations, and the babble is from
another corpus.
"""

import argparse
import io
from itertools import product
from pathlib import Path

import av
import numpy as np
from benchmark_data import compute_cer
from processes import Corpus

from buzzasr.audio import SAMPLE_RATE, open_audio, read_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.inference.driver import DecodingDriver

SPEED_OF_SOUND = 343
REFLECTION_ORDER = 12
BABBLE_TALKERS = 5
BABBLE_SNR_DB = 10


def pass_through_telephone(clip: np.ndarray) -> np.ndarray:
    frame = av.AudioFrame.from_ndarray((0.5 * clip / np.abs(clip).max())[None], "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    graph = av.filter.Graph()
    source = graph.add_abuffer(format="flt", sample_rate=SAMPLE_RATE, layout="mono")
    filters = [graph.add(name, f"f={frequency}") for name, frequency in [("highpass", 300), ("lowpass", 3400)] * 2]
    graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
    graph.push(frame)
    file = io.BytesIO()
    with av.open(file, "w", "wav") as container:
        stream = container.add_stream("pcm_alaw", 8000, layout="mono")
        container.mux([*stream.encode(graph.pull()), *stream.encode()])
    with open_audio(file, "telephone") as track:
        return track.read_samples()


def play_in_room(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A rectangular room of 4 to 8 m whose walls reflect 80% of the pressure (Allen and Berkley, 1979)."""
    size = rng.uniform([4, 4, 2.5], [8, 8, 3.5])
    talker, microphone = rng.uniform(0.2, 0.8, (2, 3)) * size
    images = np.array(list(product(range(-REFLECTION_ORDER, REFLECTION_ORDER + 1), repeat=3)))
    positions = images * size + np.where(images % 2, size - talker, talker)
    distances = np.linalg.norm(positions - microphone, axis=1)
    delays = np.rint((distances - distances.min()) / SPEED_OF_SOUND * SAMPLE_RATE).astype(int)
    response = np.bincount(delays, (-0.8) ** np.abs(images).sum(axis=1) * distances.min() / distances)
    length = len(clip) + len(response)
    return np.fft.irfft(np.fft.rfft(clip, length) * np.fft.rfft(response, length), length)[: len(clip)]


def add_babble(clip: np.ndarray, talkers: list[np.ndarray]) -> np.ndarray:
    babble = sum(np.resize(talker / talker.std(), len(clip)) for talker in talkers)
    return clip + babble * clip.std() / babble.std() * 10 ** (-BABBLE_SNR_DB / 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("babble", type=Corpus.parse, metavar="LANGUAGE=BABBLE_CORPUS")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--clips", type=int, help="the default is all")
    parser.add_argument("--decoding", default="auto")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    utterances = load_corpus(args.corpus.directory, args.corpus.language).splits[args.split][: args.clips]
    clips = [read_audio(utterance.audio) for utterance in utterances]
    talkers = load_corpus(args.babble.directory, args.babble.language).splits["train"]
    conditions = {
        "Clean": clips,
        "Telephone": list(map(pass_through_telephone, clips)),
        "Reverberation": [play_in_room(clip, rng) for clip in clips],
        "Babble": [
            add_babble(clip, [read_audio(talkers[index].audio) for index in rng.choice(len(talkers), BABBLE_TALKERS)])
            for clip in clips
        ],
    }
    print(f"| Model | {' | '.join(conditions)} |\n{'|---' * (1 + len(conditions))}|")
    for model in args.models:
        driver = DecodingDriver.load(model, args.decoding)
        error_rates = []
        for degraded_clips in conditions.values():
            samples = [clip.astype(np.float32) for clip in degraded_clips]
            transcripts = driver.transcribe_clips(samples, [driver.info.language_tokens[driver.language]] * len(clips))
            references = [utterance.text for utterance in utterances]
            error_rates.append(compute_cer(references, [row.text for row in transcripts], args.corpus.language))
        cells = [f"{cer:.1f} ({cer / error_rates[0]:.2f}x)" for cer in error_rates[1:]]
        print(f"| {model.name} | {error_rates[0]:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
