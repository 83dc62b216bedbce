"""The dialects of CSV, TSV and xlsx files."""

import csv
import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus

ROWS = [
    ["clips/řeč.wav", 'Řekl: "ano", a šel; pak', "Ana", 0.5, 2.25],
    ["clips/b.wav", "NA", "7", 1, 3.5],
    ["clips/c.wav", "007", "Ana", 0, 1.125],
]
EXPECTED = [(name.split("/")[1], text, speaker, start, end - start) for name, text, speaker, start, end in ROWS]


def create_clips(directory):
    (directory / "clips").mkdir(parents=True, exist_ok=True)
    for name, *_ in ROWS:
        (directory / name).touch()
    return directory


def read_fields(corpus, split="train", **options):
    utterances = load_corpus(corpus, "ces", options).splits[split]
    assert all(row.audio.is_file() for row in utterances)
    return [(row.audio.name, row.text, row.speaker, row.offset, row.duration) for row in utterances]


@given(
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.sampled_from(["file text speaker start end", "File_Name TRANSCRIPT Speaker-ID Start(s) End(s)"]),
    variations=st.sets(
        st.sampled_from(["bom", "crlf", "title", "blank", "backslash", "nfd", "comma", "absolute", "empty column"])
    ),
)
def test_every_dialect_gives_the_same_rows(tmp_path_factory, separator, quoting, header, variations):
    directory = create_clips(tmp_path_factory.getbasetemp() / "saved")
    rows = [header.split()]
    for name, text, speaker, *times in ROWS:
        if "absolute" in variations:
            name = f"C:/Users/Ana/{name}"
        if "backslash" in variations:
            name = name.replace("/", "\\")
        decimal_separator = "," if "comma" in variations and separator == ";" else "."
        times = [str(time).replace(".", decimal_separator) for time in times]
        rows.append([unicodedata.normalize("NFD" if "nfd" in variations else "NFC", name), text, speaker, *times])
        if "blank" in variations:
            rows += [[], [""] * 5]
    if "empty column" in variations:
        rows = [[*row, ""] for row in rows]
    if "title" in variations:
        rows = [["Recordings, 2026", "", "", "", ""], [], *rows]
    text = io.StringIO()
    csv.writer(
        text, delimiter=separator, quoting=quoting, lineterminator="\r\n" if "crlf" in variations else "\n"
    ).writerows(rows)
    (directory / "Sheet.CSV").write_bytes(text.getvalue().encode("utf-8-sig" if "bom" in variations else "utf-8"))
    assert read_fields(directory) == read_fields(directory / "Sheet.CSV") == EXPECTED


@pytest.fixture
def workbook():
    workbook = Workbook()
    workbook.active.append(["Notes"])
    for title, rows in {"Train": ROWS, "Test": ROWS[:1]}.items():
        sheet = workbook.create_sheet(title)
        for row in [["Our corpus"], [], ["Audio", "Sentence", "Speaker", "Start", "End"], *rows]:
            sheet.append(row)
    return workbook


def test_a_workbook_has_a_sheet_for_each_split(tmp_path, workbook):
    workbook.save(create_clips(tmp_path) / "corpus.xlsx")
    assert read_fields(tmp_path) == EXPECTED
    assert read_fields(tmp_path, "test") == EXPECTED[:1]


def test_a_transcript_that_excel_stores_as_a_number_is_refused(tmp_path, workbook):
    workbook["Test"]["B4"] = 7
    workbook.save(create_clips(tmp_path) / "corpus.xlsx")
    with pytest.raises(BuzzError, match=r"sheet Test, line 4: .*number"):
        read_fields(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,text\nclips/b.wav,one, two", "line 2: 3 cells"),
        ('file,text\nclips/b.wav,"one\nclips/c.wav,two"', "line 2: a quote continues"),
        ('file,text\nclips/b.wav,"one" two', "line 2: a quote is misplaced"),
        ("file,text,transcript\nclips/b.wav,a,b", "--text-column"),
        ('file,text,start,end\nclips/b.wav,a,"1,250",9', "decimals or thousands"),
        ("file,text,start,end\nclips/b.wav,a,3,2", "line 2: it ends at 2"),
        ("file,text,split\nclips/b.wav,a,spare", "'spare' is not a split name"),
        ("soubor,překlad\nclips/b.wav,a", "--audio-column"),
        ("file,text\nclips/b.wav,\udcf8", "line 2: not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, content, cause):
    (create_clips(tmp_path) / "a.csv").write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(BuzzError, match=cause):
        read_fields(tmp_path)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("soubor,překlad,řeč\nb.wav,hello,ahoj", {"audio_column": "Soubor", "text_column": "řeč"}),
        ("b|hello|ahoj", {"audio_column": "1", "text_column": "3"}),
        ("clips/b.wav\tahoj", {}),
        ("id,text\nb,ahoj [laughs]", {}),
    ],
)
def test_columns_are_found_by_option_number_or_content(tmp_path, content, options):
    (create_clips(tmp_path) / "a.csv").write_text(content, "utf-8")
    assert read_fields(tmp_path, **options) == [("b.wav", "ahoj", None, None, None)]


@pytest.fixture
def audiofolder(tmp_path):
    for split in ("train", "validation"):
        (create_clips(tmp_path / split) / "metadata.csv").write_text(f"file_name,transcription\nclips/b.wav,{split}")
    return tmp_path


def test_the_directories_of_an_audiofolder_are_its_splits(audiofolder):
    assert [read_fields(audiofolder, split)[0][1] for split in ("train", "dev")] == ["train", "validation"]


def test_two_tables_in_one_split_directory_are_refused(audiofolder):
    (audiofolder / "train" / "old.csv").write_text("file_name,transcription\nclips/b.wav,old")
    with pytest.raises(BuzzError, match="could each be the train"):
        read_fields(audiofolder)


@given(st.text('ab.wv,;\t"\n1:', max_size=60))
def test_any_table_is_read_or_refused(tmp_path_factory, body):
    directory = create_clips(tmp_path_factory.getbasetemp() / "fuzzed")
    (directory / "a.csv").write_text(f"file,text,start,end\n{body}")
    try:
        utterances = load_corpus(directory, "ces").splits["train"]
    except BuzzError as error:
        assert "a.csv, line" in str(error)  # noqa: PT017
    else:
        assert len(utterances) <= body.count("\n") + 1
