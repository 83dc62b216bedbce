"""`evaluate`, and its exclusion of audio that the model was trained on."""

import shutil

import av
import pytest
from fake_backend import make_speech
from helpers import read_demo_clips, read_demo_rows, read_rows, write_rows, write_wav

import buzzasr
from buzzasr import BuzzError


@pytest.fixture(scope="module")
def run_directory(random_model_directory, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    settings = {"max_steps": 1, "dev_utterances": 1}
    buzzasr.train(corpus, language="ka", out=directory, base=random_model_directory, recipe="full", settings=settings)
    return directory


def encode_clip(path, samples, codec):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = 16_000
        container.mux(stream.encode(frame) + stream.encode())
    return {"audio_filepath": str(path), "text": "სხვა"}


def evaluate_with_unseen_rows(model, directory, rows, **options):
    write_rows(directory / "test.jsonl", [*rows, *read_demo_rows("test", 2)])
    return buzzasr.evaluate(model, directory, out=directory / "results.txt", **options)


def write_test_split(directory, references_by_speech):
    directory.mkdir()
    rows = [
        {"audio_filepath": str(write_wav(directory / f"{speech}.wav", make_speech(speech))), "text": reference}
        for speech, reference in references_by_speech.items()
    ]
    return write_rows(directory / "test.jsonl", rows).parent


@pytest.fixture
def corpora(tmp_path, monkeypatch):
    """Two sources, with 1 character error in 12. One row has no audio."""
    monkeypatch.chdir(tmp_path)
    first = write_test_split(tmp_path / "first", {"abc": "abc", "def": "dxf"})
    second = write_test_split(tmp_path / "second", {"ghijkl": "ghijkl", "mno": "mno"})
    (second / "mno.wav").unlink()
    return [first, second]


def test_each_source_and_their_total_are_scored(fake_model_directory, corpora):
    result = buzzasr.evaluate(fake_model_directory, corpora)
    assert {name: scores.utterances for name, scores in result.sources.items()} == {"first": 2, "second": 1}
    assert result.characters == sum(scores.characters for scores in result.sources.values())
    assert result.cer == pytest.approx(100 / 12)


def test_unusable_rows_are_counted(fake_model_directory, corpora):
    assert buzzasr.evaluate(fake_model_directory, corpora).left_out == {"missing audio": 1}


def test_the_results_file_has_each_utterances_errors(fake_model_directory, corpora):
    rows = read_rows(buzzasr.evaluate(fake_model_directory, corpora).results)
    assert {row["hypothesis"]: row["character_errors"] for row in rows} == {"abc": 0, "def": 1, "ghijkl": 0}


def test_each_evaluation_gets_a_new_results_file(fake_model_directory, corpora):
    assert len({buzzasr.evaluate(fake_model_directory, corpora).results for _ in range(2)}) == 2


def test_a_stock_model_needs_a_language(random_model_directory, corpus):
    with pytest.raises(BuzzError, match="Give --language"):
        buzzasr.evaluate(random_model_directory, corpus)


def test_ctc_decoding_needs_a_ctc_head(random_model_directory, corpus):
    with pytest.raises(BuzzError, match="no CTC head"):
        buzzasr.evaluate(random_model_directory, corpus, decoding="ctc")


def test_a_manifest_is_rejected_as_the_output(corpus):
    with pytest.raises(BuzzError, match="manifests"):
        buzzasr.evaluate("no-model", corpus, out=corpus / "test.jsonl")


def test_a_training_row_is_excluded_and_counted(run_directory, tmp_path):
    result = evaluate_with_unseen_rows(run_directory, tmp_path, read_demo_rows("train", 3))
    assert result.left_out == {"training audio": 3}
    assert result.utterances == 2


def test_another_span_of_the_same_speech_is_excluded(run_directory, tmp_path):
    [row] = read_demo_rows("train", 1)
    shifted_row = row | {"offset": row["offset"] + 0.5, "duration": row["duration"] - 0.5}
    assert evaluate_with_unseen_rows(run_directory, tmp_path, [shifted_row]).left_out == {"training audio": 1}


def test_other_speech_in_a_training_file_is_scored(run_directory, tmp_path):
    assert evaluate_with_unseen_rows(run_directory, tmp_path, read_demo_rows("train", 30)[24:]).left_out == {}


@pytest.mark.parametrize(("suffix", "codec"), [("flac", "flac"), ("mp3", "mp3"), ("m4a", "aac"), ("wav", "pcm_mulaw")])
def test_a_quieter_copy_in_another_encoding_is_excluded(run_directory, tmp_path, suffix, codec):
    row = encode_clip(tmp_path / f"copy.{suffix}", read_demo_clips("train", 1)[0] / 2, codec)
    assert evaluate_with_unseen_rows(run_directory, tmp_path, [row]).left_out == {"training audio": 1}


def test_a_continued_and_copied_model_excludes_its_bases_training_audio(run_directory, train_random_model, tmp_path):
    write_rows(tmp_path / "more" / "train.jsonl", read_demo_rows("dev", 6))
    train_random_model({"max_steps": 1}, base=run_directory, corpus=tmp_path / "more")
    model = shutil.copytree(tmp_path / "run" / "model", tmp_path / "copy")
    result = evaluate_with_unseen_rows(model, tmp_path / "test", read_demo_rows("train", 1))
    assert result.left_out == {"training audio": 1}


def test_training_audio_is_scored_with_include_training_audio(run_directory, tmp_path):
    result = evaluate_with_unseen_rows(run_directory, tmp_path, read_demo_rows("train", 1), include_training_audio=True)
    assert result.utterances == 3


def test_a_split_of_only_training_audio_is_rejected(run_directory, tmp_path):
    with pytest.raises(BuzzError, match="--include-training-audio"):
        buzzasr.evaluate(run_directory, write_rows(tmp_path / "test.jsonl", read_demo_rows("train", 2)))


def test_a_language_that_the_model_lacks_is_rejected(run_directory, corpus):
    with pytest.raises(BuzzError, match="trained on Georgian"):
        buzzasr.evaluate(run_directory, corpus, language="am")


def test_a_continued_run_splits_dev_from_new_audio_only(run_directory, train_random_model, tmp_path):
    base_rows = read_demo_rows("train", 24)
    new_rows = read_demo_rows("train", 30)[24:]
    write_rows(tmp_path / "all" / "train.jsonl", base_rows + new_rows)
    summary = train_random_model({"max_steps": 1}, base=run_directory, corpus=tmp_path / "all")
    dev_offsets = {row["offset"] for row in read_rows(tmp_path / "run" / "made-dev.jsonl")}
    assert dev_offsets
    assert dev_offsets <= {row["offset"] for row in new_rows}
    assert summary.data["utterances"] == 30 - len(dev_offsets)


def test_a_continued_run_excludes_the_bases_training_audio_from_dev(run_directory, train_random_model, tmp_path):
    write_rows(tmp_path / "more" / "train.jsonl", read_demo_rows("test", 6))
    write_rows(tmp_path / "more" / "dev.jsonl", read_demo_rows("train", 2) + read_demo_rows("dev", 1))
    summary = train_random_model({"max_steps": 1}, base=run_directory, corpus=tmp_path / "more")
    assert summary.data["left_out"] == {"training audio": 2}
