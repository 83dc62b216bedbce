"""The `auto` recipe for a base without a decoder, which is trained on the CTC loss alone."""

from buzzasr.errors import BuzzError
from buzzasr.storage.schemas import Settings
from buzzasr.training.auto_recipe import (
    Choice,
    apply_choices,
    choose_batch_size,
    choose_shared_head_rows,
)
from buzzasr.training.config import Config
from buzzasr.training.recipes import DatasetStatistics, compute_text_line_limit, select_compile_mode

# The top layers of an encoder specialise in its pretraining task. They help only if that task was this language.
_LAYER_FRACTION = 2 / 3
_FAMILIAR_CER = 60
_FROZEN_BATCH_SECONDS = 32.0
_FROZEN_EPOCHS = 40

DISTORTION_SETTINGS: Settings = {
    "speed_change": 0.1,
    "noise_share": 0.3,
    "babble_share": 0.2,
    "reverb_share": 0.2,
    "telephone_share": 0.1,
    "codec_share": 0.05,
}
_REQUIRED_SETTINGS: Settings = {"tokenizer": "stock", "alpha": 1.0, "text_stage_share": 0.0, "decoding": "ctc"}
_FIXED_SETTINGS: Settings = {
    **_REQUIRED_SETTINGS,
    **DISTORTION_SETTINGS,
    "ctc_weight": 1.0,
    "decoder_rate": 0.0,
    "embedding_rate": 0.0,
    "encoder_rate": 5e-5,
    "head_rate": 1e-3,
    "train_convolutions": False,
    "patience": 8,
    "closing_stage_share": 0.0,
    "schedule": "hold",
    "warmup_steps": 200,
    "weight_decay": 0.01,
    "adam_beta2": 0.98,
    "dropout": 0.05,
    "masked_bins": 0.1,
    "masked_time": 0.05,
    "augmentation_warmup_epochs": 2,
}
_FROZEN_SETTINGS: Settings = {
    "head_rate": 2e-3,
    "weight_decay": 0.05,
    "dropout": 0.15,
    "masked_time": 0.1,
    "compile": False,
    "batch_seconds": _FROZEN_BATCH_SECONDS,
    "epochs": _FROZEN_EPOCHS,
}


def resolve_ctc_recipe(
    statistics: DatasetStatistics,
    base_cer: float,
    layer_count: int,
    is_frozen: bool,
    minutes: float | None,
    base_settings: Settings,
    overrides: Settings,
) -> tuple[Config, list[Choice]]:
    """Return the config, and the choices that `overrides` did not replace.

    `layer_count` is that of the encoder, or 0 if it must keep them all. See `resolve_auto_recipe` for the others.
    """
    for name, value in _REQUIRED_SETTINGS.items():
        if overrides.get(name, value) != value:
            raise BuzzError(f"The base has no decoder, so {name} must be {value}. Remove it from --set.")
    if not overrides.get("ctc_weight", 1):
        raise BuzzError("The base has no decoder, so ctc_weight cannot be 0. Remove it from --set.")
    settings = _FIXED_SETTINGS | base_settings
    settings["compile"] = select_compile_mode(statistics.device_type)
    settings["text_lines"] = compute_text_line_limit("auto", minutes, statistics.device_type)
    choices = [choose_shared_head_rows(statistics)]
    if is_frozen:
        settings |= _FROZEN_SETTINGS
        settings["eval_every"] = round(min(2000, max(100, 2 * statistics.train_seconds / _FROZEN_BATCH_SECONDS)))
        reason = "fine-tuning the encoder needs CUDA to be fast enough, so an adapter is trained on its cached states"
        choices.append(Choice({"freeze_encoder": True}, reason))
    else:
        batch_choice = choose_batch_size(statistics, minutes)
        del batch_choice.settings["text_batch_lines"]
        choices.append(batch_choice)
    if is_frozen and layer_count and base_cer >= _FAMILIAR_CER:
        reason = f"the base does not transcribe this language, so the top of its {layer_count} layers would not help"
        choices.append(Choice({"encoder_layers": max(1, round(_LAYER_FRACTION * layer_count))}, reason))
    return apply_choices(settings, choices, overrides)
