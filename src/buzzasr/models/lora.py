"""Add low-rank adapters (LoRA) to a model, and merge them into its matrices."""

import torch
from torch import nn

from buzzasr.models.base import AsrModel, copy_modules


def count_lora_parameters(model: AsrModel, rank: int) -> int:
    """Return the number of parameters that `add_lora_adapters` would add."""
    return rank * sum(
        module.in_features + module.out_features
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and name.rpartition(".")[2] in model.family.lora_target_modules
    )


def add_lora_adapters(model: AsrModel, rank: int, seed: int) -> AsrModel:
    """Return a new model in which only the adapters, and the parameters that its family names, are trainable."""
    from peft import LoraConfig, LoraModel
    from peft.tuners.lora import LoraLayer

    family = model.family
    adapted_model = copy_modules(model)
    # PEFT freezes every parameter. Those that were frozen already stay so.
    trained_parameters = [
        parameter
        for name, parameter in adapted_model.named_parameters()
        if parameter.requires_grad and family.is_trained_with_lora(name)
    ]
    torch.manual_seed(seed)
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(family.lora_target_modules))
    LoraModel(adapted_model, config, "default")
    for parameter in trained_parameters:
        parameter.requires_grad_(True)
    for module in adapted_model.modules():
        if isinstance(module, LoraLayer):
            # PEFT would cast each input to float32, only for autocast to cast it back.
            module.cast_input_dtype_enabled = False
    return adapted_model


def merge_lora_adapters(model: AsrModel) -> AsrModel:
    """Return an equivalent model without adapters. The matrices, which it shares with `model`, are updated in place."""
    if not any(".lora_" in name for name, _ in model.named_parameters()):
        return model
    from peft.tuners.lora import LoraLayer

    adapter_names = []
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer):
            module.merge()
            adapter_names.append(name)
    merged_model = copy_modules(model)
    for name in adapter_names:
        merged_model.set_submodule(name, merged_model.get_submodule(f"{name}.base_layer"))
    return merged_model
