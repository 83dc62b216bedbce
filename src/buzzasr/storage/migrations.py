"""Convert stored records of earlier formats to the current schemas. tests/golden has files of every format.

Each `migrate_*` function takes parsed JSON and leaves its argument unchanged. The `format` field keeps the stored
value. Those that take a `path` raise `BuzzError`, naming it, for a format that is newer than this release.
"""

import re
from collections.abc import Container, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from buzzasr.storage.schemas import (
    CORPUS_FORMAT,
    RUN_FORMAT,
    SWEEP_FORMAT,
    BaseEvaluationRecord,
    CorpusInfo,
    RunRecord,
    Summary,
    SweepRecord,
)
from buzzasr.utils.io import check_format_version

JsonObject = Mapping[str, Any]

# None of these changes the tensors of a checkpoint, so a run can resume without them.
_REMOVED_SETTINGS = ("padding_frames", "frame_share", "spliced_share", "token_noise")
_RESULTS_FILE_SUFFIX = re.compile(r"-(train|dev|test)(?:-([a-z]+))?(?:-\d+)?$")


@dataclass(frozen=True)
class DataRules:
    """The data processing of a run format. A resumed run applies that of its own format, to get the same rows."""

    segments_long_audio: bool
    excludes_shared_audio: bool
    excludes_conflicting_transcripts: bool
    maps_confusables: bool
    removes_manifest_marks: bool
    """Whether annotation marks are removed from the transcripts of JSON and Parquet manifests."""


def get_data_rules(run_format: int) -> DataRules:
    return DataRules(
        segments_long_audio=run_format >= 4,
        excludes_shared_audio=run_format >= 4,
        excludes_conflicting_transcripts=run_format >= 6,
        maps_confusables=run_format >= 6,
        removes_manifest_marks=run_format >= 6,
    )


def migrate_run_record(content: JsonObject, path: Path) -> RunRecord:
    check_format_version(path, content.get("format"), RUN_FORMAT)
    record: dict[str, Any] = {"checksums": {}, "overwrite": False, "choices": [], **deepcopy(content)}
    config = record["config"]
    overrides = record["request"]["settings"]
    if config.get("padding_frames"):
        # These frames approximated the padding of a 30 s window, so the model was not trained on shorter windows.
        config["short_context"] = False
    for name in _REMOVED_SETTINGS:
        config.pop(name, None)
        overrides.pop(name, None)
    if "frozen_layers" in config:
        # Any count froze the convolutions. `select_frozen_parameters` finds the frozen layers.
        config["train_convolutions"] = config.pop("frozen_layers") is None
        overrides.pop("frozen_layers", None)
    if record["format"] < 6 and config.get("lora_rank"):
        # LoRA froze the convolutions regardless of this setting.
        config["train_convolutions"] = False
    return cast(RunRecord, record)


def select_frozen_parameters[Parameter](parameters: Mapping[str, Parameter], keys: Container[str]) -> list[Parameter]:
    """Return the `parameters` that a checkpoint with `keys` omits, such as the `frozen_layers` of run format 2."""
    return [parameter for name, parameter in parameters.items() if name not in keys]


def get_legacy_selection_count(base_evaluation: BaseEvaluationRecord) -> int | None:
    """Return the dev utterance count for checkpoint selection before run format 6, or None for no limit.

    Those formats stored only the base model's total scores, and selected on 3 times as many utterances.
    """
    return 3 * base_evaluation["utterances"] if "utterances" in base_evaluation else None


def migrate_summary(content: JsonObject) -> Summary:
    fields: dict[str, Any] = {"comparison": None, **content}
    if fields["format"] == 1:
        scores = fields["scores"]
        fields["improved"] = scores["after"]["cer"] < scores["before"]["cer"]
        fields["decoding"] = "the decoder alone"
    return Summary(**fields)


def migrate_result_row(content: JsonObject, path: Path) -> dict[str, Any]:
    """Add `split` and `decoding` to a row of the results file `path`. Before run format 6, only its name had them."""
    match = _RESULTS_FILE_SUFFIX.search(path.stem)
    split, decoding = match.groups() if match else ("test", None)
    return {"split": split, "decoding": decoding or "auto", **content}


def migrate_model_info(content: JsonObject) -> dict[str, Any]:
    info = deepcopy(dict(content))
    if info.get("padding_frames"):
        # These frames approximated the padding of a 30 s window, so the model was not trained on shorter windows.
        info["short_context"] = False
    if "ctc" in info:
        # Weights that were tuned before `rarity` existed assume that it is 0.
        info["ctc"].get("weights", {}).setdefault("rarity", 0.0)
    return info


def migrate_corpus_info(content: JsonObject, path: Path) -> CorpusInfo:
    check_format_version(path, content.get("format"), CORPUS_FORMAT)
    return cast(CorpusInfo, {"licences": {}, **content})


def migrate_sweep_record(content: JsonObject, path: Path) -> SweepRecord:
    check_format_version(path, content.get("format"), SWEEP_FORMAT)
    return cast(SweepRecord, dict(content))
