"""Fused AdamW with gradient clipping and loss scaling. It skips non-finite steps without a host synchronisation."""

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from buzzasr.models.base import AsrModel
from buzzasr.models.device import Hardware
from buzzasr.training.config import Config

_INITIAL_LOSS_SCALE = 2.0**12
# Applied after every finite step, so the scale is the scaler's only state. It doubles in 1,000 steps.
_LOSS_SCALE_GROWTH = 2 ** (1 / 1000)
# An update of a LoRA adapter changes its matrix far less than an equal update of the matrix itself.
_LORA_LR_FACTOR = 10


def _get_peak_lr(model: AsrModel, parameter_name: str, config: Config) -> float:
    peak_lr = {
        "encoder": config.encoder_rate,
        "decoder": config.decoder_rate,
        "embedding": config.embedding_rate,
        "head": config.head_rate,
    }[model.family.get_parameter_group(parameter_name)]
    return peak_lr * _LORA_LR_FACTOR if ".lora_" in parameter_name else peak_lr


class Optimizer:
    """Updates the parameters of `model` that require a gradient. Its `scaler` is enabled only for float16."""

    def __init__(self, model: AsrModel, hardware: Hardware, config: Config) -> None:
        self._device = hardware.device
        self._max_gradient_norm = config.max_gradient_norm
        self._parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self._parameters.items():
            weight_decay = config.weight_decay if parameter.dim() > 1 else 0.0
            groups.setdefault((_get_peak_lr(model, name, config), weight_decay), []).append(parameter)
        self._adamw = torch.optim.AdamW(
            [{"params": group, "peak_lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()],
            betas=(0.9, config.adam_beta2),
            fused=True,
        )
        self.scaler = GradScaler(
            hardware.device.type,
            init_scale=_INITIAL_LOSS_SCALE,
            growth_factor=_LOSS_SCALE_GROWTH,
            growth_interval=1,
            enabled=hardware.compute_dtype == torch.float16,
        )

    def zero_grad(self) -> None:
        """Set the gradients to None. AdamW skips such parameters, so a text step does not change the encoder."""
        self._adamw.zero_grad(set_to_none=True)

    def step(self, lr_factor: float) -> Tensor:
        """Update the weights at `lr_factor` times the peak learning rates, and clear the gradients.

        Returns a boolean scalar on the device: whether the gradients were finite. If not, no weight has changed.
        """
        for group in self._adamw.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self.scaler.unscale_(self._adamw)
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        is_finite = norm.isfinite()
        clipping_divisor = (norm / self._max_gradient_norm).clamp(min=1)
        if self._device.type != "mps":
            # The fused kernel reads these two attributes of GradScaler's protocol, even if the scaler is disabled.
            vars(self._adamw).update(grad_scale=clipping_divisor, found_inf=(~is_finite).float())
            self.scaler.step(self._adamw)
            self.scaler.update()
        elif is_finite:
            torch._foreach_div_(gradients, clipping_divisor)
            self._adamw.step()
        self.zero_grad()
        return is_finite

    def state_dict(self) -> dict[str, Tensor]:
        """Return `loss_scale`, and the AdamW state under keys such as `encoder.conv1.weight/exp_avg`."""
        tensors = {"loss_scale": torch.tensor(self.scaler.get_scale())}
        for name, parameter in self._parameters.items():
            tensors |= {f"{name}/{key}": tensor for key, tensor in self._adamw.state.get(parameter, {}).items()}
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for stored_key, tensor in tensors.items():
            if "/" in stored_key:
                name, key = stored_key.split("/")
                self._adamw.state[self._parameters[name]][key] = tensor.to(self._device, copy=True)
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": tensors["loss_scale"].item()})
