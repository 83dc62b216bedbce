import json

from buzzasr.training.state import EarlyStopping, TrainState

STORED_STATE = {
    "before": {"extra_seconds": 1.5},
    "planned_steps": 500,
    "pass_seconds": 60.0,
    "checkpointing": True,
    "step": 498,
    "speech_batches": 453,
    "text_batches": 45,
    "speech_seconds": 2289.5,
    "skipped_steps": 2,
    "progress": 0.996,
    "stopped_early": True,
    "best_step": 495,
    "best": {"cer": 75.0, "wer": 112.5},
    "scored_step": 496,
    "scored_seconds": 32.4,
    "scorings_without_gain": 1,
    "scoring_cost": 0.5,
    "metrics_bytes": 9574,
    "seconds": {"speech_steps": 16.2, "setup": 13.9},
}


def test_the_stored_keys_round_trip():
    assert json.loads(TrainState.from_json(json.dumps(STORED_STATE)).to_json()) == STORED_STATE


def record_cers(early_stopping, cers):
    return [early_stopping.record_scores(step, {"cer": cer}, "cer") for step, cer in enumerate(cers)]


def test_only_a_strictly_lower_score_is_the_best():
    assert record_cers(EarlyStopping(), [5, 5, 4, 6]) == [True, False, True, False]


def test_an_improvement_resets_the_stale_count():
    early_stopping = EarlyStopping()
    record_cers(early_stopping, [5, 6, 4, 6])
    assert not early_stopping.trigger_if_stale(patience=2)


def test_triggering_resets_the_stale_count():
    early_stopping = EarlyStopping()
    record_cers(early_stopping, [5, 6, 6])
    assert early_stopping.trigger_if_stale(patience=2)
    assert not early_stopping.trigger_if_stale(patience=2)
