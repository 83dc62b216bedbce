from functools import partial

import pytest
import torch
from training.trainer_helpers import FakeClock, TrainerComponents


@pytest.fixture
def set_compiler_backend(monkeypatch):
    torch.compiler.reset()
    yield lambda backend: monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_epoch_compiles_two_encoder_and_three_decoder_graphs(
    random_model_directory, set_compiler_backend, lora_rank
):
    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    graphs = []
    set_compiler_backend(record_graph)
    components = TrainerComponents(random_model_directory, compile=True, lora_rank=lora_rank)
    trainer = components.create_trainer()
    for examples in [*components.speech_batches, components.text_batch]:
        trainer.train_step(examples, 1)
    # Each layer type with and without a padding mask, and the decoder layer of a text step.
    assert len(graphs) == 5


@pytest.mark.slow
def test_compiled_layers_with_checkpointing_give_the_eager_gradient(random_model_directory, set_compiler_backend):
    # This backend traces the backward pass as Inductor does, and needs no compiler.
    set_compiler_backend("aot_eager")
    eager_components = TrainerComponents(random_model_directory)
    compiled_components = TrainerComponents(random_model_directory, compile=True, gradient_checkpointing=True)
    examples = eager_components.build_mixed_length_batch()
    actual = compiled_components.compute_gradient(examples)
    assert compiled_components.model.encoder.layer_options.compile_forward
    torch.testing.assert_close(actual, eager_components.compute_gradient(examples), atol=1e-5, rtol=1e-4)


def test_a_compiler_error_falls_back_to_eager_mode(random_model_directory, set_compiler_backend, get_log_text):
    def raise_error(*_):
        raise OSError("no compiler")

    set_compiler_backend(raise_error)
    components = TrainerComponents(random_model_directory, compile=True)
    assert components.create_trainer().train_step(components.build_mixed_length_batch(), 1).isfinite()
    assert "Continuing in eager mode" in get_log_text()


@pytest.mark.parametrize(
    ("setting", "step_seconds", "expected"),
    [("auto", 1, False), ("auto", 1000, True), (True, 1, True), (False, 1000, False)],
)
def test_auto_compiles_only_a_long_run(random_model_directory, tmp_path, setting, step_seconds, expected):
    def train_step(_examples, _lr_factor):
        clock.now += step_seconds
        return torch.zeros(())

    clock = FakeClock()
    components = TrainerComponents(random_model_directory, compile=setting, max_steps=54, checkpoint_seconds=1e9)
    trainer = components.create_trainer(tmp_path / "checkpoints", clock=clock)
    trainer.train_step = train_step
    trainer.train(lambda: {"cer": 0.0}, tmp_path / "metrics.jsonl")
    assert trainer.accumulator.is_compiled == expected
