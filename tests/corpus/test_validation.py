import numpy as np
import pytest
from audio_builders import encode_chirp, encode_wav, generate_chirp, measure_start
from helpers import create_tone, write_rows, write_wav

from buzzasr import BuzzError
from buzzasr.corpus.leakage import DUPLICATE, SHARED_AUDIO, find_duplicate_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.validation import CorpusValidator, RowCounts, check_rejected_rows, iterate_usable_clips


def load_spans(directory, name, spans):
    rows = [
        {"audio_filepath": name, "offset": offset, "duration": duration, "text": f"row {'a' * index}"}
        for index, (offset, duration) in enumerate(spans)
    ]
    return load_corpus(write_rows(directory / "train.jsonl", rows), "eng")


def validate_train(corpus):
    validator = CorpusValidator(corpus)
    clips = list(validator.iterate_clips("train"))
    # A chirp is at its peak level for long enough to count as clipped.
    return clips, [problem for problem in validator.problems if problem.kind != "clipped audio"]


def test_a_row_with_a_short_gap_is_kept_and_reported(tmp_path):
    (tmp_path / "a.mkv").write_bytes(encode_chirp("mkv-aac", 12, gap=(4, 5)))
    clips, problems = validate_train(load_spans(tmp_path, "a.mkv", [(0, 3), (3, 4)]))
    assert len(clips) == 2
    assert [(problem.kind, problem.left_out) for problem in problems] == [("damaged audio", False)]
    assert "a.mkv has 1.00 s of missing or damaged audio (4.02 to 5.02 s)" in problems[0].detail


@pytest.mark.parametrize("span", [(3.5, 4), (5, 1)])
def test_a_row_that_is_mostly_gap_is_left_out(tmp_path, span):
    (tmp_path / "a.mkv").write_bytes(encode_chirp("mkv-aac", 12, gap=(4, 8)))
    clips, problems = validate_train(load_spans(tmp_path, "a.mkv", [span]))
    assert clips == []
    assert [(problem.kind, problem.left_out) for problem in problems] == [("damaged audio", True)]


def test_evaluation_reports_the_gap_of_a_row_that_it_uses(tmp_path):
    (tmp_path / "a.mkv").write_bytes(encode_chirp("mkv-aac", 12, gap=(4, 5)))
    problems = []
    assert len(list(iterate_usable_clips(load_spans(tmp_path, "a.mkv", [(3, 4)]).splits["train"], problems, ""))) == 1
    assert [problem.kind for problem in problems] == ["damaged audio"]


@pytest.mark.parametrize("name", ["mp3-vbr", "ogg-opus", "aiff"])
def test_shuffled_rows_of_one_recording_get_their_own_audio(tmp_path, name):
    (tmp_path / "a.bin").write_bytes(encode_chirp(name, 12))
    offsets = [9, 0, 7.5, 3, 10.25, 0.5]
    clips, _ = validate_train(load_spans(tmp_path, "a.bin", [(offset, 1) for offset in offsets]))
    assert [measure_start(samples) for _, samples in clips] == pytest.approx(offsets, abs=0.002)


def test_only_files_with_identical_bytes_are_duplicates(tmp_path):
    samples = generate_chirp(2)
    (tmp_path / "a.wav").write_bytes(encode_wav(samples))
    (tmp_path / "copy.wav").write_bytes(encode_wav(samples))
    (tmp_path / "edited.wav").write_bytes(encode_wav(np.append(samples[:-1], np.float32(0.25))))
    rows = [{"audio_filepath": f"{name}.wav", "text": "same"} for name in ("a", "edited", "copy")]
    corpus = load_corpus(write_rows(tmp_path / "train.jsonl", rows), "eng")
    assert [utterance.audio.name for utterance in find_duplicate_audio(corpus.splits)] == ["copy.wav"]


@pytest.mark.parametrize(
    ("second_row", "expected"),
    [
        ({"text": "we crossed at dawn"}, [("conflicting transcripts", True)] * 2),
        ({"text": "The river was high!"}, [("duplicate", False)]),
        ({"text": "the river", "duration": 1}, [("duplicate", False)]),
    ],
)
def test_different_words_for_the_same_span_are_left_out(tmp_path, second_row, expected):
    (tmp_path / "a.wav").write_bytes(encode_wav(generate_chirp(3)))
    row = {"audio_filepath": "a.wav", "offset": 0.5, "duration": 2, "text": "the river was high"}
    _, problems = validate_train(load_corpus(write_rows(tmp_path / "train.jsonl", [row, row | second_row]), "eng"))
    assert [(problem.kind, problem.left_out) for problem in problems] == expected


@pytest.mark.parametrize(
    ("fields", "expected_kind"),
    [
        ({"audio_filepath": "missing.wav"}, "missing audio"),
        ({"audio_filepath": "broken.wav"}, "broken audio"),
        ({"audio_filepath": "short.wav"}, "empty audio"),
        ({"audio_filepath": "silent.wav"}, "silent audio"),
        ({"duration": 9}, "wrong duration"),
    ],
)
def test_unusable_audio_is_reported_with_its_line(tmp_path, fields, expected_kind):
    for name, samples in {"valid": create_tone(3), "short": create_tone(0.05), "silent": np.zeros(16_000)}.items():
        write_wav(tmp_path / f"{name}.wav", samples)
    (tmp_path / "broken.wav").write_text("no")
    row = {"audio_filepath": "valid.wav", "text": "a"}
    manifest = write_rows(tmp_path / "train.jsonl", [row, row | fields])
    problems = []
    clips = iterate_usable_clips(load_corpus(manifest, "kat").splits["train"], problems, "")
    assert [len(samples) for _, samples in clips] == [48_000]
    assert [(problem.kind, problem.origin) for problem in problems] == [(expected_kind, f"{manifest}, line 2")]


VALID_ROW = {"audio_filepath": "a.wav", "text": "one"}


def validate_rows(directory, train, test=(), **options):
    """Return a validator that has iterated over train and test. Only a.wav exists."""
    write_wav(directory / "a.wav", create_tone(1))
    write_rows(directory / "train.jsonl", train)
    write_rows(directory / "test.jsonl", test)
    validator = CorpusValidator(load_corpus(directory, "eng"), **options)
    for split in ("train", "test"):
        list(validator.iterate_clips(split))
    return validator


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        pytest.param({"audio_filepath": "b.wav", "text": "two"}, RowCounts(2, 1), id="missing audio"),
        pytest.param({"audio_filepath": "b.wav", "text": "[noise]"}, RowCounts(1, 0), id="no speech"),
        pytest.param({"audio_filepath": "b.wav", "text": "two", "_skipme": 1}, RowCounts(1, 0), id="excluded"),
        pytest.param(VALID_ROW, RowCounts(2, 0), id="duplicate"),
    ],
)
def test_only_a_row_whose_speech_is_lost_counts_as_rejected(tmp_path, row, expected):
    assert validate_rows(tmp_path, [VALID_ROW, row], rejected_kinds=[DUPLICATE]).count_rows() == expected


def test_test_rows_are_counted_only_on_request(tmp_path):
    validator = validate_rows(tmp_path, [VALID_ROW], [{"audio_filepath": "b.wav", "text": "two"}])
    assert validator.count_rows() == RowCounts(total=1, rejected=0)
    assert validator.count_rows(["train", "test"]) == RowCounts(total=2, rejected=1)


@pytest.mark.parametrize(("kept_kinds", "expected_count"), [([], 1), ([SHARED_AUDIO], 0)])
def test_a_training_row_with_held_out_audio_is_rejected_unless_its_kind_is_kept(tmp_path, kept_kinds, expected_count):
    validator = validate_rows(tmp_path, [VALID_ROW], [VALID_ROW | {"text": "two"}], kept_kinds=kept_kinds)
    assert validator.count_rows().rejected == expected_count


@pytest.mark.parametrize("counts", [RowCounts(total=100, rejected=7), RowCounts(total=0, rejected=0)])
def test_rejected_rows_up_to_max_lost_are_accepted(counts):
    check_rejected_rows(counts, max_lost=7)


def test_rejected_rows_over_max_lost_are_an_error_that_names_a_sufficient_limit():
    with pytest.raises(BuzzError, match=r"3 of 45 rows \(6\.7%\) .* --max-lost 7"):
        check_rejected_rows(RowCounts(total=45, rejected=3), max_lost=5)
