"""Switch off the usage reporting that dependencies enable by default."""

import os
import sys

# Each library reads its variable when it loads, and subprocesses inherit them.
_OPT_OUT_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    # Also covers transformers, peft and hf_xet.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def disable_telemetry() -> None:
    """Opt out, unless the user has set a library's variable."""
    unset_variables = {name: value for name, value in _OPT_OUT_VARIABLES.items() if not os.environ.get(name)}
    os.environ.update(unset_variables)
    # A library that was imported before buzzasr has already read the environment.
    if "ORT_DISABLE_TELEMETRY" in unset_variables and "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].disable_telemetry_events()
    if "HF_HUB_DISABLE_TELEMETRY" in unset_variables and "huggingface_hub.constants" in sys.modules:
        vars(sys.modules["huggingface_hub.constants"])["HF_HUB_DISABLE_TELEMETRY"] = True
