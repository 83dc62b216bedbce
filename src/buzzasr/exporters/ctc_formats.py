"""Write the CTC head's formats: `onnx` for buzzasr without torch, and `sherpa-onnx`."""

import shutil
from pathlib import Path

from buzzasr.audio import Samples
from buzzasr.exporters.ctc_fst import write_ctc_fst
from buzzasr.lm.entropy_pruning import prune_to_size
from buzzasr.models.base import ModelBundle
from buzzasr.models.onnx_graphs.writing import write_ctc_graph
from buzzasr.storage.model_info import (
    MODEL_FORMAT,
    CtcInfo,
    ModelInfo,
    compute_checksums,
    write_model_info,
)
from buzzasr.storage.onnx_export import GRAPH_FILE, OnnxConfig, write_ngram_arrays, write_onnx_config
from buzzasr.utils.extras import require_extra
from buzzasr.utils.io import write_text

TOKENS_FILE = "tokens.txt"
FST_FILE = "lm.fst"

# sherpa-onnx scales audio to unit variance, so its graph restores this level, which is usual for recorded speech.
_SPEECH_RMS = 0.05
# The n-gram model may be as large as the graph, or as this.
_MIN_LM_BUDGET_BYTES = 11_000_000
_COMPRESSED_BYTES_PER_NGRAM = 7
_MAX_FST_NGRAMS = 300_000


def normalize_level(samples: Samples) -> Samples:
    """Return `samples` as the encoder gets them in sherpa-onnx."""
    return (samples - samples.mean()) * (_SPEECH_RMS / (float(samples.std()) or 1))


def write_onnx_export(bundle: ModelBundle, directory: Path, quantisation: str) -> None:
    write_ctc_graph(bundle, directory / GRAPH_FILE, use_int8=quantisation == "int8")
    if bundle.lm:
        graph_bytes = sum(path.stat().st_size for path in directory.iterdir())
        lm = prune_to_size(bundle.lm, max(_MIN_LM_BUDGET_BYTES, graph_bytes) // _COMPRESSED_BYTES_PER_NGRAM)
        write_ngram_arrays(directory, lm.get_arrays())
    encoder = bundle.model.encoder
    config = OnnxConfig(
        source_model_type=encoder.model_type, quantisation=quantisation, samples_per_frame=encoder.samples_per_frame
    )
    write_onnx_config(directory, config)
    characters = bundle.model.require_ctc_head().characters
    info = ModelInfo(
        format=MODEL_FORMAT,
        language_tokens=dict(bundle.language_tokens),
        short_context=bundle.short_context,
        live_ids=[],
        training_runs=list(bundle.training_runs),
        ctc=CtcInfo(characters=characters, ngram=bool(bundle.lm), weights=bundle.decoding_weights.model_dump()),
        checksums=compute_checksums(directory),
    )
    write_model_info(directory, info)


def write_sherpa_export(bundle: ModelBundle, directory: Path, quantisation: str) -> None:
    characters = bundle.model.require_ctc_head().characters
    if bundle.lm and bundle.decoding_weights.search_ngram:
        require_extra("export", "kaldifst")
        lm = prune_to_size(bundle.lm, _MAX_FST_NGRAMS)
        write_ctc_fst(characters, lm, bundle.decoding_weights, directory / FST_FILE)
    write_ctc_graph(bundle, directory / GRAPH_FILE, use_int8=quantisation == "int8", input_gain=_SPEECH_RMS)
    tokens = ["<blk>", *characters.replace(" ", "▁")]
    write_text(directory / TOKENS_FILE, "".join(f"{token} {index}\n" for index, token in enumerate(tokens)))
    shutil.copyfile(Path(__file__).with_name("sherpa_example.py"), directory / "example.py")
