from dataclasses import replace

import pytest
from corpus_helpers import read_utterances, write_files
from helpers import write_rows

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus


def test_a_manifest_saved_on_windows_is_normalized(tmp_path):
    line = r'{"Audio_Filepath": "clips\\a.wav", "TEXT": " NA  007 ", "duration": "1.5", "speaker": 7}'
    (tmp_path / "Train.jsonl").write_bytes(f"\ufeff\r\n{line}\r\n\r\n".encode())
    [row] = read_utterances([tmp_path])
    assert row == replace(
        row, audio=tmp_path / "clips" / "a.wav", text="NA 007", duration=1.5, speaker="7", language="kat"
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("My corpus", "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"where": "a.wav", "text": "a"}', 'no "audio_filepath"'),
        ('{"audio_filepath": "a.wav", "text": 7}', "not a string"),
        ('{"audio_filepath": "a.wav", "text": "\\ud800"}', "not a character"),
        ('{"audio_filepath": "a.wav", "text": "a", "duration": "long"}', "seconds as a number"),
        ('{"audio_filepath": "a.wav", "text": "a", "offset": -1}', "seconds as a number"),
    ],
)
def test_an_invalid_row_is_refused_with_its_line_number(tmp_path, line, cause):
    (tmp_path / "train.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(BuzzError, match=rf"train\.jsonl, line 2: .*{cause}"):
        load_corpus([tmp_path], "kat")


def test_a_nemo_manifest_can_name_a_transcript_file(tmp_path):
    write_files(tmp_path, {"a.wav": "", "a.txt": "from a file\n"})
    record = {"audio_filename": "../a.wav", "text_filepath": "../a.txt", "lang": "hy"}
    write_rows(tmp_path / "nemo" / "val_manifest.json", [record])
    assert [(row.text, row.language) for row in read_utterances(tmp_path / "nemo", "dev")] == [("from a file", "hye")]
