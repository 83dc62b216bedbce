from types import SimpleNamespace

import pytest

from buzzasr.decoding.types import RescoringWeights
from buzzasr.exporters.scoring import ExportScores, recommend_export


@pytest.mark.parametrize(
    ("to", "head_proposes", "export_cer", "expected"),
    [
        ("ctranslate2", True, 61, "--to onnx"),
        ("ggml", True, None, "--to onnx"),
        ("ctranslate2", True, 30, None),
        ("ctranslate2", False, 61, None),
        ("onnx", False, 40, "--to ctranslate2"),
        ("onnx", True, 40, "--to transformers"),
        ("onnx", True, None, None),
        ("sherpa-onnx", True, 40, "--to onnx"),
        ("arpa", True, None, None),
    ],
)
def test_a_better_export_is_named_only_if_there_is_one(to, head_proposes, export_cer, expected):
    model = SimpleNamespace(ctc_head=True, decoder=True)
    bundle = SimpleNamespace(model=model, decoding_weights=RescoringWeights(head_proposes=head_proposes))
    scores = export_cer and ExportScores(SimpleNamespace(cer=export_cer), SimpleNamespace(cer=29))
    advice = recommend_export(bundle, to, scores)
    assert expected in advice if expected else advice is None
