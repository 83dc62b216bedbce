"""Compare a frozen CTC encoder's forward pass with transformers' own in float32, on the same layers and clips."""

import argparse
import time
from pathlib import Path

import torch
from benchmark_data import load_test_utterances
from processes import Corpus
from transformers import AutoFeatureExtractor, AutoModel

from buzzasr.audio import SAMPLE_RATE, read_audio
from buzzasr.models.base import pad_clips
from buzzasr.models.device import Hardware
from buzzasr.models.host import configure_allocator
from buzzasr.models.serialization import load_bundle
from buzzasr.models.state_cache import StateCache
from buzzasr.training.frozen_encoder import select_layers
from buzzasr.utils.hub import resolve_model_directory


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("--base", default="facebook/w2v-bert-2.0")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--clips", type=int, default=8)
    args = parser.parse_args()
    configure_allocator()
    directory = resolve_model_directory(args.base)
    extractor = AutoFeatureExtractor.from_pretrained(directory)
    peer = AutoModel.from_pretrained(directory, num_hidden_layers=args.layers, dtype=torch.float32)
    layers = select_layers(load_bundle(directory).model.encoder, args.layers)
    encoder = StateCache(layers, Hardware.detect("cpu"), Path()).inference_encoder

    def run_peer(clip):
        return peer(**extractor(clip, sampling_rate=SAMPLE_RATE, return_tensors="pt"))

    def run_buzzasr(clip):
        audio = pad_clips([clip], encoder.get_window_length(len(clip), True, 1))
        return encoder.run_layers(encoder.embed_audio(audio))

    utterances = load_test_utterances(args.corpus.directory, args.corpus.language)[: args.clips]
    clips = [read_audio(utterance.audio) for utterance in utterances]
    seconds = {run_peer: 0.0, run_buzzasr: 0.0}
    for run in seconds:
        run(clips[0][:SAMPLE_RATE])
    # Alternating keeps a change in the machine's load from favouring one side.
    for clip in clips:
        for run in seconds:
            start_time = time.perf_counter()
            run(clip)
            seconds[run] += time.perf_counter() - start_time
    audio_seconds = sum(map(len, clips)) / SAMPLE_RATE
    peer_speed = audio_seconds / seconds[run_peer]
    speed = audio_seconds / seconds[run_buzzasr]
    print("| transformers, s/s | buzzasr, s/s | Ratio |\n|---|---|---|")
    print(f"| {peer_speed:.2f} | {speed:.2f} | {speed / peer_speed:.2f}x |")


if __name__ == "__main__":
    main()
