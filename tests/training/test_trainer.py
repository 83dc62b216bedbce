"""The control flow of `Trainer.train`, with a fake step and a fake clock."""

import signal
from itertools import count, repeat

import pytest
import torch
from helpers import read_rows
from training.trainer_helpers import FakeClock, TrainerComponents

from buzzasr.errors import DivergenceError
from buzzasr.training.checkpoint import CheckpointManager


class FakeRun:
    """A step takes 1 s and adds 1 to `step_counter`, which is a weight. A validation takes 2 s."""

    def __init__(self, base_directory, directory, minutes=None, state=None, **settings):
        self.clock = FakeClock()
        self.metrics_path = directory / "metrics.jsonl"
        self.checkpoints = CheckpointManager(directory / "checkpoints")
        components = TrainerComponents(base_directory, **{"closing_stage_share": 0} | settings)
        components.state = state or components.state
        self.state = components.state
        self.trainer = components.create_trainer(self.checkpoints.directory, minutes, self.clock)
        self.trainer.train_step = self._train_step
        self.step_counter = components.model.encoder.layer_norm.bias.data.zero_()[0]
        self.loss = 1.0
        self.interrupted_step = None

    def _train_step(self, _examples, _lr_factor):
        self.clock.now += 1
        self.step_counter += 1
        if self.state.step + 1 == self.interrupted_step:
            signal.raise_signal(signal.SIGINT)
        return torch.tensor(self.loss)

    def train(self, cers=None):
        def validate():
            self.clock.now += 2
            return {"cer": next(cers)}

        cers = cers or count(0, -1)
        self.trainer.train(validate, self.metrics_path)

    def list_validation_steps(self):
        return [row["step"] for row in read_rows(self.metrics_path) if "dev_cer" in row]


@pytest.fixture
def create_run(random_model_directory, tmp_path):
    return lambda **options: FakeRun(random_model_directory, tmp_path, **options)


def test_validation_runs_every_eval_every_steps_and_at_the_end(create_run):
    run = create_run(max_steps=25, eval_every=10)
    run.train()
    assert run.list_validation_steps() == [10, 20, 25]


def test_early_stopping_restores_the_best_weights(create_run):
    run = create_run(max_steps=100, eval_every=2, patience=2)
    run.train(iter([5, 4, 4, 6]))
    assert run.state.step == 8
    assert run.step_counter == 4


def test_early_stopping_starts_the_closing_stage_from_the_best_weights(create_run):
    run = create_run(max_steps=100, eval_every=2, patience=2, closing_stage_share=0.25)
    run.train(iter([5, 6, 6, 1]))
    assert run.state.step == 8
    assert run.step_counter == 4


def test_a_text_stage_before_speech_does_not_stop_early(create_run):
    run = create_run(max_steps=20, eval_every=1, patience=1, text_stage_share=0.5)
    run.train(repeat(5))
    assert run.state.step == 11


def test_a_time_limit_ends_the_run_in_time(create_run):
    run = create_run(minutes=5, max_steps=10_000, eval_every=10)
    run.train()
    assert 0.9 * 300 < run.clock.now < 300


def test_a_signal_saves_a_checkpoint_after_the_current_step(create_run):
    run = create_run(max_steps=20)
    run.interrupted_step = 7
    with pytest.raises(KeyboardInterrupt):
        run.train()
    assert run.checkpoints.read_state().step == 7


def test_resuming_drops_the_metrics_written_after_the_checkpoint(create_run):
    settings = {"max_steps": 30, "eval_every": 10, "checkpoint_seconds": 21}
    run = create_run(**settings)
    run.train()
    resumed_run = create_run(state=run.checkpoints.read_state(), **settings)
    assert resumed_run.state.step == 19
    resumed_run.trainer.restore_checkpoint()
    resumed_run.train(count(-1, -1))
    assert resumed_run.list_validation_steps() == [10, 20, 30]


def test_consecutive_non_finite_losses_raise_an_error(create_run):
    run = create_run(max_steps=100)
    run.loss = torch.nan
    with pytest.raises(DivergenceError, match="for 20 steps, up to step 20"):
        run.train()
