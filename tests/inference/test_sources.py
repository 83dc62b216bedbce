"""The kinds of `audio`, `tier` and `language` that `transcribe` takes."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pympi
import pytest
import torch
from fake_backend import make_speech
from helpers import create_tone, join_clips, write_wav

from buzzasr import BuzzError, transcribe
from buzzasr.cli.main import main
from buzzasr.inference.sources import find_sources

CLIPS = [make_speech("the first speaker"), make_speech("and the second")]


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["transcribe", *map(str, arguments)])
    return exit_info.value.code


def test_audio_in_memory_gives_the_text_of_its_file(fake_model_directory, fake_vad, tmp_path):
    path = write_wav(tmp_path / "a.wav", CLIPS[0])
    content = path.read_bytes()
    pcm = np.frombuffer(content[44:], np.int16)
    samples = pcm / np.float32(2**15)
    pipe = SimpleNamespace(read=io.BytesIO(content).read)
    with path.open("rb") as file:
        inputs = [path, content, io.BytesIO(content), file, pipe, samples, pcm, torch.from_numpy(samples)[None]]
        texts = [result.text for result in transcribe(fake_model_directory, inputs)]
    assert texts == ["the first speaker"] * len(inputs)


@pytest.mark.parametrize("audio", [b"RIFF", io.BytesIO(b"two\nlines"), np.zeros((100, 2), np.float32)])
def test_one_input_is_not_iterated(audio):
    assert len(find_sources(audio)) == 1


def test_an_array_of_paths_is_a_list_of_files():
    assert [source.file for source in find_sources(np.array(["a.wav", "b.wav"]))] == ["a.wav", "b.wav"]


def test_an_array_is_resampled_from_sample_rate():
    [source] = find_sources(create_tone(1, 8000), sample_rate=8000)
    assert np.abs(source.content - create_tone(1))[200:-200].max() < 0.01


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (None, {}, "NoneType is not audio"),
        ([0.1, 0.2], {}, "float is not audio"),
        ((create_tone(1), 16_000), {}, "Audio input 2: int is not audio"),
        ({"array": create_tone(1), "sampling_rate": 16_000}, {}, "dict is not audio"),
        (io.StringIO("text"), {}, "text mode"),
        (np.zeros((2, 2, 2)), {}, "shape"),
        (torch.zeros(9, requires_grad=True), {}, "cannot be converted"),
        (create_tone(1), {"sample_rate": 0}, "sample_rate is 0"),
        (create_tone(1), {"sample_rate": "8k"}, "int sample_rate"),
        (b"\0\0", {"sample_rate": 8000}, "sample_rate is for arrays"),
    ],
)
def test_invalid_audio_raises_before_the_model_loads(audio, options, message):
    with pytest.raises(BuzzError, match=message):
        transcribe("no-model", audio, **options)


def test_unreadable_bytes_and_streams_are_errors_of_their_results(fake_model_directory):
    closed_stream = io.BytesIO()
    closed_stream.close()
    undecodable, closed = transcribe(fake_model_directory, [b"not audio", closed_stream])
    assert "Audio input 1 cannot be decoded" in undecodable.error
    assert "Audio input 2 cannot be read" in closed.error


def test_a_file_without_speech_is_named_in_a_warning(fake_model_directory, tmp_path, capsys, get_log_text):
    paths = [write_wav(tmp_path / "tone.wav", create_tone(2)), write_wav(tmp_path / "zeros.wav", 0 * create_tone(2))]
    assert run_command(fake_model_directory, *paths, "-f", "jsonl") == 0
    [tone_warning], [zeros_warning] = (json.loads(line)["warnings"] for line in capsys.readouterr().out.splitlines())
    assert "tone.wav has sound, but no speech" in tone_warning
    assert "zeros.wav is silent" in zeros_warning
    assert tone_warning in get_log_text()


def test_a_language_that_the_model_lacks_is_rejected(fake_model_directory):
    with pytest.raises(BuzzError, match=r"trained on Georgian \(kat\), not on Quechua"):
        transcribe(fake_model_directory, CLIPS[0], language="que")


@pytest.fixture
def dialogue_path(tmp_path):
    """Two speakers whose intervals overlap, a third who is absent, and a translation."""
    recording, [(_, first_end), (_, second_end)] = join_clips(CLIPS, 1)
    document = pympi.Elan.Eaf()
    document.add_linked_file(write_wav(tmp_path / "dialogue.wav", recording).as_uri(), mimetype="audio/x-wav")
    intervals = {"tx@A": [(0.5, first_end + 0.6)], "tx@B": [(first_end + 0.5, second_end)], "tx@C": [], "ft": [(0, 1)]}
    for tier, spans in intervals.items():
        document.add_tier(tier)
        for start, end in spans:
            document.add_annotation(tier, round(1000 * start), round(1000 * end), "")
    document.to_file(tmp_path / "dialogue.eaf")
    return tmp_path / "dialogue.eaf"


@pytest.mark.parametrize("patterns", [["tx@A", "tx@B"], ["TX@*"], ["tx@*", "tx@B"]])
def test_a_tier_is_selected_once_if_any_pattern_matches(dialogue_path, patterns):
    [source] = find_sources(dialogue_path.parent, patterns)
    assert [interval.tier for interval in source.intervals] == ["tx@A", "tx@B"]


def test_a_tier_pattern_without_a_match_is_rejected(dialogue_path):
    with pytest.raises(BuzzError, match="No document has a tier like 'tx@D'"):
        find_sources(dialogue_path, ["tx@A", "tx@D"])


def test_repeated_tiers_and_formats_are_all_written(fake_model_directory, fake_vad, dialogue_path, tmp_path):
    options = ["--tier", "tx@A", "--tier", "tx@B", "-f", "eaf", "-f", "TextGrid", "-f", "jsonl", "-f", "srt"]
    assert run_command(fake_model_directory, dialogue_path, *options, "--out", tmp_path / "out") == 0
    segments = json.loads((tmp_path / "out" / "dialogue.jsonl").read_text("utf-8"))["segments"]
    document = pympi.Elan.Eaf(tmp_path / "out" / "dialogue.eaf")
    grid = pympi.Praat.TextGrid(tmp_path / "out" / "dialogue.TextGrid")
    assert [segment["tier"] for segment in segments] == ["tx@A", "tx@B"]
    for segment in segments:
        tier = f"buzzasr-{segment['tier']}"
        assert [text for _, _, text in document.get_annotation_data_for_tier(tier)] == [segment["text"]]
        assert [text for _, _, text in grid.get_tier(tier).get_intervals() if text] == [segment["text"]]
        assert segment["words"][0]["text"] in (tmp_path / "out" / "dialogue.srt").read_text("utf-8")


def test_two_formats_cannot_be_printed():
    assert "Give --out DIR, to get srt and eaf" in run_command("no-model", "a.wav", "-f", "srt", "-f", "eaf")
