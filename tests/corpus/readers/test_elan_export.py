"""ELAN's tab-delimited export of one document."""

import pytest
from annotation_helpers import format_cues, read_spans, write_annotations, write_file
from corpus_helpers import read_utterances
from hypothesis import given, settings
from hypothesis import strategies as st

from buzzasr import BuzzError

FORMATTERS = {
    "hh:mm:ss.ms": lambda time: f"00:{time // 60_000:02}:{time % 60_000 / 1000:06.3f}",
    "ss.msec": lambda time: str(time / 1000),
    "msec": str,
}
TWO_TIERS = "tx\tAna\t0.5\t2.5\tone\nft\tAna\t0.5\t2.5\ta translation\n"


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(st.integers(1, 9999), st.sampled_from(["one two", "1985", "2.5"])), min_size=1, max_size=3),
    formats=st.sets(st.sampled_from(list(FORMATTERS)), min_size=1),
    has_duration=st.booleans(),
    labels=st.sampled_from(
        [None, ("Begin Time", "End Time", "Duration"), ("Temps de départ", "temps de fin", "Durée")]
    ),
    participant=st.sampled_from(["", "Ana", "007"]),
)
def test_any_choice_of_time_columns_gives_the_spans(tmp_path_factory, rows, formats, has_duration, labels, participant):
    formats = [name for name in FORMATTERS if name in formats]
    time_count = 3 if has_duration else 2
    lines = [[f"{label} - {name}" for label in labels[:time_count] for name in formats] + ["tx"]] if labels else []
    expected = []
    for index, (duration, text) in enumerate(rows):
        start = 10_000 * index
        times = [start, start + duration, duration][:time_count]
        cells = [FORMATTERS[name](time) for time in times for name in formats]
        lines.append([*cells, text] if labels else ["tx", participant, *cells, text])
        expected.append((start / 1000, (start + duration) / 1000, text))
    path = tmp_path_factory.mktemp("export") / "a.txt"
    write_annotations(path, "".join("\t".join(line) + "\r\n" for line in lines))
    assert read_spans(path.parent) == expected


@pytest.mark.parametrize("content", [TWO_TIERS, "Begin Time - msec\tEnd Time - msec\ttx\tft\n500\t2500\tone\tother\n"])
def test_several_tiers_require_the_tier_option(tmp_path, content):
    write_annotations(tmp_path / "a.txt", content)
    assert read_spans(tmp_path, tier="tx") == [(0.5, 2.5, "one")]
    with pytest.raises(BuzzError, match="has several tiers"):
        read_utterances(tmp_path)


@pytest.mark.parametrize("cell", ['"one" two', '"""one"" two"'])
def test_literal_and_escaped_quotes_give_the_same_text(tmp_path, cell):
    write_annotations(tmp_path / "a.txt", f'"#file:///field/a.eaf -- Monday"\n\ntx\t\t0.5\t2.5\t{cell}\n')
    assert read_spans(tmp_path) == [(0.5, 2.5, '"one" two')]


def test_the_participant_is_the_speaker(tmp_path):
    write_annotations(tmp_path / "a.txt", TWO_TIERS)
    assert [row.speaker for row in read_utterances(tmp_path, tier="tx")] == ["Ana"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Begin Time - msec\tDuration - msec\ttx\n500\t2500\tone", "lacks a usable begin or end time"),
        ("Begin Time - PAL\tEnd Time - PAL\ttx\n00:00:01:12\t00:00:02:12\tone", "lacks a usable begin or end time"),
        ("tx\t\t0.5\t2.5\tone\tb.eaf", "export each document to its own file"),
    ],
)
def test_an_export_that_does_not_locate_its_rows_is_refused(tmp_path, content, cause):
    write_annotations(tmp_path / "a.txt", content)
    with pytest.raises(BuzzError, match=cause):
        read_utterances(tmp_path)


def test_an_export_beside_annotation_files_is_not_read(tmp_path):
    write_annotations(tmp_path / "a.srt", format_cues([(1, 2, "two")]))
    write_file(tmp_path / "export.txt", TWO_TIERS)
    assert [row.text for row in read_utterances(tmp_path)] == ["two"]
