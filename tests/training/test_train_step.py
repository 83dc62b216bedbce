from functools import partial

import pytest
import torch
from training.trainer_helpers import TrainerComponents, flatten_weights

from buzzasr import BuzzError
from buzzasr.models.base import AsrModel
from buzzasr.models.device import Hardware
from buzzasr.training.collation import Collator
from buzzasr.training.losses import LossComputer
from buzzasr.training.samplers import SpeechSampler


@pytest.fixture
def create_components(random_model_directory):
    return partial(TrainerComponents, random_model_directory)


def compute_loss_terms(components, examples):
    collator = Collator(components.model, components.batch_source.read_audio, components.hardware, components.config)
    batch = collator.collate_examples(examples, augment=True)
    return LossComputer(components.model, components.hardware, components.config).compute_loss_terms(batch)


def limit_device_memory(model, max_example_count):
    def check_batch_size(_module, inputs):
        if len(inputs[0]) > max_example_count:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.encoder.register_forward_pre_hook(check_batch_size)


@pytest.mark.parametrize("term", ["cross_entropy", "ctc"])
def test_the_loss_of_a_clip_does_not_depend_on_its_batch(create_components, term):
    components = create_components()
    examples = components.speech_batches[0] + components.build_mixed_length_batch()
    separate_losses = [getattr(compute_loss_terms(components, [example]), term) for example in examples]
    batch_loss = getattr(compute_loss_terms(components, examples), term)
    torch.testing.assert_close(batch_loss, sum(separate_losses), atol=0, rtol=1e-6)


@pytest.mark.parametrize("memory_settings", [{"micro_batch_seconds": 1}, {"gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    # The CTC recursions accumulate more rounding error than the cross-entropy does.
    [({}, 1e-5), ({"ctc_weight": 0}, 1e-6), ({"ctc_weight": 0, "short_context": False}, 1e-6)],
    ids=str,
)
def test_memory_settings_do_not_change_the_gradient(create_components, memory_settings, settings, tolerance):
    components = create_components(**settings)
    examples = components.build_mixed_length_batch()
    actual = create_components(**settings, **memory_settings).compute_gradient(examples)
    torch.testing.assert_close(actual, components.compute_gradient(examples), atol=tolerance, rtol=1e-4)


def test_a_model_without_a_decoder_trains_on_the_ctc_loss(create_components):
    components = create_components()
    components.model = AsrModel(components.model.encoder, components.model.ctc_head, None)
    trainer = components.create_trainer()
    examples = SpeechSampler(components.clips, None, components.config).sample_epoch(0)[0]
    losses = [trainer.train_step(examples, 1) for _ in range(3)]
    assert losses[2] < losses[0]


@pytest.mark.parametrize("settings", [{}, {"text_vectors": 1500, "share_text_vectors": False}], ids=str)
def test_a_text_step_changes_only_the_decoder(create_components, device, settings):
    components = create_components(device, weight_decay=0.1, **settings)
    trainer = components.create_trainer()
    # After a speech step, both momentum and weight decay would change the encoder.
    trainer.train_step(components.build_clean_batch(3), 1)
    encoder_weights = flatten_weights(trainer.model.encoder)
    decoder_weights = flatten_weights(trainer.model.decoder)
    trainer.train_step(components.text_batch, 1)
    assert flatten_weights(trainer.model.encoder).equal(encoder_weights)
    assert not flatten_weights(trainer.model.decoder).equal(decoder_weights)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("train_convolutions", [False, True])
def test_the_convolutions_change_only_with_train_convolutions(create_components, lora_rank, train_convolutions):
    components = create_components(lora_rank=lora_rank, train_convolutions=train_convolutions)
    convolutions = (components.model.encoder.conv1, components.model.encoder.conv2)
    initial_weights = [convolution.weight.clone() for convolution in convolutions]
    components.create_trainer().train_step(components.speech_batches[0], 1)
    for convolution, initial_weight in zip(convolutions, initial_weights, strict=True):
        assert convolution.weight.equal(initial_weight) != train_convolutions


@pytest.mark.slow
@pytest.mark.parametrize(("short_context", "example_count"), [(True, 4), (False, 1)])
def test_bfloat16_on_a_cpu_approximates_the_float32_gradient(
    whisper_tiny_directory, monkeypatch, short_context, example_count
):
    gradients = []
    # A processor without bfloat16 instructions emulates them.
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(Hardware, "compute_dtype", dtype)
        components = TrainerComponents(whisper_tiny_directory, short_context=short_context)
        gradients.append(components.compute_gradient(components.build_mixed_length_batch()[:example_count]))
    assert not torch.equal(*gradients)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.98


def test_a_non_finite_step_changes_no_weight(create_components, device):
    components = create_components(device)
    trainer = components.create_trainer()
    initial_weights = flatten_weights(trainer.model)
    with trainer.model.decoder.embedding.register_hook(lambda gradient: gradient * torch.inf):
        assert trainer.train_step(components.speech_batches[0], 1).isnan()
    assert flatten_weights(trainer.model).equal(initial_weights)
    assert trainer.train_step(components.speech_batches[0], 1).isfinite()
    assert flatten_weights(trainer.model).isfinite().all()


def test_an_out_of_memory_error_halves_the_micro_batch(create_components):
    components = create_components(short_context=False)
    limit_device_memory(components.model, max_example_count=2)
    assert components.create_trainer().train_step(components.build_clean_batch(3), 1).isfinite()
    assert components.state.micro_batch_seconds == 60


def test_an_out_of_memory_error_is_reported_after_trying_gradient_checkpointing(create_components):
    components = create_components()
    limit_device_memory(components.model, max_example_count=0)
    with pytest.raises(BuzzError, match="smaller model"), components.hardware.translate_oom_errors():
        components.create_trainer().train_step(components.speech_batches[0], 1)
    assert components.state.gradient_checkpointing
