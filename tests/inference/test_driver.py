import subprocess
import sys
from itertools import count

import numpy as np
import pytest
from fake_backend import FakeBackend, create_fake_driver, make_speech

from buzzasr import BuzzError
from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.decoding.types import DecodingOptions, RescoringWeights
from buzzasr.inference.driver import DecodingDriver

TEXTS = ["a little longer text", "hello", "two words"]
CLIPS = [make_speech(text) for text in TEXTS]


def transcribe_texts(driver, clips):
    return [transcript.text for transcript in driver.transcribe_clips(clips, ["ka"] * len(clips))]


def get_word_spans(words):
    return np.array([(word.start, word.end) for word in words])


def tune_on_copies(driver, clip_count, **options):
    return driver.tune_weights([CLIPS[1]] * clip_count, ["ka"] * clip_count, lambda *_: 0, **options)


@pytest.mark.parametrize("decoding", ["auto", "ctc", "greedy"])
@pytest.mark.parametrize("has_decoder", [True, False])
def test_transcripts_are_in_input_order(decoding, has_decoder):
    assert transcribe_texts(create_fake_driver(decoding, has_decoder=has_decoder), CLIPS) == TEXTS


def test_auto_decoding_works_without_a_ctc_head():
    assert transcribe_texts(create_fake_driver(has_ctc=False), CLIPS) == TEXTS


def test_batches_are_sorted_by_length_and_limited_in_size():
    driver = create_fake_driver(max_batch_size=2)
    transcribe_texts(driver, CLIPS)
    assert driver.backend.encoded_batches == [[len(CLIPS[1]), len(CLIPS[2])], [len(CLIPS[0])]]


def test_background_searches_of_a_gpu_keep_the_input_order():
    driver = create_fake_driver(device_type="cuda", max_batch_size=64)
    assert transcribe_texts(driver, CLIPS * 12) == TEXTS * 12
    assert [len(batch) for batch in driver.backend.encoded_batches] == [32, 4]


def test_digital_silence_is_not_encoded():
    driver = create_fake_driver()
    assert transcribe_texts(driver, [np.zeros(SAMPLE_RATE, np.float32)]) == [""]
    assert not driver.backend.encoded_batches


def test_long_clip_is_decoded_in_windows_with_each_word_once():
    text = " ".join(["one two three four five"] * 20)
    driver = create_fake_driver("greedy")
    assert transcribe_texts(driver, [make_speech(text)]) == [text]
    assert max(map(max, driver.backend.encoded_batches)) <= WINDOW_SAMPLES


def test_clip_is_split_when_the_decoder_reaches_its_token_limit():
    text = " ".join(["one two three four five"] * 5)
    assert transcribe_texts(create_fake_driver("greedy", max_characters=80), [make_speech(text)]) == [text]


def test_max_tokens_truncates_the_text_instead_of_splitting_the_clip():
    driver = DecodingDriver(FakeBackend(), DecodingOptions(max_tokens=3))
    assert transcribe_texts(driver, [make_speech("one two " * 10)]) == ["one"]


def test_decoder_generates_nothing_if_tuning_disabled_it():
    driver = create_fake_driver(weights=RescoringWeights(decoder_proposes=False))
    transcribe_texts(driver, CLIPS)
    assert not driver.backend.generated_tokens


def test_language_is_detected_only_where_no_token_is_given():
    chunks = [AudioChunk(0, clip) for clip in CLIPS[:2]]
    results = create_fake_driver(detected_token="it").decode_chunks(chunks, ["ka", None], [False, False])
    assert [result.language for [result] in results] == ["ka", "it"]


def test_ctc_only_model_cannot_detect_the_language():
    with pytest.raises(BuzzError, match="Give --language"):
        create_fake_driver(has_decoder=False).detect_language(CLIPS)


@pytest.mark.parametrize("has_ctc", [True, False])
def test_word_timestamps_are_relative_to_the_recording(has_ctc):
    chunk = AudioChunk(10 * SAMPLE_RATE, make_speech("two words"))
    [[result]] = create_fake_driver(has_ctc=has_ctc).decode_chunks([chunk], ["ka"], [True])
    np.testing.assert_allclose(get_word_spans(result.segment.words), [(10, 10.24), (10.32, 10.72)], atol=0.06)


def test_forced_alignment_gives_a_wrong_word_low_confidence():
    [[correct, wrong]] = create_fake_driver().align_words([AudioChunk(0, CLIPS[2])], ["two kinds"], "ka")
    assert wrong.confidence < 0.1 < 0.9 < correct.confidence


def test_text_with_more_characters_than_frames_has_confidence_zero():
    [words] = create_fake_driver().align_words([AudioChunk(0, make_speech("a"))], ["far too long"], "ka")
    assert [word.confidence for word in words] == [0, 0, 0]


def test_ctc_hypothesis_has_its_log_probability():
    hypothesis = create_fake_driver().compute_ctc_hypothesis(CLIPS[1])
    assert hypothesis.text == "hello"
    assert -0.1 < hypothesis.ctc_score < 0


@pytest.mark.parametrize(("max_seconds", "expected_count"), [(1, 2), (1000, 30)])
def test_tuning_rescores_optional_clips_only_within_max_seconds(max_seconds, expected_count):
    result = tune_on_copies(create_fake_driver(), 30, required_count=2, max_seconds=max_seconds, clock=count().__next__)
    assert len(result.joint_texts) == expected_count


def test_tuning_keeps_the_head_of_a_ctc_only_model():
    assert tune_on_copies(create_fake_driver(has_decoder=False), 2).weights.head_proposes


def test_driver_does_not_import_torch():
    code = "import sys, buzzasr.inference.driver; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_confidences_are_calibrated_on_all_clips_and_apply_to_recognised_text():
    def mark_words(index, words):
        return [index % 4 != 0] * len(words)

    weights = tune_on_copies(create_fake_driver(), 120, required_count=2, max_seconds=0, mark_words=mark_words).weights
    driver = create_fake_driver(weights=weights)
    chunk = AudioChunk(0, CLIPS[1])
    [[result]] = driver.decode_chunks([chunk], ["ka"], [True])
    [aligned_words] = driver.align_words([chunk], [TEXTS[1]], "ka")
    assert result.segment.confidence == pytest.approx(0.75, abs=0.02)
    assert aligned_words[0].confidence > 0.9
