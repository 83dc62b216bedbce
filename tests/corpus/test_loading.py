import pytest
from helpers import write_rows
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.corpus.loading import load_corpus


def test_combined_corpora_keep_their_sources_languages_and_licences(tmp_path):
    row = {"audio_filepath": "a.wav", "text": "a"}
    write_rows(tmp_path / "one" / "data" / "train.jsonl", [row])
    write_rows(tmp_path / "two" / "data" / "train.jsonl", [row | {"language": "Armenian"}])
    (tmp_path / "two" / "data" / "LICENSE.md").write_text("\n# CC BY 4.0\nterms")
    corpus = load_corpus([tmp_path / "one" / "data", tmp_path / "two" / "data"], "kat")
    assert [(utterance.source, utterance.language) for utterance in corpus.splits["train"]] == [
        ("data", "kat"),
        ("data-2", "hye"),
    ]
    assert corpus.licences == {"data": None, "data-2": "CC BY 4.0"}


@given(max_hours=st.floats(0.001, 0.2), max_test=st.integers(1, 60), seed=st.integers(0, 9))
def test_caps_take_a_seeded_sample_that_nearly_fills_them(tmp_path_factory, max_hours, max_test, seed):
    directory = tmp_path_factory.getbasetemp() / "capped"
    rows = [{"audio_filepath": "a", "text": f"{index}", "duration": 1 + index % 9} for index in range(50)]
    for split in ("train", "test"):
        write_rows(directory / f"{split}.jsonl", rows)
    options = {"max_hours": max_hours, "max_test": max_test, "data_seed": seed}
    corpus = load_corpus(directory, "kat", options)
    train_seconds = sum(utterance.duration for utterance in corpus.splits["train"])
    assert min(3600 * max_hours, 240) - 9 <= train_seconds <= 3600 * max_hours
    assert len(corpus.splits["test"]) == min(max_test, 50)
    assert corpus.over_caps.get("test", 0) == max(0, 50 - max_test)
    assert corpus == load_corpus(directory, "kat", options)


@pytest.mark.parametrize(("cell", "expected"), [("Quechua", "quy"), ("Spanish", "spa")])
def test_a_cell_that_names_the_macrolanguage_keeps_the_requested_variety(tmp_path, cell, expected):
    write_rows(tmp_path / "train.jsonl", [{"audio_filepath": "a.wav", "text": "a", "language": cell}])
    assert load_corpus(tmp_path, "quy").splits["train"][0].language == expected
