"""Training on a CTC encoder: frozen with cached states, in full, and with LoRA."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from ctc_miniatures import NAMES, write_miniature
from helpers import compute_cer, join_clips, read_demo_clips, read_demo_rows, read_rows, write_corpus, write_wav
from safetensors.torch import load_file
from server_helpers import request_transcription, run_server_thread
from training.run_helpers import DATASET_STATISTICS, read_tensor_files

import buzzasr
from buzzasr.inference.driver import DecodingDriver
from buzzasr.models.state_cache import StateCache
from buzzasr.training.ctc_recipe import resolve_ctc_recipe

pytestmark = pytest.mark.xdist_group("ctc-training")

ATTENTION_WEIGHT = "encoder.layers.0.self_attn.linear_q.weight"


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("w2v-bert")
    write_miniature("w2v-bert", directory)
    return directory


@pytest.fixture
def train_encoder(base_directory, tmp_path):
    corpus = write_corpus(tmp_path / "corpus", train=12)

    def train(settings=None, **options):
        defaults = {"language": "ka", "out": tmp_path / "run", "base": base_directory, "device": "cpu"}
        settings = {"max_steps": 4, "batch_seconds": 6} | (settings or {})
        return buzzasr.train(**{"corpus": corpus} | defaults | options, settings=settings)

    return train


@pytest.fixture(scope="module")
def run_directory(base_directory, tmp_path_factory):
    """An adapter that has learned the demo's speech from a random encoder's states."""
    directory = tmp_path_factory.mktemp("frozen")
    settings = {"max_steps": 160, "batch_seconds": 6, "eval_every": 1000, "cached_clips": 100, "warmup_steps": 20}
    corpus = write_corpus(directory / "corpus", train=100, dev=8, test=8)
    buzzasr.train(corpus, language="ka", out=directory / "run", base=base_directory, device="cpu", settings=settings)
    return directory / "run"


def resolve_config(base_cer=100, is_frozen=True, statistics=DATASET_STATISTICS, **overrides):
    return resolve_ctc_recipe(statistics, base_cer, 24, is_frozen, None, {}, overrides)[0]


def read_config(run_directory):
    return json.loads((run_directory / "run.json").read_text())["config"]


def count_encoded_windows(monkeypatch):
    """Return a list that gets an element whenever the cache runs its encoder."""
    calls = []
    create_encoder = StateCache.inference_encoder.func
    monkeypatch.setattr(
        StateCache, "inference_encoder", property(lambda cache: calls.append(1) or create_encoder(cache))
    )
    return calls


@pytest.mark.parametrize(("base_cer", "is_frozen", "expected"), [(100, True, 16), (20, True, None), (100, False, None)])
def test_only_a_frozen_encoder_that_is_new_to_the_language_loses_layers(base_cer, is_frozen, expected):
    assert resolve_config(base_cer, is_frozen).encoder_layers == expected


def test_fine_tuning_on_a_gpu_has_large_batches():
    assert (
        resolve_config(is_frozen=False, statistics=replace(DATASET_STATISTICS, device_type="cuda")).batch_seconds == 60
    )


@pytest.mark.parametrize("overrides", [{"alpha": 0.5}, {"decoding": "beam"}, {"ctc_weight": 0}])
def test_a_setting_that_needs_a_decoder_is_refused(overrides):
    with pytest.raises(buzzasr.BuzzError, match="The base has no decoder"):
        resolve_config(**overrides)


@pytest.mark.slow
class TestTrainedModel:
    def test_evaluate_shows_that_it_has_learned(self, run_directory, tmp_path):
        assert buzzasr.evaluate(run_directory, run_directory.parent / "corpus", out=tmp_path / "results.jsonl").cer < 20

    def test_words_are_timed_within_the_clip(self, run_directory):
        [clip] = read_demo_clips("test", 1)
        [segment] = buzzasr.load(run_directory).transcribe(clip).segments
        assert compute_cer([read_demo_rows("test", 1)[0]["text"]], [segment.text]) < 30
        assert 0 <= segment.words[0].start < segment.words[-1].start < len(clip) / 16_000

    def test_only_the_used_layers_are_saved(self, run_directory):
        names = load_file(run_directory / "model" / "model.safetensors")
        assert {name.split(".")[2] for name in names if ".layers." in name} == {"0", "1"}

    def test_the_cached_states_are_removed(self, run_directory):
        assert not list(run_directory.rglob("*.npy"))

    def test_the_card_has_the_licence_of_the_base(self, run_directory):
        card = (run_directory / "model" / "README.md").read_text()
        assert "- Base: apache-2.0" in card
        assert "Whisper" not in card

    def test_the_report_renders(self, run_directory, tmp_path):
        buzzasr.report(run_directory, out=tmp_path / "report")
        [page] = (tmp_path / "report").glob("*.html")
        assert "Georgian" in page.read_text()

    def test_a_new_run_continues_from_its_adapter(self, run_directory, train_encoder, keep_trained_model):
        summary = train_encoder({"max_steps": 1}, base=run_directory)
        assert summary.scores["after"]["cer"] < 30

    def test_the_server_transcribes_with_it(self, run_directory):
        [clip] = read_demo_clips("test", 1)
        with run_server_thread([run_directory], DecodingDriver.load(run_directory)) as url:
            response = request_transcription(url, clip, response_format="verbose_json")
        assert response.language == "georgian"
        assert response.text == buzzasr.load(run_directory).transcribe(clip).text

    def test_it_aligns_a_long_recording(self, run_directory, tmp_path):
        references = [row["text"] for row in read_demo_rows("test", 4)]
        (tmp_path / "talk.txt").write_text("\n".join(references), "utf-8")
        audio_path = write_wav(tmp_path / "talk.wav", join_clips(read_demo_clips("test", 4), 1)[0])
        buzzasr.data.align(run_directory, audio_path, tmp_path / "talk.txt", out=tmp_path / "out")
        assert " ".join(row["text"] for row in read_rows(tmp_path / "out" / "train.jsonl")) == " ".join(references)


@pytest.mark.slow
def test_a_sweep_trains_and_reports_on_an_encoder(base_directory, corpus, tmp_path):
    plan = f"""
        languages = ["ka"]
        base = {json.dumps(str(base_directory))}
        corpora = {json.dumps(str(corpus))}
        settings = {{ max_steps = 2 }}
    """
    (tmp_path / "plan.toml").write_text(plan)
    result = buzzasr.sweep(tmp_path / "plan.toml", out=tmp_path / "sweep")
    assert not result.failures
    assert buzzasr.report(tmp_path / "sweep").tables


@pytest.mark.slow
def test_training_steps_do_not_run_the_encoder(train_encoder, monkeypatch):
    calls = count_encoded_windows(monkeypatch)
    train_encoder({"max_steps": 8})
    # Two dev clips, and a clean and an augmented copy of each training clip.
    assert len(calls) == 2 + 2 * 12


@pytest.mark.slow
def test_interrupted_encoding_continues(train_encoder, monkeypatch, tmp_path):
    store_states = StateCache.store_states

    def store_some_states(cache, samples):
        if len(list(cache.directory.glob("*.npy"))) >= 10:
            raise KeyboardInterrupt
        return store_states(cache, samples)

    with monkeypatch.context() as patch:
        patch.setattr(StateCache, "store_states", store_some_states)
        with pytest.raises(KeyboardInterrupt):
            train_encoder()
    stored_count = len(list(tmp_path.rglob("*.npy")))
    calls = count_encoded_windows(monkeypatch)
    train_encoder()
    assert len(calls) == 26 - stored_count <= 16


@pytest.mark.slow
def test_a_cache_directory_serves_a_later_run(train_encoder, monkeypatch, tmp_path):
    train_encoder(cache=tmp_path / "cache")
    calls = count_encoded_windows(monkeypatch)
    train_encoder({"head_rate": 0.001}, cache=tmp_path / "cache", out=tmp_path / "second")
    assert calls == []


@pytest.mark.slow
def test_a_time_limit_leaves_clips_out_and_the_summary_says_so(train_encoder, monkeypatch):
    monkeypatch.setattr("buzzasr.training.frozen_encoder.ENCODING_FRACTION", 0)
    monkeypatch.setattr("buzzasr.training.frozen_encoder._require_encoding_time", lambda *_: None)
    assert train_encoder(minutes=10).data["utterances"] == 10


@pytest.mark.slow
def test_too_short_a_time_limit_is_refused_after_two_clips(train_encoder, monkeypatch):
    monkeypatch.setattr("buzzasr.training.frozen_encoder.ENCODING_FRACTION", 1e-9)
    calls = count_encoded_windows(monkeypatch)
    with pytest.raises(buzzasr.BuzzError, match="Raise --minutes by at least"):
        train_encoder(minutes=10)
    assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"freeze_encoder": False}], ids=["frozen", "fine-tuned"])
def test_a_resumed_run_equals_an_uninterrupted_one(settings, train_encoder, interrupt_training, tmp_path):
    train_encoder(settings, out=tmp_path / "whole")
    interrupt_training(partial(train_encoder, settings))
    train_encoder(settings)
    assert read_tensor_files(tmp_path / "run") == read_tensor_files(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "is_changed"),
    [({"freeze_encoder": True}, False), ({"freeze_encoder": False}, True), ({"lora_rank": 2}, True)],
    ids=["frozen", "fine-tuned", "lora"],
)
def test_the_encoder_changes_unless_frozen(settings, is_changed, train_encoder, base_directory, tmp_path, device):
    train_encoder(settings | {"encoder_rate": 0.01}, device=device)
    trained, base = (load_file(path / "model.safetensors") for path in (tmp_path / "run" / "model", base_directory))
    assert torch.equal(trained[ATTENTION_WEIGHT].half(), base[ATTENTION_WEIGHT].half()) != is_changed


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("name", NAMES[1:])
def test_every_family_trains_and_transcribes(name, is_frozen, train_encoder, keep_trained_model, tmp_path, device):
    write_miniature(name, tmp_path / "base")
    settings = {"freeze_encoder": is_frozen, "gradient_checkpointing": True, "augmentation_warmup_epochs": 0}
    summary = train_encoder(settings, base=tmp_path / "base", device=device)
    [clip] = read_demo_clips("test", 1)
    assert summary.steps["skipped"] == 0
    assert buzzasr.load(tmp_path / "run", device=device).transcribe(clip).duration == pytest.approx(
        len(clip) / 16_000, abs=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "full"}, "trains a decoder"),
        ({"settings": {"encoder_layers": 4}}, "the base has 3"),
        ({"settings": {"freeze_encoder": True, "lora_rank": 2}}, "Remove one"),
    ],
)
def test_an_inapplicable_option_is_refused(options, message, train_encoder):
    with pytest.raises(buzzasr.BuzzError, match=message):
        train_encoder(**options)


@pytest.mark.slow
def test_whisper_cannot_be_frozen(train_random_model):
    with pytest.raises(buzzasr.BuzzError, match="freeze_encoder is for a CTC encoder"):
        train_random_model({"freeze_encoder": True})
