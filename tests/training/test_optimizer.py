import pytest
import torch
from training.trainer_helpers import TrainerComponents, flatten_weights

from buzzasr.models.device import Hardware
from buzzasr.training.optimizer import Optimizer

SETTINGS = {"weight_decay": 0, "max_gradient_norm": 0.1, "adam_beta2": 0.98}
SETTINGS |= dict.fromkeys(("encoder_rate", "decoder_rate", "embedding_rate", "head_rate"), 1e-3)


@pytest.fixture
def float16_components(random_model_directory, monkeypatch):
    monkeypatch.setattr(Hardware, "compute_dtype", torch.float16)
    return TrainerComponents(random_model_directory)


def create_optimizer(components):
    return Optimizer(components.model, components.hardware, components.config)


def backpropagate_norm(model, scale):
    """Compute the gradient of a float32 loss that depends on every parameter."""
    scale(sum(parameter.square().sum() for parameter in model.parameters())).backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_update_equals_adamw_with_clipping_at_any_loss_scale(random_model_directory, monkeypatch, dtype):
    monkeypatch.setattr(Hardware, "compute_dtype", dtype)
    components = TrainerComponents(random_model_directory, **SETTINGS)
    optimizer = create_optimizer(components)
    reference_model = TrainerComponents(random_model_directory, **SETTINGS).model
    reference_optimizer = torch.optim.AdamW(reference_model.parameters(), 1e-3, (0.9, 0.98), weight_decay=0)
    # The first gradient is below max_gradient_norm, and the others are clipped.
    for weight in (1e-5, 1, 100):
        backpropagate_norm(components.model, lambda loss, weight=weight: optimizer.scaler.scale(weight * loss))
        optimizer.step(1)
        backpropagate_norm(reference_model, lambda loss, weight=weight: weight * loss)
        torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 0.1)
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    torch.testing.assert_close(flatten_weights(components.model), flatten_weights(reference_model), atol=2e-5, rtol=0)


def test_an_overflow_skips_the_step_and_halves_the_loss_scale(float16_components):
    optimizer = create_optimizer(float16_components)
    initial_weights = flatten_weights(float16_components.model)
    initial_scale = optimizer.scaler.get_scale()
    backpropagate_norm(float16_components.model, lambda loss: optimizer.scaler.scale(loss * torch.inf))
    assert not optimizer.step(1)
    assert flatten_weights(float16_components.model).equal(initial_weights)
    assert optimizer.scaler.get_scale() == initial_scale / 2


def test_the_state_dict_restores_the_loss_scale(float16_components):
    optimizer = create_optimizer(float16_components)
    backpropagate_norm(float16_components.model, optimizer.scaler.scale)
    optimizer.step(1)
    restored = create_optimizer(float16_components)
    assert restored.scaler.get_scale() < optimizer.scaler.get_scale()
    restored.load_state_dict(optimizer.state_dict())
    assert restored.scaler.state_dict() == optimizer.scaler.state_dict()
