import io

import numpy as np
from helpers import create_tone

from buzzasr.corpus.audio_store import AudioStore


def test_quiet_and_loud_clips_have_the_same_relative_precision():
    store = AudioStore(io.BytesIO())
    clips = [create_tone(1), create_tone(2) * 1e-5]
    handles = [store.add(clip) for clip in clips]
    for clip, handle in zip(clips, handles, strict=True):
        np.testing.assert_allclose(store.read(handle), clip, atol=clip.max() * 1e-4)
