"""Two Gloo processes under torchrun, compared with one process. Run as a script, this file is the worker."""

import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow

TORCHRUN_ARGUMENTS = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def run_worker(process_count, *arguments):
    launcher = TORCHRUN_ARGUMENTS if process_count == 2 else []
    command = [sys.executable, *launcher, __file__, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def assert_tensors_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= 1e-3 * tensor.norm() + 1e-6, name


def test_the_command_computes_the_same_gradients_with_two_processes(random_model_directory, corpus, tmp_path):
    arguments = [corpus, "-l", "ka", "--base", random_model_directory, "--device", "cpu", "--json", "--set"]
    arguments += ["max_steps=5", "alpha=0.5", "seed=1", "dev_utterances=1", "batch_seconds=6", "bfloat16_on_cpu=false"]
    gradients = {}
    for process_count in (1, 2):
        run_directory = tmp_path / f"run-{process_count}"
        result = run_worker(process_count, "command", run_directory, *arguments)
        assert result.stdout.count('"language_token"') == 1
        gradients[process_count] = load_file(f"{run_directory}-rank-0.safetensors")
    assert_tensors_close(gradients[2], gradients[1])
    is_speech_step = {f"{step} encoder.layer_norm.weight" in gradients[1] for step in range(5)}
    assert is_speech_step == {True, False}
    assert not gradients[1]["0 decoder.layer_norm.bias"].equal(gradients[1]["4 decoder.layer_norm.bias"])


def test_ranks_stay_equal_through_faults_early_stopping_and_resuming(random_model_directory, tmp_path):
    for process_count in (1, 2):
        run_worker(process_count, "trainer", tmp_path / str(process_count), random_model_directory)
    expected = load_file(tmp_path / "1" / "rank-0.safetensors")
    first_rank, second_rank = (load_file(tmp_path / "2" / f"rank-{rank}.safetensors") for rank in (0, 1))
    assert_tensors_close(first_rank, expected)
    torch.testing.assert_close(second_rank, first_rank, atol=0, rtol=0)


def record_gradients(tensors):
    """Make every optimizer step add its gradients to `tensors`, under the keys "STEP NAME"."""
    from buzzasr.training.optimizer import Optimizer

    def step(optimizer, lr_factor):
        index = next(step_indices)
        for name, parameter in optimizer._parameters.items():
            if parameter.grad is not None:
                tensors[f"{index} {name}"] = parameter.grad.clone()
        return original_step(optimizer, lr_factor)

    step_indices = count()
    original_step = Optimizer.step
    Optimizer.step = step


def run_command(run_directory, *arguments):
    from buzzasr.cli.main import main
    from buzzasr.training.distributed import DistributedContext

    gradients = {}
    record_gradients(gradients)
    try:
        main(["train", "--out", run_directory, *arguments])
    finally:
        save_file(gradients, f"{run_directory}-rank-{DistributedContext.from_environment().rank}.safetensors")


def run_trainer(output_directory, base_directory):
    """Train with batches of 13, 13, 13 and 1 examples, so the last rank has an empty shard.

    The last rank starts with other weights and has little memory. Rank 0 gets a signal at step 2, and the run resumes.
    At step 6, early stopping starts the closing stage from the weights of step 3.
    """
    from training.trainer_helpers import TrainerComponents

    from buzzasr.training.checkpoint import CheckpointManager
    from buzzasr.training.distributed import DistributedContext

    def limit_memory(_module, inputs):
        # The shard is longest first, so this fails after some gradients have been accumulated.
        if components.state.micro_batch_seconds > 30 and inputs[0].shape[1] < 40_000:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def interrupt_step_2(*_):
        if components.state.step == 1:
            signal.raise_signal(signal.SIGINT)
            interrupt_hook.remove()

    def validate():
        assert distributed.is_main
        return {"cer": next(cers)}

    directory = Path(output_directory)
    directory.mkdir(exist_ok=True)
    distributed = DistributedContext.from_environment()
    settings = {"batch_utterances": 13, "packed_share": 0, "non_speech_share": 0, "alpha": 0.8}
    settings |= {"max_steps": 100, "eval_every": 3, "patience": 1, "closing_stage_share": 0.25}
    settings |= {"train_convolutions": False}
    tensors = {}
    record_gradients(tensors)
    cers = iter([5, 6, 1])
    components = TrainerComponents(Path(base_directory), **settings)
    with distributed.join_process_group(components.hardware):
        if distributed.is_main:
            interrupt_hook = components.model.decoder.register_forward_pre_hook(interrupt_step_2)
        else:
            components.model.encoder.layer_norm.bias.data += 1
            components.model.encoder.register_forward_pre_hook(limit_memory)
        trainer = components.create_trainer(directory / "checkpoints", distributed=distributed)
        with pytest.raises(KeyboardInterrupt):
            trainer.train(validate, directory / "metrics.jsonl")
        assert components.state.micro_batch_seconds == (120 if distributed.is_main else 30)

        components = TrainerComponents(Path(base_directory), **settings)
        state = CheckpointManager(directory / "checkpoints").read_state() if distributed.is_main else None
        components.state = distributed.broadcast_object(state)
        assert components.state.step == 2
        trainer = components.create_trainer(directory / "checkpoints", distributed=distributed)
        trainer.restore_checkpoint()
        trainer.train(validate, directory / "metrics.jsonl")
    assert components.state.step == 8
    assert 4 <= components.state.speech_batch_count < 8
    save_file(tensors | components.model.state_dict(), directory / f"rank-{distributed.rank}.safetensors")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    try:
        {"command": run_command, "trainer": run_trainer}[sys.argv[1]](*sys.argv[2:])
    finally:
        # A thread that outlived the process group could abort the exit.
        assert not any("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
