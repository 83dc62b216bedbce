import pytest
import transformers
from faster_whisper.tokenizer import Tokenizer as FasterWhisperTokenizer
from helpers import read_demo_rows
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from buzzasr.tokenizer.bpe import learn_character_merges, learn_merges
from buzzasr.tokenizer.layout import (
    MIN_VOCABULARY_SIZE,
    extend_vocabulary,
    find_used_token_ids,
    replace_vocabulary,
    select_active_token_ids,
)
from buzzasr.tokenizer.metrics import measure_tokenizer
from buzzasr.tokenizer.whisper import TEXT_TOKEN_COUNT, WhisperTokenizer, text_to_token

WORD_WITH_MARKS = "किताब"
WORD_WITH_JOINER = "ශ්\u200dරී"
SENTENCES = [row["text"] for row in read_demo_rows("train")]
LINES = SENTENCES + [f"{WORD_WITH_MARKS} the {WORD_WITH_JOINER}"] * 40


@pytest.fixture(scope="module")
def replaced_tokenizer(whisper_tokenizer):
    return replace_vocabulary(whisper_tokenizer, learn_merges(LINES, 600), 600)


@pytest.fixture(scope="module")
def extended_tokenizer(whisper_tokenizer):
    return extend_vocabulary(whisper_tokenizer, learn_merges(LINES, 600), LINES)


@pytest.fixture(scope="module")
def character_tokenizer(whisper_tokenizer):
    alphabet = "".join(sorted(set(" ".join(SENTENCES))))
    return replace_vocabulary(whisper_tokenizer, learn_character_merges(SENTENCES, 400, alphabet), 400)


@pytest.mark.parametrize("size", [MIN_VOCABULARY_SIZE, 300, TEXT_TOKEN_COUNT])
@pytest.mark.parametrize("directory_fixture", ["random_model_directory", "random_v3_model_directory"])
def test_any_size_keeps_the_stock_layout(request, tmp_path, directory_fixture, size):
    directory = request.getfixturevalue(directory_fixture)
    tokenizer = replace_vocabulary(WhisperTokenizer.load(directory), learn_merges(LINES, size), size)
    tokenizer.save(tmp_path)
    old_ids = Tokenizer.from_file(str(directory / "tokenizer.json")).get_vocab()
    new_ids = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_vocab()
    fixed_tokens = [token for token, token_id in old_ids.items() if not 256 <= token_id < TEXT_TOKEN_COUNT]
    assert sorted(new_ids.values()) == list(range(len(old_ids)))
    assert all(new_ids[token] == old_ids[token] for token in fixed_tokens)
    assert MIN_VOCABULARY_SIZE <= len(tokenizer.encodable_tokens) <= size


@given(text=st.text(min_size=1).map(str.strip))
def test_any_text_round_trips_without_fillers(replaced_tokenizer, extended_tokenizer, character_tokenizer, text):
    for tokenizer in (replaced_tokenizer, extended_tokenizer, character_tokenizer):
        [token_ids] = tokenizer.encode([text])
        assert tokenizer.decode(token_ids) == text
        assert set(token_ids) <= set(tokenizer.encodable_tokens.values())


@pytest.mark.parametrize("text", ["<|endoftext|>", "<|1.00|>", "[unused700]"])
def test_the_name_of_a_special_token_is_encoded_as_text(replaced_tokenizer, text):
    assert max(replaced_tokenizer.encode([text])[0]) < 600


@pytest.mark.parametrize("word", [WORD_WITH_MARKS, WORD_WITH_JOINER])
def test_marks_and_joiners_merge_only_with_the_marks_pre_tokenizer(whisper_tokenizer, replaced_tokenizer, word):
    reference = replace_vocabulary(whisper_tokenizer, learn_merges(LINES, 600, "whisper"), 600)
    assert len(replaced_tokenizer.encode([word])[0]) == 1
    assert len(reference.encode([word])[0]) > 1


def test_character_merges_never_split_a_character_of_the_alphabet(character_tokenizer):
    metrics = measure_tokenizer(character_tokenizer, [row["text"] for row in read_demo_rows("test")])
    assert metrics.utf8_coverage == 100
    assert metrics.characters_per_token > 1.5


def test_transformers_decodes_a_saved_tokenizer(replaced_tokenizer, tmp_path):
    tokenizer = replaced_tokenizer
    tokenizer.save(tmp_path)
    token_ids = [tokenizer.start_id, tokenizer.transcribe_id, *tokenizer.encode([LINES[-1]])[0], tokenizer.end_id]
    text = transformers.WhisperTokenizer.from_pretrained(tmp_path).decode(token_ids, skip_special_tokens=True)
    assert text.strip() == LINES[-1]


def test_a_saved_tokenizer_encodes_identically(replaced_tokenizer, tmp_path):
    replaced_tokenizer.save(tmp_path)
    assert WhisperTokenizer.load(tmp_path).encode(LINES) == replaced_tokenizer.encode(LINES)


def test_a_tokenizer_loads_without_tokenizer_json(replaced_tokenizer, tmp_path):
    replaced_tokenizer.save(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    [token_ids] = replaced_tokenizer.encode([LINES[-1]])
    assert WhisperTokenizer.load(tmp_path).decode([replaced_tokenizer.start_id, *token_ids]) == LINES[-1]


@pytest.mark.parametrize("tokenizer_fixture", ["replaced_tokenizer", "extended_tokenizer"])
def test_faster_whisper_suppresses_neither_the_space_nor_the_start_of_a_joiner(request, tmp_path, tokenizer_fixture):
    tokenizer = request.getfixturevalue(tokenizer_fixture)
    tokenizer.save(tmp_path)
    runtime_tokenizer = FasterWhisperTokenizer(Tokenizer.from_file(str(tmp_path / "tokenizer.json")), False)
    assert not {tokenizer.space_id, tokenizer.text_ids["â"]} & set(runtime_tokenizer.non_speech_tokens)


def test_extending_keeps_the_ids_of_used_tokens(whisper_tokenizer, extended_tokenizer):
    kept_ids = {token_id for _, token_id in whisper_tokenizer.text_ids.items() & extended_tokenizer.text_ids.items()}
    assert find_used_token_ids(whisper_tokenizer, LINES) <= kept_ids
    assert TEXT_TOKEN_COUNT - 600 < len(kept_ids) < TEXT_TOKEN_COUNT
    assert len(extended_tokenizer.text_ids) == TEXT_TOKEN_COUNT


def test_extending_shortens_the_encoding(whisper_tokenizer, extended_tokenizer):
    baseline = measure_tokenizer(whisper_tokenizer, LINES).characters_per_token
    assert measure_tokenizer(extended_tokenizer, LINES).characters_per_token > 1.5 * baseline


def test_active_tokens_cover_unseen_words_of_the_alphabet(whisper_tokenizer):
    active_ids = set(select_active_token_ids(whisper_tokenizer, ["აბგ abc"]))
    assert len(active_ids) < 4000

    @given(st.text("აბგabcABC ,1"))
    def check_text(text):
        assert find_used_token_ids(whisper_tokenizer, [text]) <= active_ids

    check_text()


def test_tokens_added_after_the_special_tokens_are_text(whisper_tokenizer):
    spec = whisper_tokenizer.spec
    added_token = {"id": whisper_tokenizer.size, "content": "ŋg", "special": False}
    tokenizer = WhisperTokenizer(spec | {"added_tokens": [*spec["added_tokens"], added_token]})
    token_ids = [tokenizer.text_ids[text_to_token(" a")], tokenizer.first_timestamp_id, added_token["id"]]
    assert tokenizer.decode(token_ids) == "aŋg"
    assert not tokenizer.has_stock_layout
