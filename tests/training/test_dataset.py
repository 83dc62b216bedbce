import pytest
from helpers import read_demo_rows, read_rows, write_corpus, write_rows

from buzzasr import BuzzError
from buzzasr.training.samplers import TextSampler


@pytest.fixture
def corpus_with_invalid_rows(tmp_path):
    """Three invalid rows, then 30 valid ones, and no dev split."""
    rows = read_demo_rows("train", 30)
    defects = [{"audio_filepath": "missing.wav"}, {"offset": 9000}, {"text": " "}]
    return write_rows(tmp_path / "corpus" / "train.jsonl", [*(rows[0] | defect for defect in defects), *rows]).parent


def test_rejected_rows_are_counted_and_listed(train_random_model, corpus_with_invalid_rows, tmp_path):
    summary = train_random_model(corpus=corpus_with_invalid_rows, max_lost=10)
    assert summary.data["left_out"] == {"missing audio": 1, "wrong duration": 1, "no transcript": 1}
    origins = [row["origin"].rpartition(", ")[2] for row in read_rows(tmp_path / "run" / "left-out.jsonl")]
    assert sorted(origins) == ["line 1", "line 2", "line 3"]


def test_more_rejected_rows_than_max_lost_are_refused(train_random_model, corpus_with_invalid_rows):
    with pytest.raises(BuzzError, match=r"3 of 33 rows.*--max-lost 10"):
        train_random_model(corpus=corpus_with_invalid_rows, max_lost=5)


def test_a_missing_dev_split_is_taken_from_train(train_random_model, corpus_with_invalid_rows, tmp_path):
    summary = train_random_model(corpus=corpus_with_invalid_rows, max_lost=10)
    assert len(read_rows(tmp_path / "run" / "made-dev.jsonl")) + summary.data["utterances"] == 30


def test_a_transcript_over_the_label_limit_is_rejected(train_random_model, tmp_path):
    rows = read_demo_rows("train", 30)
    long_row = rows[1] | {"text": "ა " * 500, "speaker": "other", "duration": 29}
    write_rows(write_corpus(tmp_path / "corpus") / "train.jsonl", [long_row, *rows])
    assert train_random_model(corpus=tmp_path / "corpus").data["left_out"] == {"label too long": 1}


def test_training_text_excludes_held_out_sentences(train_random_model, tmp_path, monkeypatch):
    sampled_lines = []

    def create_text_sampler(lines, *arguments):
        sampled_lines.extend(line for line, _ in lines)
        return TextSampler(lines, *arguments)

    monkeypatch.setattr("buzzasr.training.trainer_setup.TextSampler", create_text_sampler)
    held_out = [read_demo_rows(split, 1)[0]["text"] for split in ("dev", "test")]
    (tmp_path / "text.txt").write_text("\n".join([*held_out, "ახალი, სიტყვა.", "english"]), "utf-8")
    train_random_model(text=tmp_path / "text.txt")
    assert sampled_lines == ["ახალი სიტყვა"]
