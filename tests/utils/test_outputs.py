import os
import re
import threading
from itertools import count
from pathlib import Path

import pytest
from helpers import read_demo_clips, read_demo_rows, write_corpus, write_rows, write_wav

import buzzasr
from buzzasr import BuzzError
from buzzasr.utils.outputs import stage_directory, stage_file, write_output


def read_tree(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


def test_an_existing_file_is_replaced_only_with_overwrite(tmp_path):
    write_output(tmp_path / "a", "first", overwrite=False)
    with pytest.raises(BuzzError, match="--overwrite"):
        write_output(tmp_path / "a", "second", overwrite=False)
    assert read_tree(tmp_path) == {"a": "first"}
    write_output(tmp_path / "a", "third", overwrite=True)
    assert read_tree(tmp_path) == {"a": "third"}


def test_write_output_works_without_hard_links(tmp_path, monkeypatch):
    def refuse_link(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse_link)
    write_output(tmp_path / "a", "first", overwrite=False)
    assert read_tree(tmp_path) == {"a": "first"}


def test_a_symbolic_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_output(tmp_path / "link", "text", overwrite=False)
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "text"


def test_a_fifo_is_written_through(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    threading.Thread(target=write_output, args=[tmp_path / "fifo", "text", False], daemon=True).start()
    assert (tmp_path / "fifo").read_text() == "text"
    assert (tmp_path / "fifo").is_fifo()


def test_a_concurrently_created_file_and_the_output_are_both_kept(tmp_path):
    def write_during_staging():
        with stage_file(tmp_path / "model.bin", overwrite=False) as staged_path:
            staged_path.write_text("output")
            (tmp_path / "model.bin").write_text("other")

    with pytest.raises(BuzzError, match=r"model-2\.bin"):
        write_during_staging()
    assert read_tree(tmp_path) == {"model.bin": "other", "model-2.bin": "output"}


def test_an_empty_directory_is_filled_and_not_renamed_onto(tmp_path):
    inode = tmp_path.stat().st_ino
    with stage_directory(tmp_path, "marker", overwrite=False) as staged_directory:
        (staged_directory / "marker").write_text("new")
    assert read_tree(tmp_path) == {"marker": "new"}
    assert tmp_path.stat().st_ino == inode


def test_overwriting_a_directory_keeps_the_users_files(tmp_path):
    (tmp_path / "marker").write_text("old")
    (tmp_path / "notes").write_text("user")
    with stage_directory(tmp_path, "marker", overwrite=True) as staged_directory:
        (staged_directory / "marker").write_text("new")
    assert read_tree(tmp_path) == {"marker": "new", "notes": "user"}


def test_a_directory_without_the_marker_is_never_overwritten(tmp_path):
    (tmp_path / "notes").write_text("user")
    with pytest.raises(BuzzError, match="not an earlier output"), stage_directory(tmp_path, "marker", overwrite=True):
        pass


def test_staging_removes_a_killed_commands_files_and_refuses_a_concurrent_command(tmp_path):
    (tmp_path / ".partial-out" / ".partial-old").mkdir(parents=True)
    with stage_file(tmp_path / "out", overwrite=False) as staged_path:
        staged_path.write_text("complete")
        with pytest.raises(BuzzError, match="Another command"), stage_file(tmp_path / "out", overwrite=False):
            pass
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    ("name", "overwrite"), [("corpus/train.jsonl", False), ("corpus/train.jsonl", True), ("notes.txt", False)]
)
def test_evaluate_replaces_no_manifest_and_no_other_file(random_model_directory, tmp_path, name, overwrite):
    write_corpus(tmp_path / "corpus")
    (tmp_path / "notes.txt").write_text("user")
    expected = read_tree(tmp_path)
    with pytest.raises(BuzzError, match=name):
        buzzasr.evaluate(
            random_model_directory,
            tmp_path / "corpus/test.jsonl",
            language="ka",
            out=tmp_path / name,
            overwrite=overwrite,
        )
    assert read_tree(tmp_path) == expected


def test_prepare_never_overwrites_its_own_input(tmp_path):
    buzzasr.data.prepare(write_corpus(tmp_path / "corpus", 3), language="ka", out=tmp_path / "prepared")
    with pytest.raises(BuzzError, match="replace the input"):
        buzzasr.data.prepare(tmp_path / "prepared", language="ka", out=tmp_path / "prepared", overwrite=True)


def test_a_prepared_corpus_holds_no_absolute_path(tmp_path):
    rows = read_demo_rows("train", 6)
    missing_rows = [rows[0] | {"audio_filepath": name} for name in ("clips/missing.wav", "/other/private/missing2.wav")]
    write_rows(tmp_path / "corpus" / "train.jsonl", [*rows, rows[1], *missing_rows])
    buzzasr.data.prepare(tmp_path / "corpus", language="ka", out=tmp_path / "prepared")
    text = "".join(path.read_text("utf-8") for path in (tmp_path / "prepared").glob("*.json*"))
    assert '"origin": "corpus/train.jsonl, line 8"' in text
    assert "corpus/clips/missing.wav" in text
    assert not re.search(r'[" ]/\w', text)


def test_prepare_never_overwrites_the_audio_that_it_reads(tmp_path):
    buzzasr.data.prepare(write_corpus(tmp_path / "corpus", 3), language="ka", out=tmp_path / "prepared")
    write_rows(tmp_path / "fixed/train.jsonl", [{"audio_filepath": "../prepared/audio/000/0000001.flac", "text": "ა"}])
    with pytest.raises(BuzzError, match="replace the input"):
        buzzasr.data.prepare(tmp_path / "fixed", language="ka", out=tmp_path / "prepared", overwrite=True)


def test_overwriting_removes_stale_files_and_keeps_the_users_nested_files(tmp_path):
    (tmp_path / "audio").mkdir()
    for name in ("marker", "audio/1.flac", "audio/2.flac", "audio/user.wav"):
        (tmp_path / name).write_text("old")
    with stage_directory(tmp_path, "marker", overwrite=True, stale_pattern="audio/*.flac") as staged_directory:
        (staged_directory / "audio").mkdir()
        for name in ("marker", "audio/1.flac"):
            (staged_directory / name).write_text("new")
    assert read_tree(tmp_path) == {"marker": "new", "audio/1.flac": "new", "audio/user.wav": "old"}


@pytest.mark.parametrize("failing_rename", range(4))
def test_a_failed_overwrite_restores_the_old_output(tmp_path, monkeypatch, failing_rename):
    original_rename = Path.rename
    rename_numbers = count()

    def rename(self, target):
        if next(rename_numbers) == failing_rename:
            raise PermissionError
        return original_rename(self, target)

    def write_files(directory, text):
        for name in ("marker", "data"):
            (directory / name).write_text(text)

    write_files(tmp_path, "old")
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(PermissionError), stage_directory(tmp_path, "marker", overwrite=True) as staged_directory:
        write_files(staged_directory, "new")
    assert read_tree(tmp_path) == {"marker": "old", "data": "old"}


def test_evaluate_never_overwrites_a_table_that_it_reads(random_model_directory, tmp_path):
    write_wav(tmp_path / "clip.wav", read_demo_clips("test", 1)[0])
    (tmp_path / "metadata.csv").write_text("file,text\nclip.wav,a\n")
    with pytest.raises(BuzzError, match="replace the input"):
        buzzasr.evaluate(
            random_model_directory,
            tmp_path,
            language="ka",
            split="train",
            out=tmp_path / "metadata.csv",
            overwrite=True,
        )
