"""Runs and models that earlier commits wrote open, give the same results, and resume."""

from pathlib import Path

import pytest
from golden.archives import read_manifests
from golden.probes import compute_log_probabilities, transcribe_training_clips
from helpers import read_rows, write_rows
from safetensors.torch import load_file

import buzzasr
from buzzasr.models.serialization import load_bundle
from buzzasr.storage.migrations import migrate_run_record
from buzzasr.storage.model_info import MODEL_FORMAT
from buzzasr.storage.schemas import RUN_FORMAT
from buzzasr.training.config import Config
from buzzasr.utils.io import read_json, write_json

MANIFESTS = read_manifests()
UNFINISHED_RUNS = [(commit, name) for commit, manifest in MANIFESTS.items() for name in manifest["unfinished_runs"]]
FINISHED_RUN = Path("stored/finished")


@pytest.fixture(params=MANIFESTS)
def manifest(request, open_archive):
    open_archive(request.param)
    return MANIFESTS[request.param]


def repeat_training(run_directory, arguments):
    """Call `train` as the stored run did, without the settings that no longer exist."""
    settings = {name: value for name, value in arguments["settings"].items() if name in Config.model_fields}
    return buzzasr.train(out=run_directory, **arguments | {"settings": settings})


@pytest.mark.parametrize(("key", "current_format"), [("run_format", RUN_FORMAT), ("model_format", MODEL_FORMAT)])
def test_every_format_has_golden_files(key, current_format):
    assert {manifest[key] for manifest in MANIFESTS.values()} >= set(range(1, current_format + 1))


def test_train_returns_the_stored_summary(manifest):
    stored_summary = read_json(FINISHED_RUN / "summary.json")
    summary = repeat_training(FINISHED_RUN, manifest["arguments"])
    assert {name: getattr(summary, name) for name in stored_summary} == stored_summary


def test_log_probabilities_equal_the_stored_ones(manifest):
    expected = {name: pytest.approx(values, abs=0.02) for name, values in manifest["log_probabilities"].items()}
    assert compute_log_probabilities(FINISHED_RUN / "model") == expected


def test_transcripts_equal_the_stored_ones(manifest):
    expected = manifest["transcripts"]
    assert {decoding: transcribe_training_clips(FINISHED_RUN, decoding) for decoding in expected} == expected


def test_decoding_weights_that_a_model_does_not_store_have_no_effect(open_archive):
    open_archive("96f8010")
    assert load_bundle(FINISHED_RUN / "model").decoding_weights.rarity == 0


def test_evaluate_scores_the_same_references(manifest):
    stored_rows = read_rows(FINISHED_RUN / "evaluations/test.jsonl")
    result = buzzasr.evaluate(FINISHED_RUN, "corpus", device="cpu")
    assert result.characters == sum(row["characters"] for row in stored_rows)


def test_report_reads_the_stored_summary_and_results(manifest):
    results_path = FINISHED_RUN / "evaluations/test.jsonl"
    stored_rows = read_rows(results_path)
    error_count = sum(row["character_errors"] for row in stored_rows)
    character_count = sum(row["characters"] for row in stored_rows)
    tables = buzzasr.report(FINISHED_RUN, results=results_path).tables
    assert tables["before-and-after"][1]["CER"] == read_json(FINISHED_RUN / "summary.json")["scores"]["after"]["cer"]
    assert tables["by-source"][0]["CER"] == pytest.approx(100 * error_count / character_count)


@pytest.mark.slow
def test_export_decodes_like_the_stored_model(manifest):
    result = buzzasr.export(FINISHED_RUN, to="ctranslate2", quantisation="float32", out="exported")
    assert result.parity.tokens > 0
    assert result.parity.shortfall < 0.01


def test_a_stored_run_is_a_base(manifest):
    rates = dict.fromkeys(("decoder_rate", "encoder_rate", "embedding_rate"), 0.0)
    settings = rates | {"max_steps": 1, "tokenizer": "stock", "live_rows": False}
    buzzasr.train("corpus", language="ka", base=FINISHED_RUN, out="new", settings=settings, device="cpu")
    expected = manifest["log_probabilities"]["decoder"]
    assert compute_log_probabilities("new/model")["decoder"] == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "name"), UNFINISHED_RUNS)
def test_an_unfinished_run_resumes_to_its_last_step(commit, name, open_archive, get_log_text):
    open_archive(commit)
    run = MANIFESTS[commit]["unfinished_runs"][name]
    summary = repeat_training(Path("stored", name), run["arguments"])
    assert f"Resuming from step {run['step']}." in get_log_text()
    assert summary.steps["total"] == run["arguments"]["settings"]["max_steps"]
    if name == "unfinished":
        assert transcribe_training_clips("stored/unfinished", "auto") == MANIFESTS[commit]["transcripts"]["greedy"]


@pytest.mark.slow
def test_a_run_on_a_manifest_with_marks_is_still_the_same_run(open_archive, get_log_text):
    open_archive("eee4269")
    arguments = MANIFESTS["eee4269"]["unfinished_runs"]["unfinished"]["arguments"]
    rows = read_rows(Path("corpus/train.jsonl"))
    write_rows(Path("corpus/train.jsonl"), [row | {"text": f"[noise] {row['text']}"} for row in rows])
    # Release 0.5.0 read a manifest as `keep_marks` does.
    repeat_training("marked", arguments | {"keep_marks": True})
    write_json(Path("marked/run.json"), read_json(Path("marked/run.json")) | {"format": 5})
    repeat_training("marked", arguments)
    assert "marked is finished already" in get_log_text()


def test_frozen_encoder_layers_stay_frozen_after_resuming(open_archive):
    open_archive("96f8010")
    run = MANIFESTS["96f8010"]["unfinished_runs"]["unfinished-frozen"]
    repeat_training("stored/unfinished-frozen", run["arguments"])
    base_weights = load_file("base/model.safetensors")
    weights = load_file("stored/unfinished-frozen/model/model.safetensors")
    changed = {name for name, tensor in base_weights.items() if not tensor.float().equal(weights[name])}
    assert "model.decoder.layers.0.fc1.weight" in changed
    assert not [name for name in changed if name.startswith(("model.encoder.layers.0.", "model.encoder.conv"))]


def test_a_checkpoint_with_other_tensor_shapes_is_refused_by_name(open_archive):
    open_archive("eee4269")
    record_path = Path("stored/unfinished-lora/run.json")
    record = read_json(record_path)
    record["config"]["lora_rank"] = 3
    write_json(record_path, record)
    with pytest.raises(buzzasr.BuzzError, match=r"last\.safetensors does not fit the model: .*lora_.* has the shape"):
        repeat_training(record_path.parent, MANIFESTS["eee4269"]["unfinished_runs"]["unfinished-lora"]["arguments"])


@pytest.mark.parametrize(("run_format", "expected"), [(5, False), (6, True)])
def test_lora_trains_the_convolutions_from_run_format_6_on(run_format, expected):
    record = {"format": run_format, "config": {"lora_rank": 2, "train_convolutions": True}, "request": {"settings": {}}}
    assert migrate_run_record(record, Path("run.json"))["config"]["train_convolutions"] is expected
