import pytest
from helpers import read_demo_rows

from buzzasr import BuzzError, tokenizer


@pytest.fixture
def train_tokenizer(whisper_tiny_directory, tmp_path):
    text_path = tmp_path / "text.txt"
    text_path.write_text("\n".join(row["text"] for row in read_demo_rows("train")), "utf-8")
    return lambda: tokenizer.train(
        text_path, language="ka", out=tmp_path / "out", size=500, base=whisper_tiny_directory
    )


def test_train_and_stats_agree_on_held_out_text(train_tokenizer, whisper_tiny_directory, tmp_path):
    assert train_tokenizer() == tokenizer.stats(tmp_path / "out", base=whisper_tiny_directory)


def test_a_trained_tokenizer_fits_the_language_better_than_whispers(train_tokenizer):
    stats = train_tokenizer()
    assert stats.ours.characters_per_token > 4
    assert stats.whisper.characters_per_token < 1
    assert stats.ours.utf8_coverage > 90 > stats.whisper.utf8_coverage
    assert stats.ours.boundary_crossing == 0


def test_an_existing_tokenizer_is_not_overwritten(train_tokenizer):
    train_tokenizer()
    with pytest.raises(BuzzError, match="--overwrite"):
        train_tokenizer()
