import os
import subprocess
import sys

SCRIPT = """
import subprocess, sys
import numpy as np
import buzzasr
from buzzasr.audio.segmentation import segment_audio

list(segment_audio([np.random.default_rng(0).normal(size=16_000).astype(np.float32)]))
assert "onnxruntime" in sys.modules
subprocess.run([sys.executable, "-c", "import onnxruntime"], check=True)

from huggingface_hub import constants
assert constants.HF_HUB_DISABLE_TELEMETRY
"""


def test_onnxruntime_leaves_no_device_id_or_event_queue(tmp_path):
    # onnxruntime also stays silent where it detects continuous integration, so those variables are not passed on.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.rglob("*")) == []
