import pytest
import torch

from buzzasr.models.base import AsrModel, list_model_families
from buzzasr.models.device import GB, Hardware
from buzzasr.models.whisper.model import WhisperConfig, WhisperDecoder, WhisperEncoder
from buzzasr.training.memory import plan_memory


@pytest.fixture
def plan_large_v3(monkeypatch):
    def plan_for_gpu(memory_gib, world_size=1):
        monkeypatch.setattr(Hardware, "get_free_memory", lambda _: memory_gib * GB - weight_bytes)
        return plan_memory(model, Hardware(torch.device("cuda")), None, allow_lora=True, world_size=world_size)

    list_model_families()
    config = WhisperConfig(51866, 128, 1280, 32, 20, 5120, 32, 20, 5120)
    with torch.device("meta"):
        model = AsrModel(WhisperEncoder(config), None, WhisperDecoder(config))
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr(Hardware, "compute_dtype", torch.bfloat16)
    return plan_for_gpu


def test_an_80_gb_gpu_fits_a_padded_batch_of_360_seconds_in_one_micro_batch(plan_large_v3):
    settings = plan_large_v3(78.5)
    assert settings["micro_batch_seconds"] >= 420
    assert not settings["gradient_checkpointing"]


def test_a_16_gb_gpu_gets_lora_with_gradient_checkpointing(plan_large_v3):
    settings = plan_large_v3(14)
    assert settings["lora_rank"] == 64
    assert settings["gradient_checkpointing"]


def test_several_ranks_reserve_memory_for_gradient_buckets(plan_large_v3):
    assert plan_large_v3(78.5, world_size=2)["micro_batch_seconds"] < plan_large_v3(78.5)["micro_batch_seconds"]
