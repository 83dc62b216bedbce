"""The hybrid CTC/attention loss of a micro-batch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from buzzasr.models.base import AsrModel
from buzzasr.models.device import Hardware
from buzzasr.training.collation import Batch
from buzzasr.training.config import Config
from buzzasr.training.ctc_loss import compute_ctc_loss
from buzzasr.training.samplers import create_rng


@dataclass(frozen=True)
class LossTerms:
    """Scalars, each summed over the examples. A term is None if the model or the step does not have it."""

    cross_entropy: Tensor | None = None
    ctc: Tensor | None = None

    def compute_total(self, ctc_weight: float) -> Tensor:
        """Return `cross_entropy + ctc_weight * ctc`, or the only term, unweighted."""
        if self.ctc is None:
            assert self.cross_entropy is not None
            return self.cross_entropy
        return self.ctc if self.cross_entropy is None else self.cross_entropy + ctc_weight * self.ctc


@dataclass(frozen=True)
class LossComputer:
    model: AsrModel
    hardware: Hardware
    config: Config

    def compute_loss_terms(self, batch: Batch, step: int = 0, micro_batch_index: int = 0) -> LossTerms:
        """Run the forward pass under autocast. `step` and `micro_batch_index` seed the vectors of a text step."""
        to_device = self.hardware.to_device
        tokens = to_device(batch.tokens) if self.model.decoder else None
        label_indices = to_device(batch.label_indices)
        with self.hardware.autocast():
            if batch.audio is None:
                assert tokens is not None
                vectors = self._draw_text_vectors(len(tokens), step, micro_batch_index)
                logits = self.model.compute_decoder_logits(tokens, vectors, label_indices=label_indices)
                return LossTerms(self._compute_cross_entropy(logits, batch.labels))
            masks = batch.spec_augment_masks and tuple(map(to_device, batch.spec_augment_masks))
            output = self.model(to_device(batch.audio), batch.lengths, tokens, label_indices, masks)
            cross_entropy = None
            ctc = None
            if output.decoder_logits is not None:
                cross_entropy = self._compute_cross_entropy(output.decoder_logits, batch.labels)
            if batch.ctc_targets:
                ctc = compute_ctc_loss(output.ctc_log_probs, batch.ctc_targets, self.hardware)
        return LossTerms(cross_entropy, ctc)

    def _draw_text_vectors(self, line_count: int, step: int, micro_batch_index: int) -> Tensor:
        """Return the random vectors that replace the encoder states: (1 or `line_count`) x `text_vectors` x width."""
        is_shared = self.config.share_text_vectors
        seed = create_rng(self.config.seed, "vectors", step, 0 if is_shared else micro_batch_index).getrandbits(32)
        generator = torch.Generator(self.hardware.device).manual_seed(seed)
        shape = (1 if is_shared else line_count, self.config.text_vectors, self.model.encoder.width)
        return torch.randn(shape, generator=generator, device=self.hardware.device)

    def _compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """`logits` is labels x active tokens, and `labels` are token ids on the host."""
        return F.cross_entropy(
            logits.float(),
            self.model.require_decoder().token_id_to_index[self.hardware.to_device(labels)],
            reduction="sum",
            label_smoothing=self.config.label_smoothing if self.model.training else 0.0,
        )
