"""A disk cache of a frozen encoder's output, addressed by the content of the audio."""

import hashlib
import threading
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from buzzasr.audio import Samples
from buzzasr.errors import BuzzError
from buzzasr.models.base import AsrModel, SpeechEncoder, copy_modules, pad_clips
from buzzasr.models.device import Hardware
from buzzasr.models.quantization import is_int8_available, quantize_model
from buzzasr.models.torch_backend import use_inference_mode
from buzzasr.utils.io import replace_atomically

BYTES_PER_VALUE = 2

# The values of each parameter that identify an encoder.
_DIGESTED_VALUES = 64


class StateCache:
    """Implements `StateProvider` with one float16 file for each window. Any process may share `directory`."""

    def __init__(self, encoder: SpeechEncoder, hardware: Hardware, directory: Path) -> None:
        self._encoder = encoder
        self._hardware = Hardware(hardware.device)
        self.directory = directory
        self._conversion_lock = threading.Lock()
        self._encoder_digest = hashlib.sha256(encoder.model_type.encode())
        for parameter in encoder.parameters():
            self._encoder_digest.update(parameter.detach().flatten()[:_DIGESTED_VALUES].cpu().numpy())

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copies of a model share its cache."""
        return self

    def get_states(self, samples: Samples) -> Tensor:
        """Return frames x width on the CPU, from the disk if they are there."""
        return torch.from_numpy(np.load(self.store_states(samples)))

    def store_states(self, samples: Samples) -> Path:
        """Encode `samples` unless their file exists, and return its path."""
        window = pad_clips([samples], self._encoder.get_window_length(len(samples), True, 1))
        digest = self._encoder_digest.copy()
        digest.update(window.numpy())
        path = self.directory / f"{digest.hexdigest()[:32]}.npy"
        if not path.exists():
            with self._conversion_lock:
                encoder = self.inference_encoder
            with use_inference_mode(self._hardware):
                states = encoder.run_layers(encoder.embed_audio(self._hardware.to_device(window)))[0]
            try:
                with replace_atomically(path) as temporary_path:
                    np.save(temporary_path, states.half().cpu().numpy())
            except OSError as error:
                raise BuzzError(
                    f"{path} cannot be written ({error}). Free disk space, then repeat the command."
                ) from error
        return path

    @cached_property
    def inference_encoder(self) -> SpeechEncoder:
        """In int8 where recognition is, so that the adapter is trained on the states that it will get."""
        model = AsrModel(copy_modules(self._encoder), None, None).eval()
        if self._hardware.device.type == "cpu" and is_int8_available():
            quantize_model(model)
        return model.encoder
