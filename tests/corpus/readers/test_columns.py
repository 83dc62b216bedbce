"""A column means the same in CSV, xlsx, JSON, JSON Lines and parquet."""

import csv
import json

import numpy as np
import pyarrow as pa
import pytest
from corpus_helpers import read_texts, read_utterances
from helpers import create_tone, write_rows, write_wav
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import parquet

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.readers import records as records_module
from buzzasr.corpus.validation import load_samples

FORMATS = ["csv", "xlsx", "json", "jsonl", "parquet"]
parametrize_formats = pytest.mark.parametrize("suffix", FORMATS)


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = [list(records[0]), *(list(record.values()) for record in records)]
    match path.suffix:
        case ".csv":
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(table)
        case ".xlsx":
            workbook = Workbook()
            for row in table:
                workbook.active.append(row)
            workbook.save(path)
        case ".json":
            path.write_text(json.dumps(records), "utf-8")
        case ".jsonl":
            write_rows(path, records)
        case ".parquet":
            parquet.write_table(pa.Table.from_pylist(records), path)
    return path


def create_embedded_audio(directory, seconds):
    return {"bytes": write_wav(directory / "temporary.wav", create_tone(seconds)).read_bytes(), "path": "a.wav"}


def format_clock(milliseconds):
    return f"00:{milliseconds // 60_000:02}:{milliseconds % 60_000 / 1000:06.3f}"


TIME_COLUMNS = [
    lambda start, end: {"start": start / 1000, "end": end / 1000},
    lambda start, end: {"offset": start / 1000, "duration": (end - start) / 1000},
    lambda start, end: {"onset": start / 1000, "offset": end / 1000},
    lambda start, end: {"offset": end / 1000, "duration": (end - start) / 1000, "onset": start / 1000},
    lambda start, end: {"start_ms": start, "duration_ms": end - start},
    lambda start, end: {"segment_start_time": start / 1000, "segment_end_time": end / 1000},
    lambda start, end: {"start_ts": start / 1000, "end_ts": end / 1000},
    lambda start, end: {"tmin": start / 1000, "tmax": end / 1000},
    lambda start, end: {"Begin Time - ss.msec": start / 1000, "End Time - ss.msec": end / 1000},
    lambda start, end: {"Begin Time - msec": start, "End Time - msec": end},
    lambda start, end: {"Begin Time - hh:mm:ss.ms": format_clock(start), "End Time - hh:mm:ss.ms": format_clock(end)},
]
SPLIT_CELLS = {None: "train", "train": "train", "Validation": "dev", "dev": "dev", "TEST": "test", "unassigned": None}
LANGUAGE_CELLS = {None: "kat", "ka": "kat", "Armenian": "hye", "am_et": "amh", "x-mine": "x-mine"}
TEXT_CELLS = {"ერთი, ორი": "ერთი, ორი", '"a" b': '"a" b', "NA": "NA", "007": "007", "a\nb": "a b", "a [noise]": "a"}


@parametrize_formats
@settings(max_examples=25)
@given(
    rows=st.lists(
        st.tuples(
            st.integers(0, 99_999),
            st.integers(1, 30_000),
            st.sampled_from(list(TEXT_CELLS)),
            st.sampled_from(list(SPLIT_CELLS)),
            st.sampled_from(list(LANGUAGE_CELLS)),
            st.sampled_from([None, "Ana", "7"]),
            st.sampled_from([None, 1, 2]),
        ),
        min_size=1,
        max_size=5,
        unique_by=lambda row: row[0],
    ),
    audio_name=st.sampled_from(["audio_filepath", "file_name", "Path", "audio"]),
    text_name=st.sampled_from(["text", "Sentence", "transcription"]),
    create_times=st.sampled_from(TIME_COLUMNS),
    random=st.randoms(use_true_random=False),
)
def test_every_column_maps_to_its_field_in_every_format(
    tmp_path_factory, suffix, rows, audio_name, text_name, create_times, random
):
    directory = tmp_path_factory.mktemp("mapping")
    records = []
    expected = {"train": [], "dev": [], "test": [], None: []}
    for start, length, text, split, language, speaker, channel in rows:
        record = {audio_name: "a.wav", text_name: text, "split": split, "lang": language, "Speaker ID": speaker}
        records.append(record | {"audio_channel": channel, "note": "x"} | create_times(start, start + length))
        row = (TEXT_CELLS[text], start / 1000, length / 1000, LANGUAGE_CELLS[language], speaker, channel)
        expected[SPLIT_CELLS[split]].append(row)
    names = random.sample(list(records[0]), len(records[0]))
    write_records(directory / f"data.{suffix}", [{name: record[name] for name in names} for record in records])

    corpus = load_corpus(directory, "kat")

    assert len(corpus.excluded) == len(expected.pop(None))
    assert {
        split: [(row.text, row.offset, row.duration, row.language, row.speaker, row.channel) for row in utterances]
        for split, utterances in corpus.splits.items()
    } == expected


@parametrize_formats
def test_different_texts_on_identical_audio_name_the_unused_columns(tmp_path, suffix):
    records = [{"file": "a.wav", "von": index, "bis": index + 1, "text": f"part {index}"} for index in range(3)]
    with pytest.raises(BuzzError, match=r"different texts on identical audio.*not used: von, bis"):
        read_utterances(write_records(tmp_path / f"data.{suffix}", records))


@pytest.mark.parametrize("times", [("start", "finish"), ("from", "end"), ("from", "duration")])
def test_one_recognised_time_column_is_not_enough(tmp_path, times):
    records = [{"file": "a.wav", times[0]: index, times[1]: index + 1, "text": f"part {index}"} for index in range(3)]
    with pytest.raises(BuzzError, match=r"not used: (finish|from)"):
        read_utterances(write_records(tmp_path / "data.csv", records))


def test_a_rare_conflict_leaves_out_only_its_rows(tmp_path):
    records = [{"file": f"{index % 49}.wav", "age": 30, "text": f"row {index}"} for index in range(50)]
    rows = read_utterances(write_records(tmp_path / "data.csv", records))
    assert [row.text for row in rows if row.fault] == ["row 0", "row 49"]


@parametrize_formats
def test_a_column_of_transcript_paths_is_read(tmp_path, suffix):
    (tmp_path / "txt").mkdir()
    (tmp_path / "txt" / "1.txt").write_text("one\r\ntwo\r\n", "utf-8-sig")
    (tmp_path / "txt" / "2.txt").write_text("three")
    cells = ["txt/1.txt", "C:\\corpus\\txt\\2.txt", "txt/3.txt", "open the file readme.txt"]
    records = [{"file": f"{index}.wav", "transcript": cell} for index, cell in enumerate(cells)]
    rows = read_utterances(write_records(tmp_path / f"data.{suffix}", records))
    assert [row.fault[0] if row.fault else row.text for row in rows] == [
        "one two",
        "three",
        "missing transcript",
        "open the file readme.txt",
    ]


def test_a_list_in_a_text_cell_is_refused(tmp_path):
    with pytest.raises(BuzzError, match=r"line 2: .*not a string"):
        read_utterances(write_records(tmp_path / "data.csv", [{"file": "a.wav", "text": '["one", "two"]'}]))


def test_a_column_of_annotation_files_is_refused(tmp_path):
    with pytest.raises(BuzzError, match=r"line 2: .* a\.TextGrid, which is not plain text"):
        read_utterances(write_records(tmp_path / "data.csv", [{"file": "a.wav", "text": "a.TextGrid"}]))


@parametrize_formats
def test_a_single_unknown_language_name_keeps_the_requested_language(tmp_path, suffix, get_log_text):
    records = [{"file": "a.wav", "text": "a", "language": "Village Georgian"}]
    assert read_utterances(write_records(tmp_path / f"data.{suffix}", records))[0].language == "kat"
    assert "'Village Georgian' is not a known language" in get_log_text()


@parametrize_formats
def test_an_unknown_language_name_among_others_is_refused(tmp_path, suffix):
    records = [{"file": f"{name}.wav", "text": "a", "language": name} for name in ("Georgian", "Armenain")]
    with pytest.raises(BuzzError, match=r"'Armenain' is not a known language.*Armenian"):
        read_utterances(write_records(tmp_path / f"data.{suffix}", records))


def test_the_requested_language_needs_no_iso_code(tmp_path):
    records = [{"file": f"{name}.wav", "text": "a", "language": name} for name in ("Our Speech", "ka")]
    rows = load_corpus(write_records(tmp_path / "data.csv", records), "x-our-speech").splits["train"]
    assert [row.language for row in rows] == ["x-our-speech", "kat"]


@pytest.mark.parametrize(("locales", "expected"), [(["hy-AM"], ["hyw"]), (["hy-AM", "ka"], ["hye", "kat"])])
def test_a_locale_counts_only_if_the_corpus_has_several(tmp_path, locales, expected):
    records = [{"file": f"{locale}.wav", "text": "a", "locale": locale} for locale in locales]
    rows = load_corpus(write_records(tmp_path / "data.jsonl", records), "hyw").splits["train"]
    assert [row.language for row in rows] == expected


@parametrize_formats
def test_an_unknown_split_is_refused(tmp_path, suffix):
    records = [{"file": f"{split}.wav", "text": "a", "split": split} for split in ("train", "holdout")]
    with pytest.raises(BuzzError, match="'holdout' is not a split name"):
        read_utterances(write_records(tmp_path / f"train.{suffix}", records))


def test_a_subset_column_of_other_values_is_reported_and_not_used(tmp_path, get_log_text):
    write_records(tmp_path / "data.jsonl", [{"file": "a.wav", "text": "a", "subset": "radio"}])
    assert read_texts(tmp_path) == {"train": ["a"]}
    assert "the column subset is not used" in get_log_text()


@parametrize_formats
def test_a_stale_split_cell_never_moves_a_test_row_to_train(tmp_path, suffix):
    for split in ("train", "test"):
        write_records(tmp_path / f"{split}.{suffix}", [{"file": f"{split}.wav", "text": split, "split": "train"}])
    assert read_texts(tmp_path) == {"train": ["train"], "test": ["test"]}


@parametrize_formats
def test_a_file_named_for_a_split_is_read_and_any_other_is_reported(tmp_path, suffix, get_log_text):
    for name in ("train", "eval", "val_clean", "holdout"):
        write_records(tmp_path / f"{name}.{suffix}", [{"file": f"{name}.wav", "text": name}])
    assert read_texts(tmp_path) == {"train": ["train"], "dev": ["val_clean"], "test": ["eval"]}
    assert f"ambiguous: {tmp_path / f'holdout.{suffix}'}" in get_log_text()


def test_two_manifests_for_one_split_are_ambiguous(tmp_path):
    for name in ("train", "eval", "test_new"):
        write_records(tmp_path / f"{name}.jsonl", [{"file": f"{name}.wav", "text": name}])
    with pytest.raises(BuzzError, match=r"could each be the test: .*eval\.jsonl, .*test_new\.jsonl"):
        read_utterances(tmp_path)


@pytest.mark.parametrize("other_name", ["eval", "train_old", "test_predictions"])
def test_a_native_name_decides_its_split_and_the_other_manifest_is_named(tmp_path, get_log_text, other_name):
    for name in ("train", "test", other_name):
        write_records(tmp_path / f"{name}.jsonl", [{"file": f"{name}.wav", "text": name}])
    assert read_texts(tmp_path) == {"train": ["train"], "test": ["test"]}
    assert f"{other_name}.jsonl. To use one" in get_log_text()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("duration", [2.0, 2000, 0.03, "2 s"])
def test_a_duration_without_a_start_can_have_any_unit_in_a_table(tmp_path, suffix, duration):
    write_records(tmp_path / f"data.{suffix}", [{"file": "a.wav", "text": "one", "duration": duration}])
    assert [(row.offset, row.duration) for row in read_utterances(tmp_path)] == [(None, None)]


@parametrize_formats
def test_milliseconds_in_columns_of_seconds_are_refused_with_the_cause(tmp_path, suffix):
    write_wav(tmp_path / "a.wav", create_tone(3))
    write_records(tmp_path / f"data.{suffix}", [{"file": "a.wav", "text": "one", "start": 500, "end": 2500}])
    with pytest.raises(BuzzError, match=r"it lasts 2000 s, but .* has 3\.0 s.*start_ms"):
        read_utterances(tmp_path)


@parametrize_formats
def test_a_column_of_split_names_gives_the_splits_whatever_its_name(tmp_path, suffix):
    records = [{"file": f"{split}.wav", "text": split, "dataset": split} for split in ("train", "test")]
    write_records(tmp_path / f"data.{suffix}", records)
    assert read_texts(tmp_path) == {"train": ["train"], "test": ["test"]}


@pytest.mark.parametrize(
    ("directory", "expected_split"),
    [("test_set", "test"), ("TestData", "test"), ("dev-clean", "dev"), ("tone-test", "train"), ("test 2", "train")],
)
def test_a_directory_name_selects_the_split(tmp_path, directory, expected_split):
    write_records(tmp_path / directory / "metadata.csv", [{"file": "a.wav", "text": "one"}])
    assert read_texts(tmp_path) == {expected_split: ["one"]}


def test_a_split_in_a_file_name_can_end_in_set(tmp_path):
    for name in ("trainset", "testset"):
        write_records(tmp_path / f"{name}.csv", [{"file": f"{name}.wav", "text": name}])
    assert read_texts(tmp_path) == {"train": ["trainset"], "test": ["testset"]}


@pytest.mark.parametrize(("cell", "expected_code"), [("NA", "kat"), ("NaN", "kat"), ("nan", "nan")])
def test_a_missing_value_is_not_a_language_code(tmp_path, cell, expected_code):
    write_records(tmp_path / "data.csv", [{"file": "a.wav", "text": "one", "language": cell}])
    assert [row.language for row in read_utterances(tmp_path)] == [expected_code]


def test_times_are_read_from_the_audio_object(tmp_path):
    record = {"audio": {"path": "a.wav", "start_time": 1, "end_time": 3}, "sentence": "one"}
    write_records(tmp_path / "data.jsonl", [record])
    assert [(row.offset, row.duration) for row in read_utterances(tmp_path)] == [(1, 2)]


@parametrize_formats
def test_pauses_in_a_table_of_times_are_dropped(tmp_path, suffix):
    texts = ["sil", "one two", "sil", "three four", "sil"]
    records = [{"file": "a.wav", "start": index, "end": index + 1, "text": text} for index, text in enumerate(texts)]
    write_records(tmp_path / f"data.{suffix}", records)
    assert [row.text for row in read_utterances(tmp_path) if not row.fault] == ["one two", "three four"]


def test_a_multi_line_json_object_gets_a_specific_error(tmp_path):
    (tmp_path / "train.json").write_text(json.dumps({"data": [{"file": "a.wav", "text": "one"}]}, indent=1))
    with pytest.raises(BuzzError, match="a JSON object spans several lines"):
        read_utterances(tmp_path)


@parametrize_formats
def test_the_shards_of_a_split_are_joined(tmp_path, suffix):
    for index in range(2):
        write_records(
            tmp_path / f"train-0000{index}-of-00002.{suffix}", [{"file": f"{index}.wav", "text": f"a{index}"}]
        )
    assert read_texts(tmp_path) == {"train": ["a0", "a1"]}


def test_the_tables_of_several_recordings_are_joined(tmp_path):
    for name in ("river", "story"):
        (tmp_path / f"{name}.wav").touch()
        write_records(tmp_path / f"{name}.csv", [{"start": 0, "end": 1, "text": name}])
    assert [(row.audio.name, row.text) for row in read_utterances(tmp_path)] == [
        ("river.wav", "river"),
        ("story.wav", "story"),
    ]


def test_a_split_in_another_format_is_reported(tmp_path, get_log_text):
    for name in ("train.jsonl", "test.csv"):
        write_records(tmp_path / name, [{"file": "a.wav", "text": "a"}])
    read_utterances(tmp_path)
    assert f"named for a split: {tmp_path / 'test.csv'}" in get_log_text()


@parametrize_formats
def test_nemo_skips_and_translations_are_excluded(tmp_path, suffix):
    row = {"audio_filepath": "a.wav", "answer": "kept", "taskname": "asr", "source_lang": "hy", "target_lang": "hy"}
    records = [
        row | {"_skipme": ""},
        row | {"answer": "skipped", "_skipme": "low quality"},
        row | {"answer": "translated", "target_lang": "en", "taskname": None, "_skipme": None},
        row | {"answer": "translated", "taskname": "s2t_translation", "_skipme": None},
    ]
    corpus = load_corpus(write_records(tmp_path / f"data.{suffix}", records), "kat")
    assert [(row.text, row.language) for row in corpus.splits["train"]] == [("kept", "hye")]
    assert [problem.kind for problem in corpus.excluded] == ["skipped", "translation", "translation"]


@parametrize_formats
def test_times_that_a_clip_was_cut_from_are_not_applied_again(tmp_path, suffix):
    records = []
    for start in (0.2, 1.5, 60.0):
        write_wav(tmp_path / f"{start}.wav", create_tone(2))
        records.append({"file": f"{start}.wav", "text": f"at {start}", "begin_time": start, "end_time": start + 2})
    rows = read_utterances(write_records(tmp_path / f"data.{suffix}", records))
    assert [len(load_samples(row)) for row in rows] == [32_000] * 3


def test_the_native_offset_has_precedence_over_other_times(tmp_path):
    record = {"audio_filepath": "a.wav", "text": "a", "offset": 1, "duration": 2, "start": 61, "end": 63.5}
    [row] = read_utterances(write_records(tmp_path / "train.jsonl", [record]))
    assert (row.offset, row.duration) == (1, 2)


def test_a_time_column_in_samples_is_reported(tmp_path, get_log_text):
    read_utterances(write_records(tmp_path / "data.csv", [{"file": "a.wav", "text": "a", "start_sample": 800}]))
    assert "start_sample is not in seconds" in get_log_text()


def test_the_text_of_a_prepared_corpus_is_not_changed_again(tmp_path):
    write_records(tmp_path / "train.jsonl", [{"audio_filepath": "a.wav", "text": "a [b]"}])
    (tmp_path / "buzzasr-corpus.json").write_text('{"format": 1}')
    assert read_texts(tmp_path) == {"train": ["a [b]"]}


@pytest.mark.parametrize("suffix", ["json", "jsonl", "parquet"])
def test_audio_can_be_an_object_with_a_path(tmp_path, suffix):
    records = [{"audio": {"bytes": None, "path": "clips/a.wav"}, "sentence": "a"}]
    assert read_utterances(write_records(tmp_path / f"data.{suffix}", records))[0].audio == tmp_path / "clips" / "a.wav"


@pytest.mark.parametrize(("file_seconds", "expected_samples"), [(6, 32_000), (2.1, 33_600)], ids=["span", "cut"])
def test_embedded_audio_has_splits_languages_and_times(tmp_path, file_seconds, expected_samples):
    audio = create_embedded_audio(tmp_path, file_seconds)
    record = {"audio": audio, "text": "a", "split": "test", "language": "hy", "start": 3.0, "end": 5.0}
    [row] = load_corpus(write_records(tmp_path / "data.parquet", [record]), "kat").splits["test"]
    assert row.language == "hye"
    assert len(load_samples(row)) == expected_samples


def test_parquet_rows_can_mix_embedded_and_named_audio(tmp_path):
    write_wav(tmp_path / "b.wav", create_tone(2))
    audio_values = [create_embedded_audio(tmp_path, 1), {"bytes": None, "path": "b.wav"}]
    write_records(tmp_path / "data.parquet", [{"audio": audio, "text": "a"} for audio in audio_values])
    assert [len(load_samples(row)) for row in read_utterances(tmp_path)] == [16_000, 32_000]


@pytest.mark.parametrize("channel_count", [1, 2])
def test_parquet_audio_can_be_an_array(tmp_path, channel_count):
    samples = create_tone(1, 8000).tolist()
    audio = {
        "array": samples if channel_count == 1 else [samples, samples],
        "path": "missing.wav",
        "sampling_rate": 8000,
    }
    [row] = read_utterances(write_records(tmp_path / "data.parquet", [{"audio": audio, "text": "a"}]))
    np.testing.assert_allclose(load_samples(row)[100:-100], create_tone(1)[100:-100], atol=0.01)


def test_an_array_needs_its_sampling_rate(tmp_path):
    with pytest.raises(BuzzError, match=r"row 1: .*sampling_rate"):
        read_utterances(write_records(tmp_path / "data.parquet", [{"audio": {"array": [0.5]}, "text": "a"}]))


def test_parquet_class_labels_are_decoded(tmp_path):
    features = {"file": {}, "text": {}, "language": {"names": ["en", "hy"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"file": ["a.wav"], "text": ["a"], "language": [1]}, metadata=metadata)
    parquet.write_table(table, tmp_path / "data.parquet")
    assert read_utterances(tmp_path)[0].language == "hye"


@pytest.mark.parametrize("content", ['[{"a": 1} {"a": 2}]', '[{"a": 1},]', '[{"a": 1}', '[{"a": 1}] 2', "["])
def test_an_invalid_json_array_is_refused(tmp_path, content):
    (tmp_path / "data.json").write_text(content)
    with pytest.raises(BuzzError, match=r"data\.json, line 1: not valid JSON"):
        list(records_module.read_json_records(tmp_path / "data.json"))


def test_a_json_array_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records_module, "MAX_ARRAY_BYTES", 10)
    write_records(tmp_path / "data.json", [{"file": "a.wav", "text": "a"}])
    with pytest.raises(BuzzError, match="Save it as JSON Lines"):
        read_utterances(tmp_path)
