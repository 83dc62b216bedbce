import signal
from functools import partial

import pytest

from buzzasr.training.trainer import Trainer


@pytest.fixture
def keep_trained_model(monkeypatch):
    """Disable the `auto` recipe's fallback to the base, which a few steps do not beat."""
    monkeypatch.setattr("buzzasr.training.finalization.should_keep_base", lambda _: False)


@pytest.fixture
def train_auto_model(train_random_model, keep_trained_model):
    """As `train_random_model`, with the default recipe."""
    return partial(train_random_model, recipe=None)


@pytest.fixture
def interrupt_training(monkeypatch):
    """Return a function that calls `train`, and sends SIGINT so that it stops after `step_count` steps."""

    def interrupt(train, step_count=2):
        original_train_step = Trainer.train_step

        def train_step(self, *arguments):
            if self.state.step == step_count - 1:
                signal.raise_signal(signal.SIGINT)
            return original_train_step(self, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "train_step", train_step)
            with pytest.raises(KeyboardInterrupt):
                train()

    return interrupt
