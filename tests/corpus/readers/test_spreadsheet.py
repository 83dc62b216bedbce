import pytest
from corpus_helpers import read_spans, read_texts, write_files

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('a.wav\t"one\n\n""two"""\ts\nb.wav\tthree\ts', ['one "two"', "three"]),
        ('a.wav\t"one\ttwo"\ts', ["one two"]),
        ('a.wav\t"one\nb.wav\ttwo"\ts', ['"one', 'two"']),
    ],
    ids=["line break", "tab", "unmatched quotes"],
)
def test_quotes_in_a_tsv_cell(tmp_path, rows, expected):
    assert read_texts(write_files(tmp_path, {"a.tsv": f"file\ttext\tspeaker\n{rows}"})) == {"train": expected}


@pytest.mark.parametrize(
    ("name", "extra_header", "extra_cell"),
    [("story.txt", "", ""), ("export.txt", "\tFile\tFile Path", "\tstory.eaf\tD:/field/story.eaf")],
)
def test_elan_tab_delimited_export(tmp_path, name, extra_header, extra_cell):
    header = "Begin Time - hh:mm:ss.ms\tBegin Time - PAL\tEnd Time - msec\tDuration - ss.msec\ttx"
    content = f"{header}{extra_header}\n00:00:01.500\t00:00:01:12\t4000\t2.5\tone{extra_cell}\n"
    write_files(tmp_path, {name: content, "story.wav": ""})
    assert read_spans(tmp_path, text_column="tx") == [("story.wav", 1.5, 2.5, "one")]
    with pytest.raises(BuzzError, match="--text-column"):
        load_corpus(tmp_path, "eng", {"text_column": "absent"})


def test_a_table_with_a_tier_column_needs_a_tier(tmp_path):
    content = "tmin,tier,text,tmax\n0.5,phrase,one two,2.5\n0.5,word,one,1.5\n1.5,word,two,2.5\n"
    write_files(tmp_path, {"a.csv": content, "a.wav": ""})
    assert read_spans(tmp_path, tier="phr*") == [("a.wav", 0.5, 2, "one two")]
    with pytest.raises(BuzzError, match="has the tiers phrase, word"):
        load_corpus(tmp_path, "eng")
