from dataclasses import replace

import numpy as np
import pytest
from fake_backend import FakeBackend, compute_log_softmax, create_fake_driver

from buzzasr.decoding.types import RescoringWeights, get_decoding_options
from buzzasr.errors import BuzzError
from buzzasr.inference import context
from buzzasr.inference.context import ContextReader
from buzzasr.inference.driver import DecodingDriver
from buzzasr.lm.kneser_ney import estimate_ngram_lm

CHARACTERS = "abcdefghijklmnopqrstuvwxyz '"
LINES = ["the cat sat", "the dog ran", "a man and the sun"]
CLIP = np.ones(8000, np.float32)


class AmbiguousBackend(FakeBackend):
    """Recognises "the sofia ran" in any clip, where the s could also be a z or a k."""

    def encode(self, clips):
        logits = np.zeros((30, 1 + len(CHARACTERS)))
        logits[:, 0] = 20
        for index, character in enumerate("the sofia ran"):
            logits[2 * index, [0, 1 + CHARACTERS.index(character)]] = (0, 20)
        logits[8, [1 + CHARACTERS.index(character) for character in "zk"]] = 18
        return [compute_log_softmax(logits)] * len(clips)


def create_driver(decoding="auto", includes_spaces=True, has_lm=True, **weight_fields):
    lm = estimate_ngram_lm(LINES, includes_spaces) if has_lm else None
    weights = RescoringWeights.create_default(lm).model_copy(update=weight_fields)
    backend = AmbiguousBackend(characters=CHARACTERS, lm=lm, weights=weights, language_tokens={"eng": "en"})
    return DecodingDriver(backend, get_decoding_options(decoding))


def transcribe_prompts(driver, *prompts):
    hotwords = [driver.parse_prompt(prompt) for prompt in prompts]
    transcripts = driver.transcribe_clips([CLIP] * len(prompts), ["en"] * len(prompts), hotwords)
    return [transcript.text.split()[1] for transcript in transcripts]


def read_hotwords(tmp_path, content, characters=CHARACTERS, lm=None):
    path = tmp_path / "names.txt"
    path.write_bytes(content.encode())
    return ContextReader(characters, lm, "eng").read_hotwords(path)


DRIVER_OPTIONS = [
    {},
    {"decoding": "ctc"},
    {"includes_spaces": False},
    {"has_lm": False},
    {"search_ngram": 0.0},
    {"decoder": 4.5, "ngram": 0.0},
    {"head_proposes": False},
]


@pytest.mark.parametrize("options", DRIVER_OPTIONS, ids=str)
def test_each_clip_of_a_batch_follows_its_own_prompt(options):
    words = transcribe_prompts(create_driver(**options), "Zofia, 42!", "", "About Kofia.", "quentin")
    assert words == ["zofia", "sofia", "kofia", "sofia"]


@pytest.mark.parametrize("options", DRIVER_OPTIONS, ids=str)
def test_domain_text_biases_the_result(options, tmp_path):
    path = tmp_path / "domain.txt"
    path.write_text("The Zofia ran.\nWe saw the Zofia.\nIs the Zofia here?\n")
    driver = create_driver(**options)
    assert transcribe_prompts(driver.with_context(text=path), "") == ["zofia"]
    assert transcribe_prompts(driver, "") == ["sofia"]


def test_long_hotword_that_only_begins_like_the_speech_changes_nothing():
    assert transcribe_prompts(create_driver().with_context(hotwords=["the zofia rang"]), "") == ["sofia"]


def test_hotwords_of_the_driver_apply_with_any_prompt_and_decoding():
    driver = create_driver().with_context(hotwords=["Zofia"])
    assert transcribe_prompts(driver, "", "quentin") == ["zofia", "zofia"]
    assert transcribe_prompts(driver.with_ctc_decoding(), "") == ["zofia"]


@pytest.mark.parametrize(
    ("decoding", "has_ctc", "message"), [("auto", False, "CTC head"), ("greedy", True, "--decoding auto")]
)
def test_without_a_ctc_search_hotwords_are_refused_and_a_prompt_is_ignored(decoding, has_ctc, message):
    driver = create_fake_driver(decoding, has_ctc=has_ctc)
    with pytest.raises(BuzzError, match=message):
        driver.with_context(hotwords=["a"])
    assert driver.parse_prompt("a") == ()
    assert driver.with_context() is driver


def test_hotwords_file_is_read_as_people_save_it(tmp_path):
    content = '\ufeff  Addis   Ababa \r\n\r\n"O\'Neil",Jean-Paul;;\tzofia.\r\n- zofia\r\n'
    assert read_hotwords(tmp_path, content) == ("addis ababa", "o'neil", "jean paul", "zofia")


def test_model_with_capitals_keeps_them_and_adds_the_start_of_a_sentence(tmp_path):
    hotwords = read_hotwords(tmp_path, "McKay\nkefir\nZofia\n", CHARACTERS + "MK")
    assert hotwords == ("McKay", "kefir", "Kefir", "zofia")


def test_stray_capital_in_the_alphabet_is_not_used(tmp_path):
    lm = estimate_ngram_lm(LINES * 10 + ["Kim"])
    assert read_hotwords(tmp_path, "Kim\n", CHARACTERS + "K", lm) == ("kim",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("anna\nžofia\n", r"names.txt, line 2: 'žofia' .* alphabet: ž U\+017E"),
        ("1\n" * 7, "line 5: .*\nAnd 2 more"),
        ("\n \n", "names.txt has no hotwords"),
        ("a" * 101, "line 1: a hotword has over 100 characters"),
        (("a" * 100 + "\n") * 1001, "line 1001: the hotwords have over 100,000 characters"),
    ],
    ids=range(5),
)
def test_bad_hotwords_file_is_refused(tmp_path, content, message):
    with pytest.raises(BuzzError, match=message):
        read_hotwords(tmp_path, content)


def test_keywords_stay_phrases_and_a_prompt_is_split_into_words():
    assert create_driver().parse_prompt("Žofia in Rome", ["New York"]) == ("in", "new york", "rome")


def test_long_prompt_is_refused():
    with pytest.raises(BuzzError, match="10,000"):
        create_driver().parse_prompt("a" * 9000, ["b" * 1000])


def test_long_domain_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "MAX_DOMAIN_LINES", 2)
    path = tmp_path / "domain.txt"
    path.write_text("\n".join(LINES))
    with pytest.raises(BuzzError, match=r"domain\.txt: over 2 lines"):
        create_driver().with_context(text=path)


@pytest.mark.parametrize("options", [{}, {"decoding": "ctc"}, {"head_proposes": False}], ids=str)
def test_alternatives_begin_with_the_result(options):
    driver = create_driver(**options)
    best, *others = driver.generate_alternatives(CLIP, "en")
    assert best == "the sofia ran"
    assert others[0] in ("the kofia ran", "the zofia ran")
    assert driver.with_context(hotwords=["kofia"]).generate_alternatives(CLIP, "en")[0] == "the kofia ran"


def test_later_searches_of_a_gpu_batch_are_rescored_with_their_own_prompts():
    driver = create_driver()
    driver.info = replace(driver.info, device_type="cuda")
    driver.backend.max_batch_size = 64
    assert transcribe_prompts(driver, *[""] * 32, "zofia", "") == ["sofia"] * 32 + ["zofia", "sofia"]
