"""Save and restore the checkpoint from which a run resumes, and the weights with the best dev scores."""

import shutil
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from buzzasr.errors import BuzzError
from buzzasr.models.device import GB
from buzzasr.storage.migrations import select_frozen_parameters
from buzzasr.training.optimizer import Optimizer
from buzzasr.training.state import TrainState
from buzzasr.utils.io import PARTIAL_PREFIX, remove_path, replace_atomically

# At the peak: an old and a new checkpoint (the weights and two AdamW moments each), and two sets of best weights.
_TRAINABLE_COPIES_ON_DISK = 8
_OPTIMIZER_PREFIX = "optimizer:"
_FINGERPRINT_KEY = "base"


class CheckpointManager:
    """Stores only the trainable parameters. The frozen ones are loaded from the base model again."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._last_path = directory / "last.safetensors"
        # The best weights that the last checkpoint refers to must exist until that checkpoint is replaced.
        self._checkpointed_best_step: int | None = None

    def has_checkpoint(self) -> bool:
        return self._last_path.is_file()

    def require_disk_space(self, model: nn.Module) -> None:
        required_bytes = sum(
            parameter.nbytes * (_TRAINABLE_COPIES_ON_DISK if parameter.requires_grad else 1)
            for parameter in model.parameters()
        )
        used_bytes = sum(path.stat().st_size for path in self.directory.glob("*.safetensors"))
        free_bytes = shutil.disk_usage(self.directory.parent).free
        if free_bytes + used_bytes < required_bytes:
            raise BuzzError(
                f"Checkpoints need {required_bytes / GB:.1f} GB, and the disk of {self.directory.parent} has "
                f"{free_bytes / GB:.1f} GB free. Free disk space, or give an --out on another disk."
            )

    def save_checkpoint(self, model: nn.Module, optimizer: Optimizer, state: TrainState) -> None:
        tensors = _select_parameters(model, trainable=True)
        tensors |= {_OPTIMIZER_PREFIX + key: tensor for key, tensor in optimizer.state_dict().items()}
        tensors[_FINGERPRINT_KEY] = _compute_base_fingerprint(model)
        _write_tensors(self._last_path, tensors, state.to_json())
        self._checkpointed_best_step = state.early_stopping.best_step
        self._remove_stale_files(self._checkpointed_best_step)

    def read_state(self) -> TrainState:
        """Return the state of the last checkpoint, and remove the files that were written after it."""
        with _translate_read_errors(self._last_path), safe_open(self._last_path, "pt") as file:
            state = TrainState.from_json(file.metadata()["state"])
        self._checkpointed_best_step = state.early_stopping.best_step
        self._remove_stale_files(self._checkpointed_best_step)
        return state

    def restore_checkpoint(self, model: nn.Module, optimizer: Optimizer) -> None:
        with _translate_read_errors(self._last_path):
            tensors = load_file(self._last_path)
        for parameter in select_frozen_parameters(dict(model.named_parameters()), tensors):
            parameter.requires_grad_(False)
        fingerprint = tensors.pop(_FINGERPRINT_KEY, None)
        if fingerprint is not None and not fingerprint.equal(_compute_base_fingerprint(model)):
            raise BuzzError(f"The base has changed since {self._last_path} was saved. Restore it, or give --overwrite.")
        optimizer_keys = [key for key in tensors if key.startswith(_OPTIMIZER_PREFIX)]
        optimizer_state = {key.removeprefix(_OPTIMIZER_PREFIX): tensors.pop(key) for key in optimizer_keys}
        self._require_matching_shapes(model, tensors)
        optimizer.load_state_dict(optimizer_state)
        model.load_state_dict(_select_parameters(model, trainable=False) | tensors)

    def save_best_weights(self, model: nn.Module, step: int) -> None:
        _write_tensors(self._get_best_path(step), _select_parameters(model, trainable=True))
        self._remove_stale_files(step)

    def restore_best_weights(self, model: nn.Module, step: int) -> None:
        path = self._get_best_path(step)
        with _translate_read_errors(path):
            tensors = load_file(path)
        model.load_state_dict(_select_parameters(model, trainable=False) | tensors)

    def _require_matching_shapes(self, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        expected_shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
        for name, tensor in tensors.items():
            if list(tensor.shape) != expected_shapes.get(name):
                raise BuzzError(
                    f"{self._last_path} does not fit the model: {name} has the shape {list(tensor.shape)}, expected "
                    f"{expected_shapes.get(name, 'no such tensor')}. Resume with the inputs and the buzzasr version "
                    "that saved it, or start again with --overwrite."
                )

    def _get_best_path(self, step: int | None) -> Path:
        return self.directory / f"best-{step}.safetensors"

    def _remove_stale_files(self, best_step: int | None) -> None:
        required_paths = {self._get_best_path(best_step), self._get_best_path(self._checkpointed_best_step)}
        for path in [*self.directory.glob("best-*"), *self.directory.glob(f"{PARTIAL_PREFIX}*")]:
            if path not in required_paths:
                remove_path(path)


def _select_parameters(model: nn.Module, trainable: bool) -> dict[str, Tensor]:
    parameters = model.named_parameters()
    return {name: parameter.detach() for name, parameter in parameters if parameter.requires_grad == trainable}


def _compute_base_fingerprint(model: nn.Module) -> Tensor:
    """Return the first 16 values of each frozen parameter."""
    prefixes = [parameter.flatten()[:16].cpu() for parameter in _select_parameters(model, trainable=False).values()]
    return torch.cat(prefixes) if prefixes else torch.empty(0)


def _write_tensors(path: Path, tensors: dict[str, Tensor], state_json: str = "") -> None:
    try:
        with replace_atomically(path) as temporary_path:
            save_file(tensors, temporary_path, {"state": state_json})
    except (OSError, SafetensorError) as error:
        raise BuzzError(f"{path} cannot be written ({error}). Free disk space, then repeat the command.") from error


@contextmanager
def _translate_read_errors(path: Path) -> Generator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise BuzzError(f"{path} is damaged ({error}). Restore it, or start again with --overwrite.") from error
