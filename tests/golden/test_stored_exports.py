"""ONNX exports of every format open and give their stored transcripts."""

from pathlib import Path

import pytest

import buzzasr
from buzzasr.storage.onnx_export import ONNX_FORMAT
from buzzasr.utils.io import read_json


@pytest.mark.parametrize("format_number", range(1, ONNX_FORMAT + 1))
def test_transcripts_equal_the_stored_ones(open_archive, format_number):
    open_archive(f"onnx-{format_number}")
    expected = read_json(Path("onnx/transcripts.json"))
    assert all(expected.values())
    with buzzasr.load("onnx/export") as recognizer:
        assert {name: recognizer.transcribe(Path("corpus", name)).text for name in expected} == expected
