import pytest
from helpers import write_corpus

from buzzasr.utils.io import read_json, write_json


@pytest.mark.slow
@pytest.mark.parametrize("base_format", [2, 3])
def test_the_card_lists_the_data_of_the_bases_run_too(train_auto_model, tmp_path, base_format):
    (tmp_path / "news.txt").write_text("ახალი სიტყვა\n", "utf-8")
    train_auto_model(out=tmp_path / "first", text=tmp_path / "news.txt", licences=["CC BY-NC 4.0"])
    if base_format == 2:
        info = read_json(tmp_path / "first/model/buzzasr.json")
        del info["training_runs"]
        write_json(tmp_path / "first/model/buzzasr.json", info | {"format": 2})
    train_auto_model(base=tmp_path / "first", corpus=write_corpus(tmp_path / "second-corpus", train=5))
    card = (tmp_path / "run/model/README.md").read_text("utf-8")
    assert "| Text | 1 lines of news.txt |" in card
    assert "24 utterances" in card
    assert "5 utterances" in card
    assert "CC BY-NC 4.0" in card


def test_the_card_describes_the_run_without_local_paths(trained_run_directory):
    card = (trained_run_directory / "model" / "README.md").read_text("utf-8")
    for expected in ("openai/whisper-tiny", "`ka`", "400 utterances", "CC0 &lt;b&gt;"):
        assert expected in card
    assert str(trained_run_directory.parent) not in card
