import pyarrow as pa
import pytest
from corpus_helpers import read_utterances
from helpers import create_tone, write_fleurs, write_wav
from pyarrow import parquet

from buzzasr.corpus.validation import load_samples


@pytest.mark.parametrize("is_archived", [True, False])
def test_the_tables_are_read_with_audio_in_archives_or_directories(tmp_path, is_archived):
    write_fleurs(tmp_path / "ka_ge", is_archived)
    rows = read_utterances(tmp_path)
    assert [(row.text, row.duration) for row in rows] == [('Train "one".', 1), ('"Two, train', 2)]
    assert [len(load_samples(row)) for row in (rows[0], *read_utterances(tmp_path, "test"))] == [16_000, 16_000, 32_000]


def test_parquet_shards_give_their_raw_transcriptions_and_embedded_audio(tmp_path):
    clips = [
        {"bytes": write_wav(tmp_path / "a", create_tone(seconds)).read_bytes(), "path": "../x.wav"}
        for seconds in (1, 2)
    ]
    columns = {
        "id": [1, 2],
        "path": ["x", "y"],
        "audio": clips,
        "transcription": ["a", "b"],
        "raw_transcription": ["A.", "007"],
    }
    for name in ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"):
        parquet.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    assert [(row.text, len(load_samples(row))) for row in read_utterances(tmp_path)] == [
        ("A.", 16_000),
        ("007", 32_000),
    ] * 2
    assert len(read_utterances(tmp_path, "dev")) == 2
