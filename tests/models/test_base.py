"""The model interfaces, exercised by a CTC-only family that is defined entirely in this file."""

import pytest
import torch
from helpers import create_tone, read_demo_clips
from safetensors.torch import load_file
from torch import nn

import buzzasr
from buzzasr.models import base
from buzzasr.models.base import AsrModel, CtcHead, ModelBundle, ModelFamily, SpeechEncoder, register_model_family
from buzzasr.models.lora import add_lora_adapters, count_lora_parameters, merge_lora_adapters
from buzzasr.models.serialization import load_bundle, save_bundle, save_tensors
from buzzasr.utils.io import write_json

AUDIO = torch.from_numpy(create_tone(0.1))[None]
LENGTHS = torch.tensor([1600])


class EnergyEncoder(SpeechEncoder):
    """Each frame's state is a function of its RMS level."""

    model_type = "energy"
    width = 4
    samples_per_frame = 160
    feature_bin_count = 1
    features_per_frame = 1

    def __init__(self):
        super().__init__()
        self.front_end = nn.Linear(1, self.width)
        self.projection = nn.Linear(self.width, self.width)

    def get_window_length(self, sample_count, short_context, frame_multiple):
        return sample_count + -sample_count % (self.samples_per_frame * frame_multiple)

    def embed_audio(self, audio, lengths=None, spec_augment_masks=None):
        return self.front_end(audio.unflatten(1, (-1, self.samples_per_frame)).std(dim=2, keepdim=True))

    def run_layers(self, states, frame_counts=None):
        return self.projection(states)

    def freeze_front_end(self):
        self.front_end.requires_grad_(False)


class EnergyFamily(ModelFamily):
    model_type = "energy"
    display_name = "Energy"
    lora_target_modules = ("projection",)

    def load(self, directory, info, keep_stored_dtype):
        encoder = EnergyEncoder()
        encoder.load_state_dict(load_file(directory / "model.safetensors"))
        return ModelBundle(AsrModel(encoder, None, None))

    def save(self, bundle, directory, dtype):
        write_json(directory / "config.json", {"model_type": self.model_type})
        save_tensors(bundle.model.encoder.state_dict(), directory / "model.safetensors")

    def is_trained_with_lora(self, parameter_name):
        return parameter_name.startswith(("encoder.front_end.", "head."))

    def estimate_activation_bytes(self, model, hardware, gradient_checkpointing):
        return 2**20


@pytest.fixture(autouse=True)
def _register_family(monkeypatch):
    monkeypatch.setattr(base, "_families", {family.model_type: family for family in base.list_model_families()})
    register_model_family(EnergyFamily())


@pytest.fixture
@torch.no_grad()
def model():
    """Predicts "a" for a loud frame, the blank for a quiet one, and a space between the two levels."""
    encoder = EnergyEncoder()
    encoder.front_end.weight.fill_(250)
    encoder.front_end.bias.fill_(-2.5)
    encoder.projection.weight.copy_(torch.eye(encoder.width))
    encoder.projection.bias.zero_()
    ctc_head = CtcHead("a ", encoder.width)
    ctc_head.linear.weight.copy_(torch.tensor([[-1], [1], [0]]))
    ctc_head.linear.bias.zero_()
    return AsrModel(encoder, ctc_head, None)


@pytest.fixture
def model_directory(model, tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    save_bundle(ModelBundle(model, language_tokens={"kat": "kat"}, short_context=True), directory)
    return directory


def list_trainable_names(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def test_a_ctc_only_model_is_saved_and_loaded(model, model_directory):
    output = load_bundle(model_directory).model(AUDIO, LENGTHS)
    assert output.decoder_logits is None
    assert torch.equal(output.ctc_log_probs, model(AUDIO, LENGTHS).ctc_log_probs)


def test_a_ctc_only_model_transcribes(model_directory):
    [clip] = read_demo_clips("test", 1)
    assert buzzasr.load(model_directory).transcribe(clip).text.startswith("a")


@pytest.mark.slow
def test_a_ctc_only_model_trains(model_directory, train_random_model):
    summary = train_random_model(base=model_directory, recipe="auto", settings={"max_steps": 2})
    assert summary.steps["total"] == 2


def test_a_ctc_only_model_is_refused_by_a_whisper_format(model_directory, tmp_path):
    with pytest.raises(buzzasr.BuzzError, match=r"only for Whisper\. Use --to onnx"):
        buzzasr.export(model_directory, to="ggml", out=tmp_path / "model.bin")


def test_parameters_have_the_names_and_order_of_checkpoints(random_model_directory):
    model = load_bundle(random_model_directory).model.replace_ctc_head(CtcHead("a", 32))
    groups = {name: model.family.get_parameter_group(name) for name, _ in model.named_parameters()}
    assert list(dict.fromkeys(groups.values())) == ["encoder", "embedding", "decoder", "head"]
    assert list(groups)[-2:] == ["head.linear.weight", "head.linear.bias"]


def test_changing_a_new_model_leaves_its_source_intact(model):
    expected = list_trainable_names(model)
    model.replace_ctc_head(None).encoder.freeze_front_end()
    assert list_trainable_names(model) == expected


def test_a_new_model_shares_storage_with_its_source(model):
    assert base.copy_modules(model).encoder.projection.weight.data_ptr() == model.encoder.projection.weight.data_ptr()


@pytest.mark.slow
def test_lora_trains_adapters_and_the_parameters_that_the_family_names(model):
    expected_source_names = list_trainable_names(model)
    model.encoder.freeze_front_end()
    assert list_trainable_names(add_lora_adapters(model, rank=2, seed=0)) == [
        "encoder.projection.lora_A.default.weight",
        "encoder.projection.lora_B.default.weight",
        "head.linear.weight",
        "head.linear.bias",
    ]
    assert list_trainable_names(model) == expected_source_names[2:]


@pytest.mark.slow
def test_lora_parameters_are_counted_in_advance(model):
    parameters = add_lora_adapters(model, rank=2, seed=0).named_parameters()
    assert count_lora_parameters(model, rank=2) == sum(value.numel() for name, value in parameters if ".lora_" in name)


@pytest.mark.slow
def test_merging_lora_adapters_keeps_the_output(model):
    adapted_model = add_lora_adapters(model, rank=2, seed=0)
    nn.init.ones_(adapted_model.encoder.projection.lora_B["default"].weight)
    expected = adapted_model(AUDIO, LENGTHS).ctc_log_probs
    merged_model = merge_lora_adapters(adapted_model)
    assert merged_model.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(merged_model(AUDIO, LENGTHS).ctc_log_probs, expected)
