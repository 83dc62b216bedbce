"""tests/golden opens and resumes complete runs of every format."""

from copy import deepcopy
from pathlib import Path

import pytest

from buzzasr import BuzzError
from buzzasr.storage.migrations import (
    migrate_corpus_info,
    migrate_result_row,
    migrate_run_record,
    migrate_sweep_record,
    select_frozen_parameters,
)

PATH = Path("record.json")


@pytest.mark.parametrize("migrate", [migrate_run_record, migrate_corpus_info, migrate_sweep_record])
def test_a_newer_format_is_refused(migrate):
    with pytest.raises(BuzzError, match=r"record\.json has format 99"):
        migrate({"format": 99}, PATH)


def test_migration_leaves_its_argument_unchanged():
    content = {"format": 2, "config": {"frozen_layers": 1}, "request": {"settings": {"frozen_layers": 1}}}
    expected = deepcopy(content)
    migrate_run_record(content, PATH)
    assert content == expected


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("corpus-dev-ctc-2.jsonl", {}, {"split": "dev", "decoding": "ctc"}),
        ("results.jsonl", {}, {"split": "test", "decoding": "auto"}),
        ("corpus-dev.jsonl", {"split": "train", "decoding": "beam"}, {"split": "train", "decoding": "beam"}),
    ],
)
def test_a_result_row_takes_missing_fields_from_its_file_name(name, row, expected):
    assert migrate_result_row(row, Path(name)) == expected


def test_parameters_that_a_checkpoint_omits_are_frozen():
    assert select_frozen_parameters({"layers.0": 0, "layers.1": 1}, {"layers.1", "optimizer:loss_scale"}) == [0]
