import numpy as np
import pytest
from helpers import create_tone, read_demo_clips
from hypothesis import given
from hypothesis import strategies as st
from training.run_helpers import DATASET_STATISTICS

from buzzasr.training.augmentation import (
    add_reverberation,
    apply_lossy_codec,
    distort_window,
    draw_spec_augment_masks,
    perturb_speed,
    simulate_telephone,
)
from buzzasr.training.auto_recipe import resolve_auto_recipe
from buzzasr.training.ctc_recipe import DISTORTION_SETTINGS
from buzzasr.training.examples import Distortion, Example

CONFIG, _ = resolve_auto_recipe(DATASET_STATISTICS, 100, 0, None, {}, DISTORTION_SETTINGS | {"noise_share": 1})
NOISE_CONFIG = CONFIG.model_copy(update=dict.fromkeys(("reverb_share", "telephone_share", "codec_share"), 0))
SEEDS = st.integers(0, 2**32)
TONE = create_tone(3)


def create_example(seed, strength):
    return Example([], [], seed=seed, augmentation_strength=strength)


def augment_tone(seed, strength, config=CONFIG):
    return distort_window(TONE, Distortion(seed, strength), None, config)


def create_sine(frequency):
    return np.sin(2 * np.pi * frequency * np.arange(16_000) / 16_000).astype(np.float32)


def test_speed_perturbation_shifts_the_pitch():
    spectrum = np.abs(np.fft.rfft(perturb_speed(create_tone(1), 14_000), 16_000))
    assert spectrum.argmax() == pytest.approx(440 * 16 / 14, abs=1)


@given(SEEDS)
def test_distortion_depends_only_on_the_seed(seed):
    assert np.array_equal(augment_tone(seed, 3), augment_tone(seed, 3))


@given(SEEDS)
def test_noise_is_quieter_than_the_speech(seed):
    assert 0.9 < np.corrcoef(augment_tone(seed, 1, NOISE_CONFIG), TONE)[0, 1] < 0.99999


@given(SEEDS)
def test_strength_zero_changes_only_the_gain(seed):
    samples = augment_tone(seed, 0)
    assert np.corrcoef(samples, TONE)[0, 1] > 0.99999
    assert 0.17 < samples.std() / TONE.std() < 5.7


def test_spec_augment_masks_the_configured_fractions():
    masks = [draw_spec_augment_masks(create_example(seed, 1), 80, 600, CONFIG) for seed in range(300)]
    frequency_masks, time_masks = zip(*masks, strict=True)
    assert np.mean(frequency_masks) == pytest.approx(CONFIG.masked_bins, rel=0.15)
    assert np.mean(time_masks) == pytest.approx(CONFIG.masked_time, rel=0.15)


def test_speed_perturbation_removes_a_tone_that_would_alias():
    assert perturb_speed(create_sine(7600), 14_500).std() < 0.02


@given(st.integers(1, 50_000), st.floats(0.5, 1.5))
def test_speed_perturbation_returns_the_requested_length(sample_count, speed):
    length = round(sample_count / speed)
    assert perturb_speed(np.ones(sample_count, np.float32), length).shape == (length,)


@pytest.mark.parametrize(("frequency", "min_gain", "max_gain"), [(30, 0, 0.05), (1000, 0.95, 1.05), (5000, 0, 0.05)])
def test_a_telephone_keeps_only_its_band(frequency, min_gain, max_gain):
    sine = create_sine(frequency)
    assert min_gain <= simulate_telephone(sine, np.random.default_rng(0)).std() / sine.std() <= max_gain


@given(SEEDS)
def test_reverberation_keeps_the_onset_and_adds_a_tail(seed):
    impulse = np.zeros(16_000, np.float32)
    impulse[1000] = 1
    response = add_reverberation(impulse, np.random.default_rng(seed))
    assert np.flatnonzero(np.abs(response) > 1e-4)[0] == 1000
    assert 0.05 < np.square(response[1001:]).sum() < 0.85


@pytest.mark.parametrize("seed", range(8))
def test_a_codec_changes_the_speech_but_keeps_its_timing(seed):
    [clip] = read_demo_clips("test", 1)
    decoded = apply_lossy_codec(clip, np.random.default_rng(seed))
    envelopes = [np.abs(samples[: len(clip) // 160 * 160]).reshape(-1, 160).mean(axis=1) for samples in (clip, decoded)]
    assert 0.9 < np.corrcoef(*envelopes)[0, 1] < 0.99999


@given(SEEDS)
def test_babble_is_5_to_20_decibels_below_the_speech(seed):
    config = NOISE_CONFIG.model_copy(update={"noise_share": 0, "gain_decibels": 0})
    distorted = distort_window(TONE, Distortion(seed, 1, (900, 1700, 2300)), create_sine, config)
    assert 4.9 < 20 * np.log10(TONE.std() / (distorted - TONE).std()) < 20.1


@pytest.mark.parametrize("samples", [np.zeros(8000, np.float32), np.full(3, 0.1, np.float32)], ids=["silent", "short"])
def test_every_distortion_keeps_a_degenerate_window_finite(samples):
    distorted = distort_window(samples, Distortion(0, 100, (0,)), lambda _: np.zeros(100, np.float32), CONFIG)
    assert distorted.shape == samples.shape
    assert np.isfinite(distorted).all()
