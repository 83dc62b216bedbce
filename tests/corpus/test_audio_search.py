import numpy as np
import pytest
from helpers import create_tone, join_clips, read_demo_clips
from hypothesis import given, settings
from hypothesis import strategies as st

from buzzasr.corpus.audio_search import AudioSearchIndex
from buzzasr.training.augmentation import add_at_snr, apply_lossy_codec, simulate_telephone


def create_voice(seed, seconds=3):
    """Syllables of random pitch and spectrum. The demo's synthetic words recur exactly, so are no negative examples."""
    rng = np.random.default_rng(seed)
    harmonics = np.arange(1, 25)[:, None]
    syllables = []
    for _ in range(5 * seconds):
        phase = 2 * np.pi * np.linspace(*rng.uniform(100, 160, 2), 3200).cumsum() / 16_000
        syllables.append(np.hanning(3200) * (rng.random(24) @ np.sin(harmonics * phase)))
    return (0.05 * np.concatenate(syllables)).astype(np.float32)


CLIPS = [create_voice(seed) for seed in range(20)]
INDEX = AudioSearchIndex(CLIPS)
OTHER_SPEECH = create_voice(100, 5)


@settings(max_examples=20)
@given(st.integers(0, 19), st.integers(0, len(OTHER_SPEECH)), st.floats(0.01, 10))
def test_a_clip_is_found_at_any_offset_and_level(clip_index, offset, gain):
    assert INDEX.overlaps(np.insert(OTHER_SPEECH, offset, CLIPS[clip_index]) * np.float32(gain))


def test_a_part_of_a_clip_is_found():
    assert INDEX.overlaps(np.concatenate([OTHER_SPEECH, CLIPS[3][:16_000]]))


@pytest.mark.parametrize("degrade", [apply_lossy_codec, simulate_telephone])
def test_a_clip_is_found_in_a_lossy_copy(degrade):
    clips = read_demo_clips("test", 3)
    recording, _ = join_clips([OTHER_SPEECH, clips[1]], 0.123)
    assert AudioSearchIndex(clips).overlaps(degrade(recording, np.random.default_rng(0)))


def test_a_clip_is_found_under_noise():
    noise = np.random.default_rng(0).standard_normal(16_000).astype(np.float32)
    assert INDEX.overlaps(add_at_snr(CLIPS[0], noise, 25))


def test_other_speech_is_seldom_found():
    assert sum(INDEX.overlaps(create_voice(seed)) for seed in range(1000, 1040)) <= 4


@pytest.mark.parametrize("samples", [np.zeros(32_000, np.float32), np.zeros(0, np.float32), create_tone(0.1)])
def test_silence_and_very_short_audio_match_nothing(samples):
    assert not AudioSearchIndex([*CLIPS[:2], samples]).overlaps(samples)


def test_an_empty_index_matches_nothing():
    assert not AudioSearchIndex([]).overlaps(CLIPS[0])
