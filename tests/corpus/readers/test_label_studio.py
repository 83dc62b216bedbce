import csv
import json

import pytest
from corpus_helpers import list_exclusions, read_spans, read_texts, write_files

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus

REGIONS = [{"start": 0.5, "end": 2, "labels": ["Speech"]}, {"start": 3, "end": 4.25, "labels": ["Speech"]}]
UPLOAD_URL = "/data/upload/3/0a1b2c3d-my_story.wav"
REGION_SPANS = [("my story.wav", 0.5, 1.5, "one"), ("my story.wav", 3, 1.25, "two")]


def create_annotation(texts, **fields):
    results = []
    for index, (region, text) in enumerate(zip(REGIONS, texts, strict=True)):
        results.append({"id": f"r{index}", "type": "labels", "from_name": "labels", "value": region})
        if text:
            value = {"start": region["start"], "end": region["end"], "text": [text]}
            results.append({"id": f"r{index}", "type": "textarea", "from_name": "words", "value": value})
    return {"result": results, "was_cancelled": False, "updated_at": "2026-01-01"} | fields


def write_tasks(directory, *annotation_lists):
    tasks = [{"id": 1, "data": {"url": UPLOAD_URL}, "annotations": annotations} for annotations in annotation_lists]
    return write_files(directory, {"project-3.json": json.dumps(tasks), "audio/my story.wav": ""})


def write_flat_export(directory, suffix, records):
    common = {"id": 1, "audio": UPLOAD_URL, "annotator": 1, "annotation_id": 1, "lead_time": 2.5, "updated_at": "2026"}
    records = [common | record for record in records]
    write_files(directory, {"audio/my story.wav": ""})
    with (directory / f"project-3.{suffix}").open("w", newline="") as file:
        if suffix == "json":
            json.dump(records, file, indent=2)
            return directory
        writer = csv.DictWriter(file, sorted(set().union(*records)), quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for record in records:
            writer.writerow({name: json.dumps(cell) if type(cell) is list else cell for name, cell in record.items()})
    return directory


def test_label_studio_json_gives_a_row_for_each_region(tmp_path):
    assert read_spans(write_tasks(tmp_path, [create_annotation(["one", "two"])])) == REGION_SPANS


@pytest.mark.parametrize(
    ("other_fields", "expected"),
    [
        ({"updated_at": "2026-02-01"}, ["three", "four"]),
        ({"updated_at": "2025-02-01"}, ["one", "two"]),
        ({"updated_at": "2025-02-01", "ground_truth": True}, ["three", "four"]),
        ({"updated_at": "2026-02-01", "was_cancelled": True}, ["one", "two"]),
    ],
)
def test_label_studio_uses_one_annotation_of_a_task(tmp_path, other_fields, expected):
    write_tasks(tmp_path, [create_annotation(["one", "two"]), create_annotation(["three", "four"], **other_fields)])
    assert read_texts(tmp_path) == {"train": expected}


def test_label_studio_counts_tasks_and_regions_without_text(tmp_path):
    write_tasks(tmp_path, [], [create_annotation([None, "two"])])
    assert read_spans(tmp_path) == REGION_SPANS[1:]
    assert list_exclusions(tmp_path) == ["not transcribed"] * 2


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"labels": REGIONS, "transcription": ["one", "two"]}, REGION_SPANS),
        ({"labels": REGIONS[:1], "transcription": "one"}, REGION_SPANS[:1]),
        ({"transcription": [{"start": 0.5, "end": 2, "text": ["a", "b"]}]}, [("my story.wav", 0.5, 1.5, "a b")]),
        ({"transcription": "all"}, [("my story.wav", None, None, "all")]),
        (
            {"transcription": "all", "audio": "/data/local-files/?d=set/audio/my%20story.wav"},
            [("my story.wav", None, None, "all")],
        ),
    ],
)
def test_label_studio_flat_exports(tmp_path, suffix, fields, expected):
    unannotated = {"id": 2, "annotation_id": None}
    superseded = fields | {"updated_at": "2025", "transcription": "old", "labels": REGIONS[:1]}
    assert read_spans(write_flat_export(tmp_path, suffix, [unannotated, fields, superseded])) == expected


def test_label_studio_regions_that_cannot_be_paired_are_refused(tmp_path):
    write_flat_export(tmp_path, "csv", [{"labels": REGIONS, "transcription": "one"}])
    with pytest.raises(BuzzError, match=r"line 2: it has 2 regions and 1 texts.*Export the project as JSON"):
        load_corpus(tmp_path, "eng")


def test_two_uploads_of_one_name_do_not_share_a_recording(tmp_path):
    other = {"id": 2, "audio": UPLOAD_URL.replace("0a1b", "ffff"), "transcription": "two"}
    write_flat_export(tmp_path, "json", [{"transcription": "one"}, other])
    assert not any(row.audio.is_file() for row in load_corpus(tmp_path, "eng").splits["train"])
