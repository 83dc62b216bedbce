from itertools import pairwise

import av
import pysubs2
import pytest
from helpers import join_clips, read_demo_clips, read_demo_rows, read_rows, write_corpus, write_rows, write_wav

import buzzasr
from buzzasr.corpus.loading import load_corpus

CLIPS = read_demo_clips("test", 16)
REFERENCES = [row["text"] for row in read_demo_rows("test", 16)]
RECORDING, SPANS = join_clips(CLIPS, 0.5)


def align_text(model, directory, text, **options):
    (directory / "talk.txt").write_text(text, "utf-8")
    audio_path = write_wav(directory / "talk.wav", RECORDING)
    buzzasr.data.align(model, audio_path, directory / "talk.txt", out=directory / "out", **options)
    return read_rows(directory / "out" / "train.jsonl"), read_rows(directory / "out" / "left-out.jsonl")


def test_each_line_becomes_a_clip_that_ends_in_its_pauses(trained_run_directory, tmp_path):
    rows, rejected_rows = align_text(trained_run_directory, tmp_path, "\n".join(REFERENCES))
    assert [row["text"] for row in rows] == REFERENCES
    assert rejected_rows == []
    for row, (start, end) in zip(rows, SPANS, strict=True):
        assert start - 0.6 < row["offset"] < start + 0.15
        assert end - 0.3 < row["offset"] + row["duration"] < end + 0.6


def test_a_gap_is_reported_and_does_not_shift_later_rows(trained_run_directory, tmp_path, get_log_text):
    gap_start = SPANS[1][1] + 0.05
    with av.open(tmp_path / "talk.mkv", "w") as container:
        stream = container.add_stream("pcm_f32le", 16_000, layout="mono")
        for start in range(0, round(SPANS[3][1] * 16_000), 800):
            frame = av.AudioFrame.from_ndarray(RECORDING[None, start : start + 800], "flt", "mono")
            frame.sample_rate = 16_000
            frame.pts = start + (3 * 16_000 if start > gap_start * 16_000 else 0)
            container.mux(stream.encode(frame))
    (tmp_path / "talk.txt").write_text("\n".join(REFERENCES[:4]), "utf-8")
    buzzasr.data.align(trained_run_directory, tmp_path / "talk.mkv", tmp_path / "talk.txt", out=tmp_path / "out")
    assert "3.00 s of missing or damaged audio" in get_log_text()
    assert read_rows(tmp_path / "out" / "train.jsonl")[-1]["offset"] == pytest.approx(SPANS[3][0] + 3, abs=0.6)


def test_speech_without_text_and_text_without_speech_are_rejected_and_listed(trained_run_directory, tmp_path):
    extra_text = "ზღვის ფსკერზე ჭრელი ჯოხი ჰქონდა ჟირაფს"
    lines = [*REFERENCES[:4], *REFERENCES[6:11], extra_text, *REFERENCES[11:]]
    rows, rejected_rows = align_text(trained_run_directory, tmp_path, "\n".join(lines))
    for row in rows:
        expected_texts = [
            text
            for text, (start, end) in zip(REFERENCES, SPANS, strict=True)
            if row["offset"] < (start + end) / 2 < row["offset"] + row["duration"]
        ]
        assert row["text"] == " ".join(expected_texts)
    assert len(rows) >= 9
    assert "ჟირაფს" in str(rejected_rows)
    assert len(rejected_rows) >= 2
    assert all(0 <= row["start"] < row["end"] for row in rejected_rows)
    assert any("ჟირაფს" in row["text"] for row in rejected_rows)

    directory = tmp_path / "out" / "transcripts"
    [result] = read_rows(directory / "talk.jsonl")
    words = [word for segment in result["segments"] for word in segment["words"]]
    assert [word["text"] for word in words] == " ".join(lines).split()
    assert all(word["start"] < word["end"] <= following["start"] for word, following in pairwise(words))
    assert " ".join(cue.plaintext for cue in pysubs2.load(directory / "talk.srt")).split() == " ".join(lines).split()
    for corpus in (directory / "talk.eaf", directory.parent):
        assert [row.text for row in load_corpus(corpus, "kat").splits["train"]] == [row["text"] for row in rows]


def test_keep_doubtful_keeps_a_sentence_that_differs_from_the_hypothesis(trained_run_directory, tmp_path, get_log_text):
    lines = [*REFERENCES[:5], "ზღვის ფსკერზე ჭრელი ჯოხი", *REFERENCES[6:]]
    rows, rejected_rows = align_text(
        trained_run_directory, tmp_path, "\n".join(lines), keep_doubtful=True, format="vtt"
    )
    assert " ".join(row["text"] for row in rows) == " ".join(lines)
    assert not any(row["text"] for row in rejected_rows)
    assert "kept (doubtful stretch)" in get_log_text()
    assert "unchecked" not in (tmp_path / "out" / "transcripts" / "talk.vtt").read_text("utf-8")


def test_an_unrelated_transcript_is_rejected(trained_run_directory, tmp_path):
    with pytest.raises(buzzasr.BuzzError, match="belong together"):
        align_text(trained_run_directory, tmp_path, "Quite another story, which nobody told here. " * 8)
    assert not (tmp_path / "out").exists()


def test_a_row_over_30_seconds_is_split_for_training(trained_run_directory, train_random_model, tmp_path):
    row = {"audio_filepath": str(write_wav(tmp_path / "talk.wav", RECORDING)), "text": " ".join(REFERENCES)}
    write_rows(write_corpus(tmp_path / "corpus", test=0) / "train.jsonl", [row])
    summary = train_random_model(
        {"max_steps": 1}, corpus=tmp_path / "corpus", base=trained_run_directory, recipe="simple"
    )
    assert summary.data["utterances"] > 1
    assert summary.data["hours"] * 3600 == pytest.approx(SPANS[-1][1], abs=2)
