"""A run's model in transformers' pipeline: CER against buzzasr's greedy decoding, and timestamp errors in 120 s."""

import argparse
import json
from pathlib import Path

import numpy as np
from transformers import pipeline

from buzzasr.audio import SAMPLE_RATE, read_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.inference.driver import DecodingDriver
from buzzasr.metrics.error_rates import compute_scores, count_errors
from buzzasr.text.normalization import TextNormalizer

RECORDING_SECONDS = 120
PAUSE = np.zeros(SAMPLE_RATE * 3 // 10, np.float32)
TOLERANCE_SECONDS = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--beams", type=int, help="default: the pipeline's own")
    parser.add_argument("--clips", type=int, help="score only this many clips")
    args = parser.parse_args()
    language = json.loads((args.run / "summary.json").read_text("utf-8"))["language"]
    utterances = load_corpus([args.corpus], language).splits[args.split][: args.clips]
    clips = [
        read_audio(utterance.audio, utterance.offset or 0, None if utterance.offset is None else utterance.duration)
        for utterance in utterances
    ]
    references = [utterance.text for utterance in utterances]
    options = {"generate_kwargs": {"num_beams": args.beams}} if args.beams else {}
    stock_pipeline = pipeline("automatic-speech-recognition", model=str(args.run / "model"), **options)

    def compute_cer(references: list[str], hypotheses: list[str]) -> float:
        pairs = zip(references, hypotheses, strict=True)
        return compute_scores([count_errors(*pair, TextNormalizer(language)) for pair in pairs]).cer

    driver = DecodingDriver.load(args.run, "greedy")
    transcripts = driver.transcribe_clips(clips, [driver.backend.get_language_token(language)] * len(clips))
    buzzasr_cer = compute_cer(references, [transcript.text for transcript in transcripts])
    pipeline_texts = [result["text"] for result in stock_pipeline(clips)]
    pipeline_cer = compute_cer(references, pipeline_texts)
    print(
        f"CER on {len(clips)} clips: buzzasr {buzzasr_cer:.1f}, pipeline {pipeline_cer:.1f} "
        f"({pipeline_cer / buzzasr_cer - 1:+.1%})",
        flush=True,
    )

    ends = np.cumsum([len(clip) + len(PAUSE) for clip in clips]) / SAMPLE_RATE
    clip_count = min(len(clips), int(np.searchsorted(ends, RECORDING_SECONDS)) + 1)
    recording = np.concatenate([part for clip in clips[:clip_count] for part in (clip, PAUSE)])
    result = stock_pipeline(recording, return_timestamps=True)
    segment_starts = np.array([chunk["timestamp"][0] for chunk in result["chunks"]])
    errors = np.abs(np.array([0, *ends[: clip_count - 1]])[:, None] - segment_starts).min(axis=1)
    print(
        f"{ends[clip_count - 1]:.0f} s of {clip_count} clips: {len(segment_starts)} segments, "
        f"the last from {segment_starts[-1]} s; "
        f"{np.mean(errors <= TOLERANCE_SECONDS):.0%} of the clips' starts found within {TOLERANCE_SECONDS} s, "
        f"median error {np.median(errors):.2f} s; "
        f"CER {compute_cer([' '.join(references[:clip_count])], [result['text']]):.1f} "
        f"({compute_cer(references[:clip_count], pipeline_texts[:clip_count]):.1f} clip by clip)"
    )


if __name__ == "__main__":
    main()
