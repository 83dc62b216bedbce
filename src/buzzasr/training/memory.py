"""Choose the settings with which training fits the device's memory."""

from buzzasr.audio import WINDOW_SECONDS
from buzzasr.errors import BuzzError
from buzzasr.models.base import AsrModel
from buzzasr.models.device import GB, Hardware
from buzzasr.models.lora import count_lora_parameters

_FALLBACK_LORA_RANK = 64
# Fractions of the free memory. CUDA has the smaller margin, because training recovers from its out-of-memory errors.
_USABLE_CUDA_FRACTION = 0.9
_USABLE_HOST_FRACTION = 0.85
# Larger micro-batches are no faster.
_MAX_CPU_SECONDS = 60
_MAX_GPU_SECONDS = 1200


def plan_memory(
    model: AsrModel, hardware: Hardware, lora_rank: int | None, allow_lora: bool, world_size: int = 1
) -> dict[str, float | bool]:
    """Return the settings `micro_batch_seconds` and `gradient_checkpointing`. `model` must be on the device.

    If full fine-tuning does not fit, `allow_lora` is set and `lora_rank` is None, the result also sets `lora_rank`.
    """
    fixed_bytes = _estimate_fixed_bytes(model, hardware, lora_rank, world_size)
    free_bytes = hardware.get_free_memory()
    usable_fraction = _USABLE_CUDA_FRACTION if hardware.is_cuda else _USABLE_HOST_FRACTION
    available_bytes = usable_fraction * free_bytes - fixed_bytes
    window_bytes = model.family.estimate_activation_bytes(model, hardware, gradient_checkpointing=False)
    checkpointed_bytes = model.family.estimate_activation_bytes(model, hardware, gradient_checkpointing=True)
    if available_bytes < checkpointed_bytes:
        if allow_lora and lora_rank is None:
            settings = plan_memory(model, hardware, _FALLBACK_LORA_RANK, allow_lora, world_size)
            return settings | {"lora_rank": _FALLBACK_LORA_RANK}
        required_bytes = (fixed_bytes + checkpointed_bytes) / usable_fraction
        raise BuzzError(
            f"Training this base needs about {required_bytes / GB:.1f} GB more memory, and "
            f"{hardware.describe_device()} has {free_bytes / GB:.1f} GB free. "
            "Close other programs, or give a smaller --base."
        )
    min_window_count = 2 if hardware.is_cuda else 1
    gradient_checkpointing = available_bytes < min_window_count * window_bytes
    window_count = int(available_bytes / (checkpointed_bytes if gradient_checkpointing else window_bytes))
    max_seconds = _MAX_CPU_SECONDS if hardware.device.type == "cpu" else _MAX_GPU_SECONDS
    return {
        "micro_batch_seconds": min(WINDOW_SECONDS * window_count, max_seconds),
        "gradient_checkpointing": gradient_checkpointing,
    }


def _estimate_fixed_bytes(model: AsrModel, hardware: Hardware, lora_rank: int | None, world_size: int) -> int:
    """Return the memory that training needs apart from the weights and the activations."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    trainable_count = parameter_count
    if lora_rank:
        embedding_size = model.decoder.embedding.numel() if model.decoder else 0
        trainable_count = embedding_size + count_lora_parameters(model, lora_rank)
    # In float32: a gradient, two AdamW moments and, with several ranks, the buckets of DistributedDataParallel.
    bytes_per_trainable = 16 if world_size > 1 else 12
    autocast_bytes = 2 * parameter_count if hardware.is_mixed_precision else 0
    return bytes_per_trainable * trainable_count + autocast_bytes
