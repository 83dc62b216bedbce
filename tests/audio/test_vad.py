"""The VAD on synthetic speech and non-speech. benchmarks/vad.py measures it on real speech."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import read_demo_clips
from hypothesis import given, settings
from hypothesis import strategies as st

from buzzasr import transcribe
from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import segment_audio
from buzzasr.audio.vad import FRAME_SAMPLES, VoiceActivityDetector, compute_speech_scores

SOUNDS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "sounds.py"))
CLIPS = read_demo_clips("test", 20)


def count_kept_samples(samples):
    return sum(len(chunk.samples) for chunk in segment_audio([samples.astype(np.float32)]))


def extract_loudest_span(clip, seconds):
    length = round(seconds * SAMPLE_RATE)
    energy = np.cumsum(np.square(np.pad(clip, (0, length))))
    start = np.argmax(energy[length:] - energy[:-length])
    return clip[start : start + length]


@pytest.mark.parametrize(("seconds", "pause_samples"), [(1.5, 0), (0.4, 0), (0.4, SAMPLE_RATE)])
def test_short_telephone_clips_are_kept_whole(seconds, pause_samples):
    clips = [SOUNDS["simulate_telephone"](np.pad(extract_loudest_span(clip, seconds), pause_samples)) for clip in CLIPS]
    assert [index for index, clip in enumerate(clips) if count_kept_samples(clip) < len(clip) - 2 * pause_samples] == []


@pytest.mark.parametrize("kind", ["hum", "chords", "band"])
def test_speech_over_a_background_is_kept(kind):
    speech = np.concatenate(CLIPS[:3])
    background = SOUNDS["NON_SPEECH"][kind](np.arange(len(speech)) / SAMPLE_RATE, np.random.default_rng(0))
    assert count_kept_samples(speech + 0.3 * speech.std() * background / background.std()) > 0.95 * len(speech)


@pytest.mark.parametrize("kind", ["noise", "gusts", "hum", "chords", "ring tone", "DTMF", "clicks", "siren"])
def test_tones_and_noise_are_not_speech(kind):
    assert [seed for seed in range(6) if count_kept_samples(SOUNDS["synthesize_non_speech"](kind, seed))] == []


@pytest.mark.parametrize("kind", ["melody", "vibrato", "drums", "band"])
def test_under_a_tenth_of_music_is_classified_as_speech(kind):
    sounds = [SOUNDS["synthesize_non_speech"](kind, seed) for seed in range(12)]
    assert sum(map(count_kept_samples, sounds)) < 0.1 * sum(map(len, sounds))


def test_every_kind_of_non_speech_gives_an_empty_transcript(trained_run_directory):
    sounds = [SOUNDS["synthesize_non_speech"](kind, seed) for kind in SOUNDS["NON_SPEECH"] for seed in range(6)]
    assert {result.text for result in transcribe(trained_run_directory, sounds)} == {""}


@settings(max_examples=30)
@given(st.integers(1, 3000), st.sampled_from([0, 1e-9, 1]), st.sampled_from([0, 0.5]))
def test_a_block_of_any_length_and_level_gets_a_finite_score_for_each_frame(length, gain, offset):
    block = extract_loudest_span(CLIPS[0], 0.5)[:length] * np.float32(gain) + np.float32(offset)
    scores = compute_speech_scores(block, VoiceActivityDetector().compute_probabilities(block))
    assert len(scores) == math.ceil(length / FRAME_SAMPLES)
    assert np.isfinite(scores).all()
