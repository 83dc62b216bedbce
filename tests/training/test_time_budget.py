import math

import pytest
from training.trainer_helpers import FakeClock

from buzzasr import BuzzError
from buzzasr.training.state import TrainState
from buzzasr.training.time_budget import PhaseTimer, TimeBudget


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def timer(clock):
    return PhaseTimer(clock=clock)


@pytest.fixture
def budget(timer):
    return TimeBudget.from_minutes(10, timer)


def create_state(**fields):
    return TrainState(planned_steps=1000, micro_batch_seconds=60, gradient_checkpointing=False, **fields)


def test_time_outside_a_measured_phase_is_setup(clock, timer):
    clock.now += 3
    with timer.measure_phase("scoring"):
        clock.now += 5
    assert {phase: seconds for phase, seconds in timer.seconds.items() if seconds} == {"setup": 3, "scoring": 5}


def test_paused_time_is_not_counted(clock, timer):
    with timer.exclude_time():
        clock.now += 100
    clock.now += 1
    assert timer.get_elapsed_seconds() == 1


def test_restored_totals_replace_the_time_of_the_repeated_setup(clock, timer):
    clock.now += 100
    timer.restore_totals({"setup": 7})
    assert timer.get_elapsed_seconds() == 7


def test_reservations_reduce_the_training_time(budget):
    budget = budget.reserve_comparison(250, extension_seconds=50).reserve_finalization(100e6, tunes_decoding=True)
    assert budget.get_remaining_seconds() == 400 - 5
    assert budget.get_training_seconds(validation_seconds=10) == pytest.approx(400 - 5 - 18 - 15)


def test_without_a_limit_the_training_time_is_infinite(timer):
    budget = TimeBudget.from_minutes(None, timer).reserve_finalization(10**9, tunes_decoding=True)
    assert budget.get_training_seconds(validation_seconds=10) == math.inf


@pytest.mark.parametrize(("comparison_seconds", "expected"), [(200, 0), (300, 90)])
def test_only_a_slow_comparison_extends_the_limit(budget, comparison_seconds, expected):
    assert budget.compute_extension(comparison_seconds, utterance_count=30) == pytest.approx(expected)


def test_a_setup_that_consumes_the_limit_is_an_error(clock, budget):
    clock.now += 600
    with pytest.raises(BuzzError, match="took 600 s, which leaves no time to train"):
        budget.require_remaining_time()


@pytest.mark.parametrize(("step_seconds", "expected"), [(0.1, 0.001), (6, 0.01), (700, 1)])
def test_progress_is_the_greater_of_that_by_steps_and_by_time(budget, step_seconds, expected):
    assert budget.compute_progress(create_state(step=1), step_seconds) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("elapsed_seconds", "scoring_seconds", "expected"),
    [(300, 10, True), (150, 10, False), (300, 70, False), (590, 10, False)],
    ids=["allowed", "too soon", "scoring share exceeded", "too close to the end"],
)
def test_intermediate_validation_is_limited(clock, budget, elapsed_seconds, scoring_seconds, expected):
    with budget.timer.measure_phase("scoring"):
        clock.now += scoring_seconds
    clock.now = elapsed_seconds
    state = create_state(last_validation_step=10, last_validation_time=100, validation_seconds=5)
    assert budget.allows_validation(state) == expected
