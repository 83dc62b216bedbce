import gzip
import json

import numpy as np
import pytest
from corpus_helpers import list_exclusions, read_spans, read_utterances, write_files
from helpers import create_tone, write_rows, write_wav

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.validation import load_samples


def write_cuts(directory, cuts):
    recording = {"id": "r", "duration": 10, "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
    rows = [
        {"type": "MonoCut", "start": start, "duration": 3, "recording": recording, "supervisions": supervisions}
        for start, supervisions in cuts
    ]
    write_rows(directory / "cuts.jsonl", rows)
    return write_files(directory, {"a.wav": ""})


def test_a_lhotse_supervision_in_two_cuts_is_read_once_and_whole(tmp_path):
    supervision = {"duration": 2, "text": "one"}
    write_cuts(tmp_path, [(0, [supervision | {"start": 2.1}]), (3, [supervision | {"start": -0.9}])])
    assert read_spans(tmp_path) == [("a.wav", 2.1, 2, "one")]


def test_a_null_lhotse_start_is_zero(tmp_path):
    write_cuts(tmp_path, [(None, [{"start": None, "duration": 2, "text": "one"}])])
    assert read_spans(tmp_path) == [("a.wav", 0, 2, "one")]


def test_overlapping_lhotse_supervisions_are_left_out(tmp_path):
    write_cuts(tmp_path, [(start, [{"start": 0, "duration": 2, "text": f"at {start}"}]) for start in (0, 6, 1)])
    rows = load_corpus(tmp_path, "eng").splits["train"]
    assert [row.fault and row.fault[0] for row in rows] == ["overlapping speech", None, "overlapping speech"]


@pytest.mark.parametrize("start", [-1, 9])
def test_a_lhotse_supervision_beyond_its_recording_is_excluded(tmp_path, start):
    write_cuts(tmp_path, [(0, [{"start": start, "duration": 2, "text": "one"}])])
    assert list_exclusions(tmp_path) == ["truncated supervision"]


def test_a_lhotse_supervision_that_overlaps_a_truncated_one_is_excluded(tmp_path):
    spans = [(-1, 2), (0.5, 1), (2, 1)]
    write_cuts(tmp_path, [(0, [{"start": start, "duration": duration, "text": "one"} for start, duration in spans])])
    assert list_exclusions(tmp_path) == ["truncated supervision", "overlapping speech"]


def test_a_lhotse_cut_without_supervisions_is_excluded(tmp_path):
    assert list_exclusions(write_cuts(tmp_path, [(0, [])])) == ["not transcribed"]


SUPERVISION = {"id": "s", "recording_id": "r", "start": 0.5, "duration": 1, "channel": 1, "text": "one", "speaker": "x"}


@pytest.fixture
def cut(tmp_path):
    """A cut of a stereo recording whose first channel is silent."""
    path = write_wav(tmp_path / "a.wav", np.stack([np.zeros(64_000), create_tone(4)], axis=1))
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": str(path)}]}
    return {
        "id": "c",
        "type": "MonoCut",
        "start": 2,
        "duration": 2,
        "channel": 1,
        "recording": recording,
        "supervisions": [SUPERVISION],
    }


def test_a_supervision_is_relative_to_its_cut(tmp_path, cut):
    (tmp_path / "cuts_train.jsonl.gz").write_bytes(gzip.compress(json.dumps(cut).encode()))
    [row] = read_utterances(tmp_path / "cuts_train.jsonl.gz")
    assert (row.text, row.offset, row.duration, row.speaker) == ("one", 2.5, 1, "x")


def test_a_supervision_selects_its_channel(tmp_path, cut):
    [row] = read_utterances(write_rows(tmp_path / "cuts.jsonl", [cut]))
    assert load_samples(row).max() == pytest.approx(0.3, abs=0.01)


def test_supervisions_are_read_with_the_recordings_beside_them(tmp_path, cut):
    write_rows(tmp_path / "pair" / "recordings_train.jsonl", [cut["recording"]])
    (tmp_path / "pair" / "supervisions_train.jsonl").write_text(json.dumps(SUPERVISION))
    [row] = read_utterances(tmp_path / "pair")
    assert (row.text, row.offset, row.duration, row.speaker) == ("one", 0.5, 1, "x")


def test_an_audio_source_that_is_a_command_is_refused(tmp_path, cut):
    cut["recording"]["sources"][0]["type"] = "command"
    (tmp_path / "cuts.json").write_text(json.dumps([cut], indent=1))
    with pytest.raises(BuzzError, match="item 1: its audio is of the type command"):
        read_utterances(tmp_path / "cuts.json")
