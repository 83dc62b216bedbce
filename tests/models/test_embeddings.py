import pytest
import torch
from helpers import read_demo_rows

from buzzasr.models.embeddings import (
    initialize_from_romanization,
    initialize_from_subtokens,
    initialize_randomly,
    replace_tokenizer,
    restore_inactive_rows,
)
from buzzasr.models.serialization import load_bundle
from buzzasr.tokenizer.bpe import learn_merges
from buzzasr.tokenizer.layout import replace_vocabulary
from buzzasr.tokenizer.whisper import TEXT_TOKEN_COUNT

LINES = [row["text"] for row in read_demo_rows("train")] + ["the (მ"] * 40


@pytest.fixture(scope="module")
def tokenizer(whisper_tokenizer):
    return replace_vocabulary(whisper_tokenizer, learn_merges(LINES, 600), 600)


@pytest.fixture(scope="module")
def embedding(whisper_tokenizer):
    return torch.randn(whisper_tokenizer.size, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def new_embedding(embedding, whisper_tokenizer, tokenizer):
    return initialize_from_subtokens(embedding, whisper_tokenizer, tokenizer)


def test_a_shared_token_keeps_its_row(embedding, new_embedding, whisper_tokenizer, tokenizer):
    assert torch.equal(new_embedding[tokenizer.text_ids["Ġthe"]], embedding[whisper_tokenizer.text_ids["Ġthe"]])
    assert torch.equal(new_embedding[TEXT_TOKEN_COUNT:], embedding[TEXT_TOKEN_COUNT:])


def test_a_new_token_gets_the_mean_of_its_subtokens(embedding, new_embedding, whisper_tokenizer, tokenizer):
    [[token_id]] = tokenizer.encode(["დედა"])
    [subtoken_ids] = whisper_tokenizer.encode(["დედა"])
    torch.testing.assert_close(new_embedding[token_id], embedding[subtoken_ids].mean(dim=0))


def test_romanization_moves_a_letter_towards_its_latin_token(embedding, new_embedding, whisper_tokenizer, tokenizer):
    token_id = tokenizer.encode(["(მ"])[0][-1]
    latin_row = embedding[whisper_tokenizer.text_ids["m"]]
    romanized_row = initialize_from_romanization(embedding, whisper_tokenizer, tokenizer)[token_id]
    assert torch.dist(romanized_row, latin_row) < torch.dist(new_embedding[token_id], latin_row) / 2


def test_random_initialization_replaces_only_text_rows(tokenizer):
    embedding = initialize_randomly(torch.ones(tokenizer.size, 4), tokenizer, 0.02, seed=1)
    assert embedding[: len(tokenizer.encodable_tokens)].abs().max() < 0.2
    assert embedding[TEXT_TOKEN_COUNT:].min() == 1


def test_an_inactive_row_is_restored_from_its_bytes(embedding, whisper_tokenizer):
    token_ids = whisper_tokenizer.text_ids
    expected = embedding.clone()
    expected[token_ids["th"]] = (embedding[token_ids["t"]] + embedding[token_ids["h"]]) / 2
    active_ids = set(range(whisper_tokenizer.size)) - {token_ids["th"]}
    torch.testing.assert_close(restore_inactive_rows(embedding, whisper_tokenizer, active_ids), expected)


@pytest.fixture(scope="module")
def base_bundle(random_model_directory):
    return load_bundle(random_model_directory)


@pytest.fixture(scope="module")
def new_bundle(base_bundle, tokenizer):
    return replace_tokenizer(
        base_bundle,
        tokenizer,
        initialization="mean",
        active_token_ids=tokenizer.get_ids_without_fillers(),
        required_token_ids=[tokenizer.text_ids["("]],
        seed=0,
    )


def test_replacing_the_tokenizer_leaves_the_base_intact(base_bundle, new_bundle, tokenizer):
    assert len(new_bundle.model.decoder.embedding) == len(tokenizer.get_ids_without_fillers())
    assert len(base_bundle.model.decoder.embedding) == base_bundle.tokenizer.size


def test_suppressed_tokens_stay_suppressed_unless_required(new_bundle, tokenizer):
    assert tokenizer.text_ids["#"] in new_bundle.suppressed_token_ids
    assert tokenizer.text_ids["("] not in new_bundle.suppressed_token_ids
