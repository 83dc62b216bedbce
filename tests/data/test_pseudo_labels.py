import math

import pytest
from fake_backend import create_fake_driver
from helpers import join_clips, read_demo_clips, write_wav

from buzzasr import BuzzError
from buzzasr.corpus.audio_search import AudioSearchIndex
from buzzasr.corpus.types import Corpus, Span, Utterance
from buzzasr.data import pseudo_labels
from buzzasr.data.pseudo_labels import (
    PseudoLabel,
    PseudoLabeler,
    list_recordings,
    read_labels,
    select_labels,
    select_unlabeled_audio,
)

CLIPS = read_demo_clips("test", 10)


@pytest.fixture
def files(tmp_path):
    """Two recordings of five sentences each."""
    recordings = [join_clips(clips, 1)[0] for clips in (CLIPS[:5], CLIPS[5:])]
    return [(index, write_wav(tmp_path / f"{index}.wav", samples)) for index, samples in enumerate(recordings)]


def label_files(files, directory, texts=("some text",), held_out=(), deadline=math.inf):
    teachers = [create_fake_driver(recognize=lambda _, text=text: text) for text in texts]
    PseudoLabeler(teachers, "kat", AudioSearchIndex(held_out)).label_recordings(files, directory, deadline)
    return read_labels(directory)


def create_label(text, confidence, offset=0.0):
    return PseudoLabel(0, offset, 2.0, text, confidence, False)


def test_each_sentence_of_each_recording_gets_a_label(files, tmp_path):
    labels = label_files(files, tmp_path / "labels")
    assert [(label.file_index, label.text) for label in labels] == [(0, "some text")] * 5 + [(1, "some text")] * 5


def test_held_out_speech_inside_a_recording_gets_no_label(files, tmp_path):
    label = label_files(files, tmp_path / "labels", held_out=[CLIPS[7]])[7]
    assert label.is_held_out
    assert not label.text


def test_labelling_continues_where_it_stopped(files, tmp_path):
    assert len(label_files(files, tmp_path / "labels", deadline=0)) == 8
    assert label_files(files, tmp_path / "labels") == label_files(files, tmp_path / "whole")


def test_labelling_stops_at_the_limit_of_hours(files, tmp_path, monkeypatch):
    monkeypatch.setattr(pseudo_labels, "MAX_HOURS_PER_ROUND", 1 / 3600)
    assert len(label_files(files, tmp_path / "labels")) == 8


def test_a_second_teacher_that_disagrees_lowers_the_confidence(files, tmp_path):
    agreed = label_files(files[:1], tmp_path / "agreed", ("abcd", "abcd"))[0]
    disputed = label_files(files[:1], tmp_path / "disputed", ("abcd", "abxy"))[0]
    assert disputed.confidence == pytest.approx(agreed.confidence / 2)


def test_an_unreadable_recording_is_skipped_with_a_warning(files, tmp_path, get_log_text):
    files[0][1].write_text("no audio")
    assert len(label_files(files, tmp_path / "labels")) == 5
    assert "0.wav" in get_log_text()


def test_the_most_confident_labels_are_selected():
    labels = [create_label("some text", confidence, offset) for offset, confidence in enumerate([0.5, 0.9, 0.1, 0.7])]
    assert select_labels(labels, 0.5) == [labels[1], labels[3]]


@pytest.mark.parametrize("text", ["", "a", "loop " * 20])
def test_a_label_of_implausible_length_is_not_selected(text):
    labels = [create_label("some text", 0.5)] * 3
    assert select_labels([*labels, create_label(text, 1.0)], 1) == labels


def test_a_recording_that_is_named_twice_is_listed_once(files, tmp_path):
    assert list_recordings([tmp_path, files[0][1]]) == [path for _, path in files]


def test_a_named_file_that_is_not_audio_is_an_error(tmp_path):
    (tmp_path / "train.jsonl").write_text("{}")
    with pytest.raises(BuzzError, match=r"train\.jsonl"):
        list_recordings(tmp_path / "train.jsonl")


def test_a_missing_recording_is_an_error(tmp_path):
    with pytest.raises(BuzzError, match=r"absent\.wav does not exist"):
        list_recordings(tmp_path / "absent.wav")


def test_only_the_given_spans_of_a_recording_are_labelled(files, tmp_path):
    sentences = join_clips(CLIPS[:5], 1)[1]
    spans = {files[0][1]: [Span(*sentences[1]), Span(*sentences[3])]}
    teachers = [create_fake_driver(recognize=lambda _: "some text")]
    PseudoLabeler(teachers, "kat", AudioSearchIndex([]), spans).label_recordings(files[:1], tmp_path / "out", math.inf)
    offsets = [label.offset for label in read_labels(tmp_path / "out")]
    assert offsets == pytest.approx([sentences[1][0], sentences[3][0]], abs=0.3)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_partly_corrected_recording_is_labelled_only_where_its_text_is_unchecked(files, is_named):
    path = files[0][1]
    other_path = path.with_name("other.wav")
    train = [Utterance(path, "text", "kat", "a", "a", 10, 0)]
    corpus = Corpus({"train": train}, {}, unlabeled=[Utterance(path, "", "kat", "a", "a", 6, 10)])
    paths, spans = select_unlabeled_audio(corpus, [path, other_path] if is_named else [other_path])
    assert paths == [other_path, path]
    assert spans == {path: [Span(10, 16)]}
