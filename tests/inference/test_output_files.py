"""Repeating `transcribe --out`, and reading its files back as a corpus."""

import os
import shutil
from pathlib import Path

import pympi
import pytest
from fake_backend import make_speech
from fake_model import load_fake_backend, patch_vad, write_fake_model
from helpers import create_tone, join_clips, write_wav
from hypothesis import given, settings
from hypothesis import strategies as st

from buzzasr import BuzzError, transcribe
from buzzasr.corpus.loading import load_corpus
from buzzasr.inference.output_files import plan_outputs, record_printed_results
from buzzasr.inference.sources import find_sources
from buzzasr.transcripts.index import INDEX_NAME, find_recording
from buzzasr.transcripts.types import Segment, Transcription
from buzzasr.transcripts.writers import render_transcription

TIMED_FORMATS = ["jsonl", "tsv", "srt", "vtt", "textgrid", "eaf"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_recordings(*names):
    """Write a WAV file with distinct content and no speech for each of `names`."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_wav(name, create_tone(0.1 + sum(name.encode()) / 16_000))


def write_pending_outputs(audio, out="out", overwrite=False):
    """Do what `transcribe` does with `out`, with each input's path as its text. Returns the paths that were written."""
    plans = plan_outputs(find_sources(audio), Path(out), ["txt"], overwrite)
    for plan in plans:
        plan.repair_outputs()
        plan.write_result(Transcription(plan.source.file, Path(plan.source.name).as_posix(), []))
    return [plan.paths["txt"].name for plan in plans if plan.pending_formats]


def read_texts(directory="out"):
    return {path.name: path.read_text("utf-8").strip() for path in Path(directory).glob("*.txt")}


def test_a_repeated_command_keeps_corrections_and_transcribes_new_inputs(fake_model_directory, get_log_text):
    write_recordings("in/a.wav")
    transcribe(fake_model_directory, "in", format="txt", out="out")
    Path("out/a.txt").write_text("corrected")
    write_recordings("in/b.wav")
    results = transcribe(fake_model_directory, "in", format="txt", out="out")
    assert [(result.skipped, result.error) for result in results] == [(True, None), (False, None)]
    assert [result.outputs for result in results] == [[str(Path("out/a.txt"))], [str(Path("out/b.txt"))]]
    assert read_texts() == {"a.txt": "corrected", "b.txt": ""}
    assert "Skipped 1 of 2 inputs" in get_log_text()


def test_no_model_is_loaded_if_every_output_exists():
    write_recordings("in/a.wav")
    write_pending_outputs("in")
    assert transcribe("no-model", "in", format="txt", out="out")[0].skipped


def test_only_a_missing_format_is_written(fake_model_directory):
    write_recordings("in/a.wav")
    write_pending_outputs("in")
    [result] = transcribe(fake_model_directory, "in", format=["txt", "vtt"], out="out")
    assert not result.skipped
    assert read_texts() == {"a.txt": "in/a.wav"}
    assert Path("out/a.vtt").is_file()


def test_a_file_that_appears_during_the_command_is_kept(fake_model_directory):
    write_recordings("in/a.wav", "in/b.wav", "in/c.wav")
    results = transcribe(
        fake_model_directory,
        "in",
        format="txt",
        out="out",
        on_result=lambda _: Path("out/b.txt").write_text("external"),
    )
    assert [result.skipped for result in results] == [False, True, False]
    assert "b.txt appeared while the command ran" in results[1].warnings[-1]
    assert find_recording(Path("out/b.txt")) is None


def test_a_transcript_without_an_index_is_kept():
    write_recordings("in/a.wav", "in/b.wav")
    Path("out").mkdir()
    Path("out/a.txt").write_text("manual")
    write_pending_outputs("in")
    assert read_texts() == {"a.txt": "manual", "b.txt": "in/b.wav"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_new_input_with_an_existing_stem_does_not_rename_outputs(overwrite):
    write_recordings("in/a.wav")
    write_pending_outputs("in")
    write_recordings("in/a.mp3")
    write_pending_outputs("in", overwrite=overwrite)
    assert read_texts() == {"a.txt": "in/a.wav", "a.mp3.txt": "in/a.mp3"}


RECORDING_NAMES = ["x/a.wav", "x/a.mp3", "x/A.flac", "y/a.wav", "z/a.wav", "x/a.wav.wav", "x/a.wav-2.wav"]


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from(RECORDING_NAMES), unique=True, min_size=1), min_size=1, max_size=4))
def test_any_sequence_of_commands_transcribes_each_input_exactly_once(tmp_path_factory, commands):
    directory = tmp_path_factory.mktemp("series")
    write_recordings(*(str(directory / name) for name in RECORDING_NAMES))
    inputs = [[directory / name for name in names] for names in commands]
    written_names = [name for paths in inputs for name in write_pending_outputs(paths, directory / "out")]
    expected_texts = sorted({path.as_posix() for paths in inputs for path in paths})
    assert sorted(read_texts(directory / "out").values()) == expected_texts
    assert len(written_names) == len(expected_texts)


def test_moved_recordings_are_skipped_and_linked_again():
    write_recordings("in/a.wav")
    write_pending_outputs("in")
    shutil.move("in", "archive")
    assert write_pending_outputs("archive") == []
    assert find_recording(Path("out/a.txt")).audio.samefile("archive/a.wav")


def test_a_recording_that_changed_is_an_error_and_its_transcript_is_kept():
    write_recordings("in/a.wav", "in/b.wav")
    write_pending_outputs("in")
    Path("in/a.wav").write_bytes(Path("in/a.wav").read_bytes()[:-2] + b"\1\1")
    for name in ("in/a.wav", "in/b.wav"):
        os.utime(name, (0, 0))
    changed, unchanged = transcribe("no-model", "in", format="txt", out="out")
    assert "a.wav has changed since" in changed.error
    assert unchanged.skipped
    assert read_texts()["a.txt"] == "in/a.wav"


def test_the_staging_files_of_a_killed_command_are_removed():
    write_recordings("in/a.wav", "in/b.wav")
    write_pending_outputs("in/a.wav")
    for name in ("a.txt", "b.txt"):
        Path(f"out/.partial-{name}/.partial-x").mkdir(parents=True)
    with Path("out", INDEX_NAME).open("a") as index:
        index.write('\n{"output": "b.t')
    assert write_pending_outputs("in") == ["b.txt"]
    assert sorted(os.listdir("out")) == [INDEX_NAME, "a.txt", "b.txt"]
    assert find_recording(Path("out/b.txt")).audio.samefile("in/b.wav")


def test_audio_without_a_path_is_never_skipped():
    write_pending_outputs(create_tone(1))
    with pytest.raises(BuzzError, match=r"audio-1\.txt exists already"):
        write_pending_outputs(create_tone(2))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Outputs of relative inputs in every format, and the expected (audio, start, text) of each segment."""
    directory = tmp_path_factory.mktemp("project")
    model = write_fake_model(directory / "model", {"kat": "ka"})
    clips = [make_speech(f"sentence number {word}") for word in ("one", "two", "three", "four")]
    (directory / "field/in/day 2").mkdir(parents=True)
    write_wav(directory / "field/in/a.wav", join_clips(clips[:2], 2)[0])
    write_wav(directory / "field/in/day 2/a.wav", join_clips(clips[2:3], 1)[0])
    write_wav(directory / "field/in/silence.wav", 0 * create_tone(1))
    write_wav(directory / "field/linked.wav", join_clips(clips[3:], 3)[0])
    document = pympi.Elan.Eaf()
    document.add_linked_file((directory / "field/linked.wav").as_uri(), mimetype="audio/x-wav", time_origin="2000")
    document.to_file(directory / "field/story.eaf")
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_vad(monkeypatch)
        monkeypatch.setattr("buzzasr.inference.driver.load_backend", load_fake_backend)
        monkeypatch.chdir(directory / "field")
        for format in TIMED_FORMATS:
            results = transcribe(model, ["in", "story.eaf"], format=format, out=f"../texts/{format}")
    recordings = {"story.eaf": ("linked.wav", 2)}
    expected = []
    for result in results:
        audio, offset = recordings.get(result.file, (result.file, 0))
        expected += [(Path("field", audio), offset + segment.start, segment.text) for segment in result.segments]
    # The links are relative, so they stay valid when the whole directory moves.
    return Path(shutil.move(directory, directory.with_name("moved-project"))).resolve(), sorted(expected)


@pytest.mark.parametrize("format", TIMED_FORMATS)
def test_every_timed_format_reads_back_as_unlabeled_spans_of_its_audio(project, format):
    directory, expected = project
    corpus = load_corpus([directory / "texts" / format], "kat")
    utterances = sorted(corpus.unlabeled, key=lambda utterance: (utterance.audio.resolve(), utterance.offset))
    assert len(expected) >= 4
    assert not any(corpus.splits.values())
    expected_paths, expected_offsets, _ = map(list, zip(*expected, strict=True))
    assert [utterance.audio.resolve().relative_to(directory) for utterance in utterances] == expected_paths
    assert [utterance.offset for utterance in utterances] == pytest.approx(expected_offsets, abs=0.002)


@pytest.mark.parametrize("format", ["txt", "srt"])
def test_output_that_is_redirected_to_a_file_is_indexed_as_machine_text(format, monkeypatch):
    write_recordings("a.wav")
    result = Transcription("a.wav", "a guess", [Segment(0, 0.1, "a guess")])
    with open(f"a.{format}", "w") as file, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", file)
        record_printed_results([result], format)
        file.write(render_transcription(result, format))
    assert len(load_corpus(".", "eng").unlabeled) == 1
