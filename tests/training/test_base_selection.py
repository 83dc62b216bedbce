from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import TINY, read_demo_clips, read_demo_rows, write_rows

import buzzasr
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.types import Utterance
from buzzasr.inference.driver import DecodingDriver
from buzzasr.models.device import GB, Hardware
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.text.languages import find_language
from buzzasr.training import base_selection
from buzzasr.training.base_selection import ENCODER_BASE, BaseChoice, choose_base, find_stored_base

CPU = Hardware(torch.device("cpu"))
UTTERANCE = Utterance(Path("absent.wav"), "text", "kat", "corpus", "line 1", duration=6)


@pytest.fixture
def choose(monkeypatch):
    """Choose on a machine that encodes 2 s of audio a second, for an hour of speech by default."""

    def choose(speech_minutes=60, free_gb=16, whisper_cer=100, **changes):
        monkeypatch.setattr(base_selection, "measure_inference_flops", lambda: 97.5e9)
        monkeypatch.setattr(base_selection, "_probe_cer", lambda *_: whisper_cer)
        monkeypatch.setattr(Hardware, "get_free_memory", lambda _: free_gb * GB)
        arguments = {
            "corpus": SimpleNamespace(splits={"train": [UTTERANCE] * 10 * speech_minutes}),
            "language": find_language("ka"),
            "recipe": "auto",
            "minutes": None,
            "overrides": {},
            "teachers": [],
            "unlabeled_files": [],
        }
        return choose_base(SimpleNamespace(**arguments | changes), CPU)

    return choose


@pytest.mark.parametrize("changes", [{}, {"minutes": 11}, {"overrides": {"seed": 1}}, {"whisper_cer": 30}])
def test_a_cpu_gets_the_encoder(changes, choose):
    assert choose(**changes).name == ENCODER_BASE


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"recipe": "full"}, "the recipe full"),
        ({"teachers": ["teacher"]}, "student"),
        ({"overrides": {"tokenizer": "warm"}}, "the setting tokenizer"),
        ({"speech_minutes": 5}, "under 10 minutes"),
        ({"free_gb": 4}, "6 GB"),
        ({"minutes": 5}, "needs --minutes 1"),
        ({"minutes": 11, "unlabeled_files": ["archive.wav"]}, "needs --minutes 4"),
        ({"whisper_cer": 10}, "already knows Georgian"),
    ],
)
def test_whisper_is_chosen_with_its_reason(changes, reason, choose):
    choice = choose(**changes)
    assert choice.name == TINY
    assert reason in choice.reason


def test_the_message_gives_the_download_size_and_the_speed(choose):
    assert "2.3 GB" in str(choose())
    assert "about 2.0 s of audio a second" in str(choose())


@pytest.mark.slow
@pytest.mark.network
def test_the_probe_scores_the_transcripts_that_whisper_writes_as_correct(tmp_path):
    [row] = read_demo_rows("test", 1)
    [transcript] = DecodingDriver.load(TINY, device="cpu").transcribe_clips(read_demo_clips("test", 1), ["it"])
    corpus = load_corpus(write_rows(tmp_path / "train.jsonl", [row | {"text": transcript.text}]), "ita")
    assert base_selection._probe_cer(TINY, corpus.splits["train"], find_language("it")) == 0


def test_unreadable_audio_counts_as_an_unknown_language():
    assert base_selection._probe_cer(TINY, [UTTERANCE, replace(UTTERANCE, text="")], find_language("ka")) == 100


@pytest.mark.slow
def test_a_repeated_command_keeps_the_base_of_its_run(random_model_directory, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("buzzasr.training.train.resolve_model_directory", lambda _: random_model_directory)
    options = {"language": "ka", "out": "run", "recipe": "simple", "settings": {"max_steps": 1, "dev_utterances": 1}}
    buzzasr.train(corpus, **options)
    monkeypatch.setattr("buzzasr.training.train.choose_base", lambda *_: BaseChoice(ENCODER_BASE, "a faster machine"))
    assert buzzasr.train(corpus, **options).base == TINY
    assert find_stored_base(RunDirectory(Path("run")), overwrite=True) is None
