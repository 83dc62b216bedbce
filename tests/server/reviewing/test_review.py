"""The review server, through the requests that its page sends."""

import base64
import errno
import io
import json
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import review_helpers
from fake_backend import FakeBackend
from fake_model import write_fake_model
from review_helpers import DOUBTFUL_TEXT, TEXTS, ReviewClient, patch_model, read_training_texts, write_recording

import buzzasr
from buzzasr.audio import SAMPLE_RATE, open_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.errors import BuzzError
from buzzasr.server.reviewing.database import DATABASE_NAME, REVIEW_FORMAT
from buzzasr.server.reviewing.session import ReviewSession


def undo_last_change(client):
    return client.post(f"changes/{client.get_json('changes')['change_ids'][-1]}/undo")


@contextmanager
def run_review_process(model_directory, audio_directory, output_directory):
    arguments = ["review", model_directory, audio_directory, "--out", output_directory, "--port", "0"]
    command = [sys.executable, review_helpers.__file__, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
            with ReviewClient(url) as client:
                yield process, client
        finally:
            process.kill()


def test_the_queue_spans_all_files_and_starts_with_the_most_doubtful(start_review, audio_directory):
    write_recording(audio_directory / "z" / "other.wav", ["fine", "sss sss"])
    with start_review() as client:
        assert client.wait_for_status()["segment_count"] == 5
        assert client.list_queue_texts()[:2] == ["sss sss", DOUBTFUL_TEXT]
        client.send_edit(client.find_segment("sss sss"), "skip")
        assert client.list_queue_texts()[-1] == "sss sss"


def test_only_confirmed_segments_are_training_text(client, output_directory):
    assert read_training_texts(output_directory) == []
    client.send_edit(client.find_segment(DOUBTFUL_TEXT), "confirm", text="good morning")
    client.send_edit(client.find_segment("hello world"), "draft", text="half a corr")
    client.send_edit(client.find_segment("thank you"), "split", text="thanks", second_text="you")
    corpus = load_corpus(output_directory, "kat")
    [utterance] = corpus.splits["train"]
    assert utterance.text == "good morning"
    assert utterance.audio.is_file()
    assert utterance.offset == pytest.approx(4.88, abs=0.1)
    assert len(corpus.unlabeled) == 3


def test_a_merge_includes_drafts_and_its_undo_restores_them(client):
    client.send_edit(client.find_segment("hello world"), "draft", text="hello all")
    client.send_edit(client.find_segment(DOUBTFUL_TEXT), "merge", neighbor="previous")
    assert client.list_queue_texts() == [f"hello all {DOUBTFUL_TEXT}", "thank you"]
    undo_last_change(client).raise_for_status()
    assert client.list_queue_texts() == ["hello all", DOUBTFUL_TEXT, "thank you"]


def test_a_segment_has_audio_and_alternatives(client):
    segment = client.find_segment(DOUBTFUL_TEXT)
    clip = client.get_json(f"segments/{segment['id']}/audio")
    with open_audio(io.BytesIO(base64.b64decode(clip["flac"])), "clip") as track:
        assert SAMPLE_RATE * clip["seconds"] == pytest.approx(len(track.read_samples()))
    assert clip["start"] < segment["start"] < segment["end"] < clip["start"] + clip["seconds"]
    alternatives = client.get_json(f"segments/{segment['id']}/alternatives")["alternatives"]
    assert "z" in alternatives[0]
    assert DOUBTFUL_TEXT not in alternatives


def test_of_concurrent_edits_exactly_one_is_accepted(client, output_directory):
    segment = client.find_segment("hello world")

    def confirm_text(text):
        return client.post(f"segments/{segment['id']}/confirm", data={"revision": 0, "text": text}).status_code

    with ThreadPoolExecutor(4) as pool:
        statuses = dict(zip("abcd", pool.map(confirm_text, "abcd"), strict=True))
    assert sorted(statuses.values()) == [200, 409, 409, 409]
    assert [statuses[text] for text in read_training_texts(output_directory)] == [200]


def test_a_stale_tab_cannot_replace_a_draft_or_undo_later_work(client):
    segment = client.find_segment("hello world")
    client.send_edit(segment, "draft", text="first tab")
    client.send_edit(segment, "confirm", expected_status=409, text="second tab")
    change = client.send_edit(client.find_segment("first tab"), "confirm", text="first tab")
    client.send_edit(client.get_json(f"segments/{change['segment_id']}"), "draft", text="later")
    assert undo_last_change(client).status_code == 409
    assert client.get_json(f"segments/{segment['id']}")["text"] == "later"


@pytest.mark.slow
def test_edits_and_their_undo_survive_sigkill(model_directory, audio_directory, output_directory):
    with run_review_process(model_directory, audio_directory, output_directory) as (_, client):
        client.send_edit(client.find_segment("hello world"), "draft", text="a draft")
        client.send_edit(client.find_segment(DOUBTFUL_TEXT), "confirm", text="good morning")
    assert read_training_texts(output_directory) == ["good morning"]
    with run_review_process(model_directory, audio_directory, output_directory) as (process, client):
        assert client.list_queue_texts() == ["a draft", "thank you"]
        undo_last_change(client).raise_for_status()
        process.send_signal(signal.SIGINT)
        log = process.stderr.read()
    assert "Checked: 0 of 3 segments" in log
    assert "Traceback" not in log
    assert read_training_texts(output_directory) == []


def test_a_moved_review_resumes_without_transcribing(start_review, backend, tmp_path):
    with start_review() as client:
        client.send_edit(client.find_segment("thank you"), "confirm", text="thanks")
    backend.encoded_batches.clear()
    audio, out = (shutil.copytree(tmp_path / name, tmp_path / "copy" / name) for name in ("audio", "corrections"))
    with start_review(audio=audio, out=out) as client:
        assert client.wait_for_status()["checked_count"] == 1
        assert len(client.get_json("changes")["change_ids"]) == 1
    assert backend.encoded_batches == []


def test_the_first_file_can_be_edited_while_the_next_is_transcribed(start_review, audio_directory, monkeypatch):
    write_recording(audio_directory / "z.wav", ["last file"])
    may_continue = threading.Event()
    add_transcription = ReviewSession.add_transcription

    def add_and_wait(*arguments):
        add_transcription(*arguments)
        assert may_continue.wait(60)

    monkeypatch.setattr(ReviewSession, "add_transcription", add_and_wait)
    with start_review() as client:
        status = client.wait_for_status(lambda status: status["queue"])
        assert status["is_transcribing"]
        client.send_edit({"id": status["queue"][0]["id"], "revision": 0}, "confirm", text="early")
        may_continue.set()
        assert client.find_segment("last file")["recording"] == "z.wav"


def test_another_model_replaces_only_untouched_segments(start_review, output_directory, tmp_path, monkeypatch):
    with start_review() as client:
        client.send_edit(client.find_segment("hello world"), "confirm", text="hello all")
        client.send_edit(client.find_segment("thank you"), "draft", text="a draft")
    patch_model(monkeypatch, FakeBackend(characters="abcdefghijklmnopqrztuvwxys "))
    with start_review(model=write_fake_model(tmp_path / "second", {"kat": "en"})) as client:
        client.wait_for_status()
        assert client.list_queue_texts() == ["a draft", "good zzz morning"]
    assert read_training_texts(output_directory) == ["hello all"]


def test_the_output_of_transcribe_is_opened_as_it_is(
    start_review, backend, model_directory, audio_directory, output_directory
):
    buzzasr.transcribe(model_directory, audio_directory, out=output_directory)
    backend.encoded_batches.clear()
    with start_review() as client:
        client.wait_for_status()
        assert client.list_queue_texts()[0] == DOUBTFUL_TEXT
    assert backend.encoded_batches == []


def test_a_change_by_another_program_is_kept(client, output_directory):
    segment = client.find_segment("thank you")
    path = output_directory / "talk.jsonl"
    path.write_text(path.read_text().replace("hello world", "hello editor"))
    client.send_edit(segment, "confirm", text="thanks")
    assert read_training_texts(output_directory) == ["hello editor", "thanks"]


def test_a_damaged_database_loses_no_confirmed_text(start_review, output_directory):
    with start_review() as client:
        client.send_edit(client.find_segment("thank you"), "confirm", text="thanks")
        client.send_edit(client.find_segment("hello world"), "confirm", text="")
    (output_directory / DATABASE_NAME).write_text("not a database" * 100)
    with pytest.raises(BuzzError, match="If it is damaged, delete it"), start_review():
        pass
    (output_directory / DATABASE_NAME).unlink()
    with start_review() as client:
        assert client.wait_for_status()["checked_count"] == 2
        assert client.list_queue_texts() == [DOUBTFUL_TEXT]


def test_a_database_of_a_later_release_is_refused(start_review, output_directory):
    output_directory.mkdir()
    with closing(sqlite3.connect(output_directory / DATABASE_NAME)) as connection:
        connection.execute(f"PRAGMA user_version = {REVIEW_FORMAT + 1}")
    with pytest.raises(BuzzError, match="Upgrade buzzasr"), start_review():
        pass


def test_an_edit_on_a_full_disk_is_reported_and_can_be_repeated(client, output_directory, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    segment = client.find_segment("thank you")
    with monkeypatch.context() as context:
        context.setattr("buzzasr.utils.io.sync_files", fail_to_write)
        assert "No space" in client.send_edit(segment, "confirm", expected_status=507, text="a")["error"]["message"]
    client.send_edit(segment, "confirm", text="thanks")
    assert read_training_texts(output_directory) == ["thanks"]


def test_unreadable_and_changed_recordings_are_reported(start_review, audio_directory, output_directory):
    (audio_directory / "broken.wav").write_text("not audio")
    with start_review() as client:
        status = client.wait_for_status()
        assert status["segment_count"] == len(TEXTS)
        assert "broken.wav cannot be decoded" in status["errors"][0]
    write_recording(audio_directory / "talk.wav", ["other words"])
    with start_review() as client:
        status = client.wait_for_status()
        assert status["queue"] == []
        assert "talk.wav has changed" in status["errors"][0]
    assert json.loads((output_directory / "talk.jsonl").read_text())["text"] == " ".join(TEXTS)


def test_requests_follow_the_servers_rules(start_review):
    with start_review() as client:
        segment = client.find_segment("thank you")
        assert client.get("status", headers={"Origin": "http://other.invalid"}).status_code == 403
        assert "default-src 'self'" in client.get(client.page_url).headers["content-security-policy"]
        client.send_edit(segment, "confirm", expected_status=413, text="a" * 300_000)
        assert "5000" in client.send_edit(segment, "draft", expected_status=400, text="a" * 5001)["error"]["message"]
        assert client.get("segments/999").status_code == 400
        assert client.get(f"segments/{10**30}").status_code == 400
    with start_review(api_key="secret") as client, ReviewClient(client.page_url) as keyless_client:
        assert keyless_client.get(f"segments/{segment['id']}/audio").status_code == 401
        assert client.get(f"segments/{segment['id']}/audio").status_code == 200


def test_bad_arguments_are_refused(client, start_review, tmp_path):
    for options, message in [
        ({}, "Another review is running"),
        ({"audio": tmp_path / "absent.wav"}, "absent.wav is not a file"),
        ({"audio": []}, "audio is empty"),
    ]:
        with pytest.raises(BuzzError, match=message), start_review(**options):
            pass


def test_non_speech_is_neither_trained_on_nor_counted_as_lost(client, output_directory):
    client.send_edit(client.find_segment("thank you"), "confirm", text="thanks")
    client.send_edit(client.find_segment("hello world"), "confirm", text="")
    written = buzzasr.data.prepare(output_directory, language="kat", out=output_directory.with_name("prepared"))
    assert read_training_texts(output_directory.with_name("prepared")) == ["thanks"], written
