"""Export a model for another runtime, verify it there, and optionally push it to the Hugging Face hub."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from buzzasr.audio import WINDOW_SAMPLES, WINDOW_SECONDS, Samples, read_audio
from buzzasr.errors import BuzzError
from buzzasr.example import DEMO_CORPUS
from buzzasr.exporters.card import CardDetails, describe_export_contents, render_export_card
from buzzasr.exporters.ctc_formats import FST_FILE, TOKENS_FILE, normalize_level, write_onnx_export, write_sherpa_export
from buzzasr.exporters.parity import Parity, measure_ctc_parity, measure_parity
from buzzasr.exporters.privacy import remove_private_text
from buzzasr.exporters.runtimes import decode_in_runtime
from buzzasr.exporters.scoring import ExportScores, recommend_export, score_export
from buzzasr.lm.arpa import write_arpa
from buzzasr.models.base import ModelBundle
from buzzasr.models.embeddings import convert_to_stock_layout
from buzzasr.models.serialization import load_bundle, save_bundle
from buzzasr.models.whisper.model import MODEL_TYPE
from buzzasr.storage.model_info import CARD_FILE, EXTRAS_DIRECTORY, INFO_FILE, is_onnx_export
from buzzasr.storage.onnx_export import COMPRESSED_NGRAM_FILE, GRAPH_FILE
from buzzasr.storage.run_directory import read_training_runs
from buzzasr.utils import hub
from buzzasr.utils.extras import format_install_hint, require_extra
from buzzasr.utils.io import StrPath, to_paths, write_text
from buzzasr.utils.logging import log
from buzzasr.utils.outputs import stage_directory, stage_file

# The maximum `Parity.shortfall`, in nats. A wrong token id or tensor causes several.
_TOLERANCES = {"float32": 0.02, "float16": 0.05, "int8": 0.2, "q8_0": 0.2, "q5_0": 0.5, "q4_0": 1.0}
# The offset and duration, in seconds, of the default clips for the parity check.
_DEMO_CLIPS = ((0, 4), (10, 6), (20, 9))


@dataclass(frozen=True)
class Export:
    path: str
    quantisation: str
    dropped_tokens: int
    """The number of tokens dropped from another trainer's vocabulary to fit the stock size."""
    runtime: str
    parity: Parity | None
    """None if the runtime is not installed, and for `arpa`."""
    url: str | None
    contents: str
    """What the export discloses of the training data."""
    scores: ExportScores | None
    """None if the run's dev audio or the runtime is not available, and for `arpa`."""
    advice: str | None = None
    """Names a more accurate export of this model, if there is one."""


@dataclass(frozen=True)
class _ExportFormat:
    write: Callable[[ModelBundle, Path, str], None]
    quantisations: tuple[str, ...]
    """The first is the default."""
    runtime: str
    """The module that runs the parity check. Empty if the format has no runtime."""
    marker_file: str | None
    """A file that identifies a directory of this format. None if the export is a single file."""
    has_decoder: bool = False
    has_lm: bool = True
    stale_files: str = f"{EXTRAS_DIRECTORY}/*.safetensors"
    """A glob for the files that an earlier export may have, and this one may lack."""


def _write_transformers(bundle: ModelBundle, path: Path, quantisation: str) -> None:
    save_bundle(bundle, path, getattr(torch, quantisation))


def _write_ctranslate2(bundle: ModelBundle, path: Path, quantisation: str) -> None:
    require_extra("export", "ctranslate2")
    from ctranslate2.converters import TransformersConverter

    with tempfile.TemporaryDirectory(dir=path.parent) as source_directory:
        save_bundle(bundle, Path(source_directory))
        # Without these files, faster-whisper silently uses whisper-tiny's.
        converter = TransformersConverter(source_directory, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(str(path), quantization=quantisation, force=True)


def _write_ggml(bundle: ModelBundle, path: Path, quantisation: str) -> None:
    require_extra("export", "gguf")
    from buzzasr.exporters.ggml import write_ggml

    write_ggml(bundle, path, quantisation)


def _write_arpa(bundle: ModelBundle, path: Path, _: str) -> None:
    if not bundle.lm:
        raise BuzzError("The model has no n-gram model that can be exported. Train it with --recipe auto.")
    write_arpa(bundle.lm, path)


_FORMATS = {
    "onnx": _ExportFormat(
        write_onnx_export, ("int8", "float32"), "onnxruntime", GRAPH_FILE, stale_files=COMPRESSED_NGRAM_FILE
    ),
    "sherpa-onnx": _ExportFormat(
        write_sherpa_export, ("int8", "float32"), "sherpa_onnx", TOKENS_FILE, stale_files=FST_FILE
    ),
    "arpa": _ExportFormat(_write_arpa, ("float32",), "", None),
    "transformers": _ExportFormat(
        _write_transformers, ("float32", "float16"), "transformers", INFO_FILE, has_decoder=True
    ),
    "ctranslate2": _ExportFormat(
        _write_ctranslate2,
        ("float16", "float32", "int8"),
        "faster_whisper",
        "model.bin",
        has_decoder=True,
        has_lm=False,
    ),
    "ggml": _ExportFormat(
        _write_ggml, ("float16", "q8_0", "q5_0", "q4_0"), "pywhispercpp", None, has_decoder=True, has_lm=False
    ),
}


def export(
    model: StrPath,
    *,
    to: str,
    out: StrPath,
    quantisation: str | None = None,
    check: StrPath | Iterable[StrPath] = (),
    push: str | None = None,
    public: bool = False,
    include_private_text: bool = False,
    overwrite: bool = False,
) -> Export:
    """Export `model` in the format `to`, as the new directory `out` or, for ggml and arpa, the new file `out`.

    The export is kept only if its runtime decodes the `check` audio as buzzasr does. `push` names a repository on the
    Hugging Face hub, which is private unless `public`. N-grams that occur in only one line of the training text are
    omitted unless `include_private_text`.
    """
    if to not in _FORMATS:
        raise BuzzError(f"There is no format {to!r}. Use one of: {', '.join(_FORMATS)}.")
    export_format = _FORMATS[to]
    quantisation = quantisation or export_format.quantisations[0]
    if quantisation not in export_format.quantisations:
        choices = ", ".join(export_format.quantisations)
        raise BuzzError(f"{to} has no quantisation {quantisation!r}. Use one of: {choices}.")
    clips = _read_clips(to_paths(check))
    model_directory = hub.resolve_model_directory(model)
    output_path = Path(out)
    inputs = [model_directory, *model_directory.iterdir(), *to_paths(check)]
    staging = (
        stage_directory(output_path, export_format.marker_file, overwrite, inputs, export_format.stale_files)
        if export_format.marker_file
        else stage_file(output_path, overwrite, inputs)
    )
    with staging as staged_path:
        bundle, dropped_count = _load_source(model_directory, export_format)
        source_lm = bundle.lm if export_format.has_lm else None
        bundle = replace(bundle, lm=source_lm, training_runs=read_training_runs(model_directory))
        if not include_private_text:
            bundle = remove_private_text(bundle)
        is_pruned = bundle.lm is not source_lm
        contents = describe_export_contents(bundle, to)
        log.info("Writing %s for %s, in %s. %s", output_path, to, quantisation, contents)
        export_format.write(bundle, staged_path, quantisation)
        parity = _check_parity(bundle, export_format, staged_path, clips, _TOLERANCES[quantisation])
        scores = score_export(model_directory, staged_path, export_format.runtime) if parity else None
        advice = recommend_export(bundle, to, scores)
        details = CardDetails(to, bundle.get_only_language_token(), contents, scores, is_pruned, advice)
        card = render_export_card(model_directory, hub.get_model_name(model), details)
        uploads: dict[str, Path | bytes] = {output_path.name: output_path, CARD_FILE: card.encode()}
        if export_format.marker_file:
            write_text(staged_path / CARD_FILE, card)
            names = [file.relative_to(staged_path) for file in sorted(staged_path.rglob("*")) if file.is_file()]
            uploads = {name.as_posix(): output_path / name for name in names}
    url = _push_export(uploads, output_path, push, public) if push else None
    runtime = export_format.runtime
    return Export(str(output_path), quantisation, dropped_count, runtime, parity, url, contents, scores, advice)


def _push_export(uploads: dict[str, Path | bytes], path: Path, repository: str, public: bool) -> str:
    try:
        return hub.push_files(uploads, repository, public)
    except BuzzError as error:
        raise BuzzError(f"{error} The export is kept in {path}, so repeat the command with --overwrite.") from error


def _load_source(directory: Path, export_format: _ExportFormat) -> tuple[ModelBundle, int]:
    """Return the model, with Whisper's stock token ids if they are exported, and the number of tokens dropped."""
    if is_onnx_export(directory):
        raise BuzzError(f"{directory} is an ONNX export, which cannot be converted. Give the run that it came from.")
    source = load_bundle(directory)
    if not export_format.has_decoder:
        if not source.model.ctc_head:
            raise BuzzError(
                f"{directory} has no CTC head, which this format needs. Train it with --recipe auto, "
                "or export a Whisper with --to ctranslate2."
            )
        return source, 0
    if source.model.family.model_type != MODEL_TYPE:
        raise BuzzError(
            f"{directory} is a {source.model.family.display_name} model, and this format is only for Whisper. "
            "Use --to onnx or --to sherpa-onnx."
        )
    source.require_multilingual(str(directory))
    source_tokenizer = source.require_tokenizer()
    vocabulary_size = len(source.model.require_decoder().token_id_to_index)
    if source_tokenizer.has_stock_layout and source_tokenizer.size == vocabulary_size:
        return source, 0
    bundle = convert_to_stock_layout(source)
    tokenizer = bundle.require_tokenizer()
    dropped_count = len(source_tokenizer.text_ids.keys() - tokenizer.text_ids.keys())
    log.info("Restored Whisper's token ids. To fit them, the last %s tokens were dropped.", f"{dropped_count:,}")
    if unknown_tokens := set(bundle.language_tokens.values()) - tokenizer.language_ids.keys():
        raise BuzzError(
            f"{directory} adds the token <|{min(unknown_tokens)}|>, which no other runtime has. Run it with buzzasr."
        )
    return bundle, dropped_count


def _read_clips(paths: list[Path]) -> list[Samples]:
    clips = [read_audio(path, seconds=WINDOW_SECONDS) for path in paths]
    return clips or [read_audio(DEMO_CORPUS / "dev.opus", offset, seconds) for offset, seconds in _DEMO_CLIPS]


def _check_parity(
    bundle: ModelBundle, export_format: _ExportFormat, path: Path, clips: list[Samples], tolerance: float
) -> Parity | None:
    """Raise `BuzzError` if the runtime decodes the export at `path` differently. Return None if there is no runtime."""
    runtime = export_format.runtime
    if not runtime:
        return None
    if not find_spec(runtime):
        log.warning("%s is not installed, so the export is unchecked. %s", runtime, format_install_hint("export"))
        return None
    language_token = next(iter(bundle.language_tokens.values()), "en")
    try:
        if export_format.has_decoder:
            # Padded here, because runtimes differ in how they pad.
            windows = np.stack([np.pad(clip, (0, WINDOW_SAMPLES - len(clip))) for clip in clips])
            outputs = decode_in_runtime(runtime, path, windows, language_token)
            parity = measure_parity(bundle, windows, language_token, outputs)
        else:
            clips = list(map(normalize_level, clips)) if runtime == "sherpa_onnx" else clips
            parity = measure_ctc_parity(bundle, clips, decode_in_runtime(runtime, path, clips, language_token))
        if not parity.shortfall <= tolerance:
            raise BuzzError(
                f"its tokens are {parity.shortfall:.2f} nats less likely than the best, and the limit is {tolerance}"
            )
    except BuzzError as error:
        raise BuzzError(
            f"{runtime} does not decode the export as buzzasr does ({error}), so it was not kept. "
            "Try a finer --quantisation, or --check with speech in the model's language."
        ) from error
    return parity
