import numpy as np
import pytest
from fake_backend import create_fake_driver, make_speech
from helpers import join_clips, write_wav

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES
from buzzasr.inference.batching import DynamicBatcher
from buzzasr.inference.recordings import Recording, transcribe_recordings
from buzzasr.inference.worker_pool import WorkerPool

pytestmark = pytest.mark.usefixtures("fake_vad")


def transcribe_samples(driver, samples, language_tokens=("ka",)):
    with WorkerPool() as worker_pool:
        recordings = [Recording(samples, "samples")]
        results = transcribe_recordings(DynamicBatcher(driver, worker_pool), recordings, language_tokens, True)
        return [segment for _, segments in results for segment in segments]


def test_segments_are_timed_from_the_start_of_the_recording():
    texts = ["the first one", "and the second"]
    samples, spans = join_clips(list(map(make_speech, texts)), 3)
    segments = transcribe_samples(create_fake_driver(), samples)
    assert [segment.text for segment in segments] == texts
    assert np.array([(segment.start, segment.end) for segment in segments]) == pytest.approx(np.array(spans), abs=0.15)


def test_speech_without_pauses_keeps_each_word_once():
    words = [f"{first}{second}x" for first in "abcdefgh" for second in "ijklmnopqrstuvw"]
    segments = transcribe_samples(create_fake_driver("ctc"), make_speech(" ".join(words)))
    assert " ".join(segment.text for segment in segments).split() == words


@pytest.mark.parametrize(("candidates", "expected"), [(["am"], "am"), (["am", "hy"], "hy"), ([], "hy")])
def test_every_chunk_is_decoded_with_the_detected_candidate_language(candidates, expected):
    driver = create_fake_driver("greedy", language_tokens={"amh": "am", "hye": "hy"}, detected_token="hy")
    transcribe_samples(driver, join_clips([make_speech("one two")] * 3, 3)[0], candidates)
    assert driver.backend.generated_tokens == [expected] * 3


def test_a_recording_over_max_hours_is_rejected_by_its_header(tmp_path):
    recording = Recording(write_wav(tmp_path / "a.wav", np.zeros(60 * SAMPLE_RATE)), "a.wav", max_hours=0.01)
    assert not list(recording.generate_chunks(WINDOW_SAMPLES))
    assert "longer than 0.01 hours" in str(recording.error)
    assert recording.duration < 2
