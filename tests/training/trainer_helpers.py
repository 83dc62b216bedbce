"""Build a `Trainer` on generated audio, without a corpus or a run directory."""

import io

import numpy as np
import torch
from training.run_helpers import DATASET_STATISTICS

from buzzasr.audio import SAMPLE_RATE
from buzzasr.corpus.audio_store import AudioStore
from buzzasr.models.device import Hardware
from buzzasr.models.serialization import load_bundle
from buzzasr.training.auto_recipe import resolve_auto_recipe
from buzzasr.training.checkpoint import CheckpointManager
from buzzasr.training.distributed import DistributedContext
from buzzasr.training.examples import Clip, ExampleBuilder, WindowSegment
from buzzasr.training.loader import BatchSource
from buzzasr.training.model_setup import build_trainable_model
from buzzasr.training.samplers import SpeechSampler, TextSampler, compute_planned_steps
from buzzasr.training.state import TrainState
from buzzasr.training.time_budget import PhaseTimer, TimeBudget
from buzzasr.training.trainer import Trainer

_DEFAULT_SETTINGS = {"batch_seconds": 12, "text_batch_lines": 4, "micro_batch_seconds": 120}
_AUGMENTED_EPOCH = 20


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class TrainerComponents:
    """The components of an `auto` run on 40 clips of 1 to 4 s. `settings` override the recipe's."""

    def __init__(self, base_directory, device="cpu", **settings):
        bundle = load_bundle(base_directory)
        self.hardware = Hardware.detect(device)
        self.config, _ = resolve_auto_recipe(DATASET_STATISTICS, 90, 0, None, {}, _DEFAULT_SETTINGS | settings)
        self.model = build_trainable_model(bundle.model.to(self.hardware.device), "abc ", ["abc"], self.config)
        self._initialize_ctc_head()
        language_id = bundle.tokenizer.language_ids["ka"]
        store = AudioStore(io.BytesIO())
        rng = np.random.default_rng(0)
        self.clips = []
        for seconds in rng.uniform(1, 4, 40):
            audio = store.add(rng.normal(0, 0.1, round(seconds * SAMPLE_RATE)).astype(np.float32))
            self.clips.append(Clip(audio, [40] * round(4 * seconds), language_id, "abc cab"))
        lines = [("a b " * count, language_id) for count in range(1, 13)]
        speech_sampler = SpeechSampler(self.clips, bundle.tokenizer, self.config)
        text_sampler = TextSampler(lines, bundle.tokenizer, self.config)
        self.batch_source = BatchSource(speech_sampler, text_sampler, store.read)
        self.builder = ExampleBuilder(bundle.tokenizer)
        self.speech_batches = speech_sampler.sample_epoch(_AUGMENTED_EPOCH)
        self.text_batch = next(text_sampler.iterate_batches())
        self.state = TrainState(
            planned_steps=compute_planned_steps(self.config, speech_sampler, text_sampler),
            micro_batch_seconds=self.config.micro_batch_seconds,
            gradient_checkpointing=self.config.gradient_checkpointing,
        )

    def _initialize_ctc_head(self):
        """With its initial weights of zero, the head would pass no gradient to the encoder."""
        generator = torch.Generator().manual_seed(0)
        for parameter in self.model.ctc_head.parameters() if self.model.ctc_head else ():
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 10)

    def create_trainer(self, checkpoint_directory=None, minutes=None, clock=None, distributed=None):
        checkpoints = checkpoint_directory and CheckpointManager(checkpoint_directory)
        budget = TimeBudget.from_minutes(minutes, PhaseTimer(clock=clock))
        distributed = distributed or DistributedContext()
        return Trainer(
            self.model, self.hardware, self.config, self.state, self.batch_source, checkpoints, budget, distributed
        )

    def build_mixed_length_batch(self):
        """Return augmented examples of 3 to 4 s, which share a micro-batch but not a window length."""
        examples = [example for batch in self.speech_batches for example in batch]
        return [example for example in examples if 3 * SAMPLE_RATE < example.length < 4 * SAMPLE_RATE][:4]

    def build_clean_batch(self, example_count):
        clips = self.clips[:example_count]
        return [self.builder.build_speech_example([WindowSegment(clip)], clip.length, False) for clip in clips]

    def compute_gradient(self, examples):
        """Return the unscaled gradient of all trainable parameters as one vector on the CPU."""
        trainer = self.create_trainer()
        trainer.accumulator.compute_gradients(examples)
        gradients = [parameter.grad.flatten() for parameter in self.model.parameters() if parameter.requires_grad]
        return torch.cat(gradients).cpu().double() / trainer.optimizer.scaler.get_scale()


def flatten_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
