"""Calling `train` on a directory that already has content."""

import shutil
from pathlib import Path

import pytest
from helpers import read_demo_clips, read_demo_rows, write_corpus, write_rows, write_wav

from buzzasr import BuzzError
from buzzasr.utils.io import lock_directory, read_json, remove_path


def read_results(run_directory):
    paths = [*run_directory.glob("*.json*"), *run_directory.glob("model/**/*")]
    return {path.relative_to(run_directory): path.read_bytes() for path in paths if path.is_file()}


def write_user_file(directory):
    directory.mkdir(exist_ok=True)
    path = directory / "notes.txt"
    path.write_text("user content")
    return path


@pytest.fixture
def finished_run(train_random_model, tmp_path):
    train_random_model()
    return tmp_path / "run"


def test_repeating_a_finished_run_returns_its_summary(train_random_model):
    summary = train_random_model()
    assert train_random_model().seconds == summary.seconds


@pytest.mark.usefixtures("finished_run")
def test_other_settings_are_refused_by_name(train_random_model):
    with pytest.raises(BuzzError, match="seed was not set, and is 1"):
        train_random_model({"seed": 1})


@pytest.mark.usefixtures("finished_run")
def test_another_corpus_is_refused(train_random_model, tmp_path):
    with pytest.raises(BuzzError, match="corpus has changed"):
        train_random_model(corpus=write_corpus(tmp_path / "other", train=10))


def test_a_run_cannot_overwrite_its_base(train_random_model, finished_run):
    with pytest.raises(BuzzError, match="destroy the base"):
        train_random_model(base=finished_run, overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"settings": {"language_token": "xx"}}, "no language token"), ({"minutes": 0.001}, "no time to train")],
)
def test_a_refused_overwrite_keeps_the_old_run(train_random_model, finished_run, options, message):
    expected = read_results(finished_run)
    with pytest.raises(BuzzError, match=message):
        train_random_model(overwrite=True, **options)
    assert read_results(finished_run) == expected


def test_overwrite_replaces_the_model_and_keeps_user_files(train_random_model, finished_run):
    weights_path = finished_run / "model" / "model.safetensors"
    old_weights = weights_path.read_bytes()
    user_path = write_user_file(finished_run)
    train_random_model({"seed": 1}, overwrite=True)
    assert weights_path.read_bytes() != old_weights
    assert user_path.read_text() == "user content"


def test_a_directory_that_is_not_a_run_is_refused(train_random_model, tmp_path):
    (tmp_path / "run" / "model").mkdir(parents=True)
    with pytest.raises(BuzzError, match="not a buzzasr run"):
        train_random_model(overwrite=True)


def test_a_locked_directory_is_refused(train_random_model, tmp_path):
    with lock_directory(tmp_path / "run", ""), pytest.raises(BuzzError, match="Another command"):
        train_random_model()


@pytest.mark.parametrize("name", ["summary.json", "model"])
def test_a_run_with_a_missing_result_is_refused_and_unchanged(train_random_model, finished_run, name):
    remove_path(finished_run / name)
    expected = read_results(finished_run)
    with pytest.raises(BuzzError, match=f"{name} is missing"):
        train_random_model()
    assert read_results(finished_run) == expected


@pytest.mark.slow
def test_an_interrupted_overwrite_keeps_the_old_run_and_resumes(
    train_random_model, finished_run, interrupt_training, get_log_text
):
    user_path = write_user_file(finished_run / "model")
    old_results = read_results(finished_run)
    interrupt_training(lambda: train_random_model({"seed": 1}, overwrite=True), step_count=3)
    assert read_results(finished_run) == old_results

    train_random_model({"seed": 1}, overwrite=True)
    assert "Resuming from step 3" in get_log_text()
    assert read_json(finished_run / "run.json")["config"]["seed"] == 1
    assert user_path.read_text() == "user content"
    assert not (finished_run / "replacement").exists()


@pytest.mark.parametrize("successful_rename_count", range(3))
def test_interrupted_publishing_is_completed_by_the_next_command(
    train_random_model, finished_run, monkeypatch, get_log_text, successful_rename_count
):
    user_path = write_user_file(finished_run / "model")
    original_rename = Path.rename
    renamed_paths = []

    def rename(path, target):
        if len(renamed_paths) == successful_rename_count:
            raise KeyboardInterrupt
        renamed_paths.append(path)
        return original_rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        with pytest.raises(KeyboardInterrupt):
            train_random_model({"max_steps": 2}, overwrite=True)
    assert train_random_model({"max_steps": 2}).steps["total"] == 2
    assert "finished already" in get_log_text()
    assert user_path.read_text() == "user content"


@pytest.mark.slow
@pytest.mark.parametrize("edited_input", ["audio", "text", "base"])
def test_an_input_edit_that_keeps_the_file_size_is_detected(
    train_random_model, random_model_directory, tmp_path, edited_input
):
    [clip] = read_demo_clips("dev", 1)
    paths = {
        "audio": write_wav(tmp_path / "clip.wav", clip),
        "text": tmp_path / "text.txt",
        "base": shutil.copytree(random_model_directory, tmp_path / "base") / "model.safetensors",
    }
    paths["text"].write_text("ახალი სიტყვა\n" * 10_001 + "end", "utf-8")
    write_rows(tmp_path / "corpus" / "train.jsonl", read_demo_rows("train", 4))
    write_rows(tmp_path / "corpus" / "dev.jsonl", [{"audio_filepath": str(paths["audio"]), "text": "ა"}])
    options = {name: tmp_path / name for name in ("corpus", "base", "cache")} | {"text": paths["text"]}
    train_random_model({"max_steps": 1}, **options)
    paths[edited_input].write_bytes(paths[edited_input].read_bytes()[:-3] + b"x\x01\x01")
    with pytest.raises(BuzzError, match=f"content of the {edited_input} has changed"):
        train_random_model({"max_steps": 1}, **options)
    train_random_model({"max_steps": 1}, overwrite=True, **options)
    assert len(list((tmp_path / "cache").glob("base-scores-*.json"))) == 2


def test_user_directories_with_reserved_names_are_kept(train_random_model, finished_run):
    user_paths = [write_user_file(finished_run / name) for name in ("checkpoints", "replacement")]
    train_random_model()
    with pytest.raises(BuzzError, match="Rename it"):
        train_random_model(overwrite=True)
    assert all(path.exists() for path in user_paths)
