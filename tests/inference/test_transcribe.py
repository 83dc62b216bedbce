import io
import sys
from functools import cache
from itertools import pairwise

import av
import numpy as np
import pympi
import pytest
from fake_backend import make_speech
from helpers import compute_cer, join_clips, read_demo_clips, read_demo_rows, write_wav

from buzzasr import BuzzError, transcribe
from buzzasr.inference.driver import DecodingDriver
from buzzasr.training.augmentation import generate_non_speech

CLIPS = read_demo_clips("test", 16)
REFERENCES = [row["text"] for row in read_demo_rows("test", 16)]
RECORDING, SPANS = join_clips(CLIPS, 1)
STORY_TEXTS = ["the first sentence", "and another"]


@pytest.fixture(scope="module")
def clip_hypotheses(trained_run_directory):
    transcripts = DecodingDriver.load(trained_run_directory).transcribe_clips(CLIPS, ["ka"] * len(CLIPS))
    return [transcript.text for transcript in transcripts]


@pytest.fixture(scope="module")
def transcribe_long_recording(trained_run_directory, tmp_path_factory):
    path = write_wav(tmp_path_factory.mktemp("audio") / "long.wav", RECORDING)
    return cache(lambda device: transcribe(trained_run_directory, path, device=device)[0])


@pytest.fixture
def long_result(transcribe_long_recording, device):
    return transcribe_long_recording(device)


def list_words(result):
    return [word for segment in result.segments for word in segment.words]


def test_a_long_recording_gives_the_text_of_its_clips(long_result, clip_hypotheses):
    assert compute_cer([" ".join(clip_hypotheses)], [long_result.text]) < 8


def test_the_words_concatenate_to_the_text(long_result):
    assert " ".join(word.text for word in list_words(long_result)) == long_result.text


def test_word_timestamps_do_not_overlap(long_result):
    assert all(word.start < word.end <= following.start for word, following in pairwise(list_words(long_result)))


def test_each_word_lies_within_its_clip(long_result, clip_hypotheses):
    span_texts = [
        " ".join(word.text for word in list_words(long_result) if start - 0.2 < word.start and word.end < end + 0.2)
        for start, end in SPANS
    ]
    assert compute_cer(clip_hypotheses, span_texts) < 10


def test_recognized_words_have_high_confidence(long_result):
    assert 0.5 < np.mean([word.confidence for word in list_words(long_result)]) < 1


def test_the_duration_is_that_of_the_recording(long_result):
    assert long_result.duration == pytest.approx(SPANS[-1][1], abs=0.01)


def test_quiet_speech_is_recognized(trained_run_directory, tmp_path):
    paths = [write_wav(tmp_path / "loud.wav", CLIPS[0]), write_wav(tmp_path / "quiet.wav", CLIPS[1] / 30)]
    assert compute_cer(REFERENCES[:2], [result.text for result in transcribe(trained_run_directory, paths)]) < 35


@pytest.mark.parametrize("samples", [CLIPS[0][:0], generate_non_speech(80_000, 4)], ids=["empty", "hum"])
def test_audio_without_speech_gets_an_empty_transcript(fake_model_directory, tmp_path, samples):
    [result] = transcribe(fake_model_directory, write_wav(tmp_path / "a.wav", samples), format="srt", out=tmp_path)
    assert result.error is None
    assert result.text == ""
    assert (tmp_path / "a.srt").is_file()


def test_unreadable_files_do_not_stop_or_reorder_the_others(fake_model_directory, fake_vad, tmp_path):
    paths = [tmp_path / name for name in ("missing.wav", "first.wav", "corrupt.mp3", "second.wav")]
    write_wav(paths[1], make_speech("first"))
    paths[2].write_text("not audio")
    write_wav(paths[3], make_speech("second"))
    results = transcribe(fake_model_directory, paths, format="srt", out=tmp_path / "out")
    assert [result.file for result in results] == list(map(str, paths))
    assert [result.text for result in results] == ["", "first", "", "second"]
    assert "missing.wav cannot be read" in results[0].error
    assert "corrupt.mp3 cannot be decoded" in results[2].error
    assert {path.stem for path in (tmp_path / "out").glob("*.srt")} == {"first", "second"}


def test_a_video_on_standard_input_is_timed_from_its_first_frame(fake_model_directory, fake_vad, monkeypatch):
    video = io.BytesIO()
    with av.open(video, "w", "matroska") as container:
        video_stream = container.add_stream("mpeg4", 5)
        audio_stream = container.add_stream("flac", 16_000, layout="mono")
        video_frame = av.VideoFrame(video_stream.width, video_stream.height)
        container.mux(video_stream.encode(video_frame) + video_stream.encode(None))
        audio_frame = av.AudioFrame.from_ndarray((make_speech("a video")[None] * 32767).astype(np.int16), layout="mono")
        audio_frame.sample_rate = 16_000
        audio_frame.pts = 3 * 16_000
        container.mux(audio_stream.encode(audio_frame) + audio_stream.encode(None))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(video.getvalue())))
    [result] = transcribe(fake_model_directory, "-")
    assert result.text == "a video"
    assert result.segments[0].start == pytest.approx(3, abs=0.1)


def test_each_media_file_of_a_directory_gets_its_own_output_once(fake_model_directory, fake_vad, tmp_path):
    (tmp_path / "in" / "nested").mkdir(parents=True)
    for name in ("a.wav", "a.MP3", "nested/a.b.wav", "._a.wav", "notes.txt"):
        write_wav(tmp_path / "in" / name, make_speech("text"))
    options = {"audio": tmp_path / "in", "format": "txt", "out": tmp_path / "out"}
    transcribe(fake_model_directory, **options)
    outputs = {
        path.relative_to(tmp_path / "out").as_posix(): path.read_text("utf-8") for path in tmp_path.glob("out/**/*.txt")
    }
    assert outputs == dict.fromkeys(["a.wav.txt", "a.MP3.txt", "nested/a.b.txt"], "text\n")
    assert all(result.skipped for result in transcribe(fake_model_directory, **options))


@pytest.fixture
def story_path(tmp_path):
    """An ELAN document with a stale media link and a time origin. Its first annotation has no speech."""
    recording, spans = join_clips(list(map(make_speech, STORY_TEXTS)), 1)
    write_wav(tmp_path / "story one.wav", recording)
    document = pympi.Elan.Eaf()
    document.add_linked_file("file:///C:/Field/story%20one.wav", mimetype="audio/x-wav", time_origin="200")
    document.add_annotation("default", 0, 500, "original")
    for start, end in spans:
        document.add_annotation("default", round(1000 * start) - 200, round(1000 * end) - 200, "original")
    document.to_file(tmp_path / "story.eaf")
    return tmp_path / "story.eaf"


def test_the_intervals_of_a_tier_are_transcribed_into_a_copy(fake_model_directory, fake_vad, story_path, tmp_path):
    original_content = story_path.read_bytes()
    annotations = pympi.Elan.Eaf(story_path).get_annotation_data_for_tier("default")
    transcribe(fake_model_directory, story_path, format="eaf", tier="default", out=tmp_path / "out")
    copy = pympi.Elan.Eaf(tmp_path / "out" / "story.eaf")
    expected = [(start, end, text) for (start, end, _), text in zip(annotations, ["", *STORY_TEXTS], strict=True)]
    assert copy.get_annotation_data_for_tier("buzzasr") == expected
    assert copy.get_annotation_data_for_tier("default") == annotations
    assert story_path.read_bytes() == original_content


def test_an_unknown_tier_is_an_error_that_lists_the_tiers(fake_model_directory, story_path):
    [result] = transcribe(fake_model_directory, story_path, format="eaf", tier="other")
    assert "Give one of: default" in result.error


def test_an_input_document_is_never_overwritten(fake_model_directory, story_path):
    original_content = story_path.read_bytes()
    options = {"format": "eaf", "tier": "default", "out": story_path.parent, "overwrite": True}
    with pytest.raises(BuzzError, match="one of the inputs"):
        transcribe(fake_model_directory, story_path, **options)
    assert story_path.read_bytes() == original_content
