import numpy as np
import pytest
from helpers import read_demo_clips, write_wav

from buzzasr.audio import open_audio
from buzzasr.audio.channels import find_speaker_channels

CLIPS = read_demo_clips("test", 6)
FIRST = np.concatenate(CLIPS[:3])
SECOND = np.concatenate(CLIPS[3:])
SILENCE = np.zeros(8000, np.float32)
LEFT = np.concatenate([FIRST, SILENCE, 0 * SECOND])
RIGHT = np.concatenate([0 * FIRST, SILENCE, SECOND])


def read_channels(tmp_path, *channels):
    """Return the samples of each speaker's channel by its number."""
    with open_audio(write_wav(tmp_path / "a.wav", np.stack(channels, axis=1))) as track:
        return {
            channel.number: np.concatenate(list(channel.read_blocks(track)))
            for channel in find_speaker_channels(track, 3600)
        }


@pytest.mark.parametrize(
    "channels",
    [[LEFT], [LEFT, LEFT], [LEFT, -0.3 * LEFT], [LEFT, 0 * LEFT], [0 * LEFT, 0 * LEFT], [LEFT[:100], RIGHT[:100]]],
    ids=["mono", "dual mono", "panned", "one silent", "silent", "short"],
)
def test_one_voice_has_no_speaker_channels(tmp_path, channels):
    assert read_channels(tmp_path, *channels) == {}


def test_simultaneous_speech_is_kept_and_an_unused_channel_is_skipped(tmp_path):
    length = min(len(FIRST), len(SECOND))
    channels = read_channels(tmp_path, FIRST[:length], 0 * FIRST[:length], SECOND[:length])
    assert list(channels) == [1, 3]
    assert np.allclose(channels[1], FIRST[:length], atol=1e-3)
    assert np.allclose(channels[3], SECOND[:length], atol=1e-3)


def test_crosstalk_is_muted(tmp_path):
    channels = read_channels(tmp_path, LEFT + 0.2 * np.roll(RIGHT, 90), RIGHT + 0.2 * np.roll(LEFT, 90))
    for number, expected in ((1, LEFT), (2, RIGHT)):
        assert np.sum((channels[number] - expected) ** 2) < 1e-3 * np.sum(expected**2)
