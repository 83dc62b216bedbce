"""`--unlabeled` and `--teacher`, with a small frozen encoder as the base and the teacher."""

import json
from functools import partial

import pytest
from ctc_miniatures import write_miniature
from helpers import join_clips, read_demo_clips, write_corpus, write_wav
from training.run_helpers import read_tensor_files

import buzzasr
from buzzasr.models.serialization import load_bundle
from buzzasr.training import self_training
from buzzasr.training.ctc_recipe import DISTORTION_SETTINGS
from buzzasr.training.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("self-training")]

# The states of a random encoder do not survive distortion.
SETTINGS = dict.fromkeys(DISTORTION_SETTINGS, 0) | {"augmentation_warmup_epochs": 100}
SETTINGS |= {"max_steps": 120, "batch_seconds": 6, "eval_every": 1000, "warmup_steps": 10, "head_rate": 0.004}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A base, a teacher, 12 transcribed clips, and a recording of 40 other clips followed by a dev clip."""
    directory = tmp_path_factory.mktemp("self-training")
    write_miniature("w2v-bert", directory / "base")
    write_corpus(directory / "corpus", train=12, dev=8, test=0)
    settings = SETTINGS | {"max_steps": 130, "cached_clips": 100}
    corpus = write_corpus(directory / "large", train=100, dev=8)
    buzzasr.train(corpus, language="ka", base=directory / "base", out=directory / "teacher", settings=settings)
    (directory / "audio").mkdir()
    clips = read_demo_clips("train", 52)[12:] + read_demo_clips("dev", 1)
    write_wav(directory / "audio" / "archive.wav", join_clips(clips, 1)[0])
    return directory


@pytest.fixture
def train_student(directory, tmp_path, monkeypatch):
    # The demo's synthetic words recur sample for sample, so only whole sentences should count as held out.
    monkeypatch.setattr("buzzasr.corpus.audio_search._MATCH_FRAMES", 1000)

    def train(settings=None, **options):
        defaults = {
            "language": "ka",
            "base": directory / "base",
            "out": tmp_path / "run",
            "unlabeled": directory / "audio",
            "teacher": directory / "teacher",
            "device": "cpu",
        }
        return buzzasr.train(directory / "corpus", **defaults | options, settings=SETTINGS | (settings or {}))

    return train


def test_a_student_beats_the_supervised_model(train_student, directory, tmp_path, get_log_text):
    summary = train_student()
    supervised, student = summary.rounds
    assert student["cer"] < supervised["cer"]
    assert student["selected"]
    assert summary.data["utterances"] == 12
    assert "hours that a model transcribed" in (tmp_path / "run" / "model" / "README.md").read_text()
    assert "left out as dev or test speech: 0" not in get_log_text()
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_the_supervised_model_stands_without_a_gain(train_student, tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "_get_error_rate", lambda _: 10)
    summary = train_student({"max_steps": 3})
    train_student({"max_steps": 3}, unlabeled=(), teacher=(), out=tmp_path / "plain")
    assert [row["selected"] for row in summary.rounds] == [True, False]
    assert read_tensor_files(tmp_path / "run") == read_tensor_files(tmp_path / "plain")


def test_pseudo_labels_stay_out_of_the_alphabet_and_the_language_model(train_student, tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "_get_error_rate", lambda summary: -summary.data.get("pseudo_labeled_hours", 0))
    assert train_student({"max_steps": 3}).rounds[1]["selected"]
    train_student({"max_steps": 3}, unlabeled=(), teacher=(), out=tmp_path / "plain")
    student, plain = (load_bundle(tmp_path / name / "model") for name in ("run", "plain"))
    assert student.model.ctc_head.characters == plain.model.ctc_head.characters
    assert student.lm.counts.tolist() == plain.lm.counts.tolist()


def test_an_interrupted_round_resumes(train_student, interrupt_training, tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "_get_error_rate", lambda summary: -summary.data.get("pseudo_labeled_hours", 0))
    train = partial(train_student, {"max_steps": 4})
    train(out=tmp_path / "whole")
    # The first interruption is in round 0, which resumes after that step, so the second is in round 1.
    interrupt_training(train)
    interrupt_training(train)
    steps = []
    train_step = Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda *arguments: steps.append(1) or train_step(*arguments))
    train()
    assert len(steps) == 2
    assert read_tensor_files(tmp_path / "run") == read_tensor_files(tmp_path / "whole")


def test_self_training_labels_with_the_previous_round(train_student, directory, keep_trained_model, monkeypatch):
    error_rates = iter(range(100))
    monkeypatch.setattr(self_training, "_get_error_rate", lambda _: next(error_rates))
    summary = train_student({"max_steps": 1}, base=directory / "teacher", teacher=())
    hours = [row["pseudo_labeled_hours"] for row in summary.rounds]
    assert 0 == hours[0] < hours[1] < hours[2]


def test_a_whisper_learns_from_a_teacher(train_student, random_model_directory, keep_trained_model, tmp_path):
    summary = train_student({"max_steps": 2, "dev_utterances": 1}, base=random_model_directory)
    assert summary.rounds[1]["pseudo_labeled_hours"] > 0.01
    assert json.loads((tmp_path / "run" / "run.json").read_text())["config"]["tokenizer"] == "romanised"


def test_other_recordings_make_another_run(train_student, tmp_path):
    train_student({"max_steps": 1})
    with pytest.raises(buzzasr.BuzzError, match="unlabeled audio has changed"):
        train_student({"max_steps": 1}, unlabeled=write_wav(tmp_path / "other.wav", read_demo_clips("test", 1)[0]))


def test_a_teacher_needs_recordings(train_student):
    with pytest.raises(buzzasr.BuzzError, match="Give --unlabeled too"):
        train_student(unlabeled=())


def test_a_teacher_of_another_language_is_refused_before_training(train_student, tmp_path):
    with pytest.raises(buzzasr.BuzzError, match="was not trained on Amharic"):
        train_student(language="am")
    assert not (tmp_path / "run" / "run.json").exists()
