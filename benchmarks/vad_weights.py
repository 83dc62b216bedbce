"""Fit the weights of `buzzasr.audio.vad` on dev splits and synthetic non-speech.

    python benchmarks/vad_weights.py CORPUS... [--non-speech AUDIO...]

A clip is speech if MIN_CONFIRMED_FRAMES of its frames are, so each Newton step uses each clip's frame of that rank.
"""

import argparse
from pathlib import Path

import numpy as np
from sounds import NON_SPEECH, synthesize_non_speech
from vad import build_cases, read_clips

from buzzasr.audio import SAMPLE_RATE, read_audio
from buzzasr.audio.vad import MIN_CONFIRMED_FRAMES, SPEECH_LOW_THRESHOLD, VoiceActivityDetector, compute_features

L2_PENALTY = 0.01


def compute_candidate_features(samples):
    probabilities = VoiceActivityDetector().compute_probabilities(samples)
    features = compute_features(samples, probabilities)[probabilities > SPEECH_LOW_THRESHOLD]
    return np.c_[features, np.ones(len(features))]


def fit_weights(speech, non_speech):
    speech_clips = [features for features in speech if len(features) >= MIN_CONFIRMED_FRAMES]
    clips = speech_clips + [features for features in non_speech if len(features) >= MIN_CONFIRMED_FRAMES]
    labels = np.arange(len(clips)) < len(speech_clips)
    weights = np.eye(clips[0].shape[1])[0]
    for _ in range(40):
        frames = np.stack([features[np.argsort(features @ weights)[-MIN_CONFIRMED_FRAMES]] for features in clips])
        predictions = 1 / (1 + np.exp(-frames @ weights))
        gradient = frames.T @ (predictions - labels) + L2_PENALTY * weights
        hessian = frames.T * (predictions * (1 - predictions)) @ frames + L2_PENALTY * np.eye(len(weights))
        weights = weights - 0.5 * np.linalg.solve(hessian, gradient)
    return weights


def count_accepted(clips, weights, threshold):
    return sum(np.sum(features @ weights > threshold) >= MIN_CONFIRMED_FRAMES for features in clips)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--non-speech", nargs="*", type=Path, default=[], help="Recordings without speech.")
    arguments = parser.parse_args()
    cases = (case for corpus in arguments.corpora for case in build_cases(read_clips(corpus, "dev", 50)))
    speech = [compute_candidate_features(samples) for _, (samples, _) in cases]
    sounds = [synthesize_non_speech(kind, seed) for kind in NON_SPEECH for seed in range(120)]
    for recording in map(read_audio, arguments.non_speech):
        sounds += np.array_split(recording, 1 + len(recording) // (5 * SAMPLE_RATE))
    non_speech = list(map(compute_candidate_features, sounds))
    weights = fit_weights(speech, non_speech)
    print("Weights and bias:", weights.round(2))
    for threshold in np.arange(-3, 1.1, 0.5):
        miss_count = len(speech) - count_accepted(speech, weights, threshold)
        false_alarm_count = count_accepted(non_speech, weights, threshold)
        print(f"Threshold {threshold}: {miss_count}/{len(speech)} misses, ", end="")
        print(f"{false_alarm_count}/{len(non_speech)} false alarms")


if __name__ == "__main__":
    main()
