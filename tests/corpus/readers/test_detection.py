from contextlib import suppress

import pytest
from corpus_helpers import read_texts, write_files
from hypothesis import given
from hypothesis import strategies as st

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus

COMMON_VOICE_TABLE = "client_id\tpath\tsentence\nx\ta.wav\tone\n"


@pytest.mark.parametrize(
    ("corpus", "contents", "licence_path"),
    [
        (".", {"train.tsv": COMMON_VOICE_TABLE}, "LICENSE-CC-BY-NC-4.0.txt"),
        ("en", {"en/train.tsv": COMMON_VOICE_TABLE}, "LICENSE"),
        (".", {"unpacked/data.csv": "file,text\na.wav,one\n"}, "unpacked/LICENSE"),
        ("dev-clean", {"dev-clean/1/2/1-2.trans.txt": "1-2-0 ONE"}, "LICENSE.TXT"),
    ],
)
def test_the_licence_file_of_a_corpus_is_found(tmp_path, corpus, contents, licence_path):
    write_files(tmp_path, contents | {licence_path: "CC BY-NC 4.0"})
    assert list(load_corpus(tmp_path / corpus, "eng").licences.values()) == ["CC BY-NC 4.0"]


def test_an_unknown_layout_lists_its_files_and_a_readable_example(tmp_path):
    write_files(tmp_path, {"wav/1.wav": "", "wav/2.wav": "", "notes.xml": "", "a.json": '{"wrd": "one"}'})
    with pytest.raises(BuzzError, match=r"2 \.wav .*1 \.xml \(notes\.xml\).* has the fields wrd") as error:
        load_corpus(tmp_path, "eng")
    write_files(tmp_path, {"train.jsonl": str(error.value).partition("\n")[2]})
    assert len(read_texts(tmp_path)["train"]) == 3


VALID_FILES = {
    "train.jsonl": '{"audio_filepath": "a.wav", "text": "ab", "offset": 1, "duration": 2, "lang": "ka"}',
    "cuts.json": '[{"start":0,"duration":2,"supervisions":[{"start":0,"duration":1,"text":"a"}],"recording":'
    '{"sources":[{"type":"file","channels":[0],"source":"a.wav"}]}}]',
    "tasks.json": '[{"data":{"audio":"/data/upload/1/a.wav"},"annotations":[{"result":[{"id":"r","type":"textarea",'
    '"from_name":"t","value":{"start":1,"end":2,"text":["a"]}}]}]}]',
    "export.csv": 'audio,labels,text\nhttp://h/a.wav,"[{""start"":1,""end"":2,""labels"":[]}]","[""a""]"\n',
    "a.jsonl": '{"file":"a.wav","text":"a","segments":[{"start":1,"end":2,"text":"a"}]}',
    "train.yaml": "- {duration: 1, offset: 2, wav: a.wav}\n- duration: 1\n  wav: b.wav\n",
    "README.md": "---\nconfigs:\n- config_name: a\n  data_files:\n  - {split: train, path: [a.csv]}\n---\n",
    "segments": "a r 0 1\nb r 1 -1\n",
    "train.tsv": "client_id\tpath\tsentence\nx\ta.mp3\tab\n",
    "dev.tsv": "1\t2.wav\tA\ta\ta |\t16000\tMALE\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VALID_FILES)
@given(
    edits=st.lists(
        st.tuples(st.integers(0, 300), st.integers(0, 3), st.text('0-9e.:,"{}[]<>\t\n ', max_size=3)),
        min_size=1,
        max_size=3,
    )
)
def test_a_damaged_file_gives_valid_utterances_or_an_error(tmp_path_factory, name, edits):
    directory = tmp_path_factory.getbasetemp() / f"damaged-{name}"
    directory.mkdir(exist_ok=True)
    content = VALID_FILES[name]
    for position, removed_count, inserted_text in edits:
        start = position % len(content)
        content = content[:start] + inserted_text + content[start + removed_count :]
    (directory / name).write_text(content)
    if name == "segments":
        (directory / "wav.scp").write_text("r a.wav")
        (directory / "text").write_text("a one\nb two")
    if name == "train.yaml":
        (directory / "train.ka").write_text("one\ntwo")
    if name == "README.md":
        (directory / "a.csv").write_text("file,text\na.wav,one")
    with suppress(BuzzError):
        for row in (row for rows in load_corpus(directory, "kat").splits.values() for row in rows):
            assert isinstance(row.text, str)
            assert (row.offset or 0) >= 0
            assert row.fault or (row.duration or 0) >= 0
