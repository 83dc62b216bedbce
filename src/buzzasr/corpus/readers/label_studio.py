"""Label Studio's exports: JSON, with a record for each task, and JSON-MIN or CSV, with one for each annotation."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from buzzasr.audio import is_media
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, format_list
from buzzasr.corpus.readers.columns import check_unambiguous_columns, find_columns
from buzzasr.corpus.readers.records import Record, RecordFile, Records, is_empty, parse_json_cell
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import fold_name
from buzzasr.utils.io import list_visible_files, prefix_errors

# Label Studio puts eight digits of a UUID before the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_INHERITED_ROLES = ("speaker", "language", "split")


@dataclass(frozen=True)
class _Annotation:
    origin: str
    task: object
    rank: tuple[bool, str]
    """Whether it is the ground truth, and the time of its last change."""
    audio: str
    fields: Record
    regions: list[Record]
    """Each has `text`, and `start` and `end` unless it covers the whole recording."""


def is_record(record: Record) -> bool:
    return _is_task(record) or is_header(record) or bool(_find_regions(record))


def is_header(names: Iterable[str]) -> bool:
    return {"annotation_id", "annotator", "lead_time"} <= set(names)


def flatten_records(source: CorpusSource, file: RecordFile, parsed: ParsedCorpus) -> RecordFile:
    return replace(file, read=partial(_read_regions, source, file, parsed), options={}, can_overlap=True)


def _is_task(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _read_regions(source: CorpusSource, file: RecordFile, parsed: ParsedCorpus) -> Records:
    annotations = _select_annotations(file, parsed)
    if all(is_empty(region["text"]) for annotation in annotations for region in annotation.regions):
        raise BuzzError(f"{file} has no annotation with a transcript. If another field holds it, give --text-column.")
    audio_paths = _resolve_uploads({annotation.audio for annotation in annotations}, source.root)
    for annotation in annotations:
        for number, region in enumerate(annotation.regions, 1):
            origin = f"{annotation.origin}, region {number}" if "start" in region else annotation.origin
            if is_empty(region["text"]):
                parsed.exclude_row(origin, "not transcribed", "its annotation has no text.")
            else:
                yield origin, {"audio": audio_paths[annotation.audio], **annotation.fields, **region}


def _select_annotations(file: RecordFile, parsed: ParsedCorpus) -> list[_Annotation]:
    """Return one annotation for each task: the ground truth, or else the latest."""
    selected: dict[object, _Annotation] = {}
    for origin, record in file.read():
        with prefix_errors(origin):
            try:
                parse_record = _parse_task if _is_task(record) else _parse_flat_record
                annotations = parse_record(origin, record, file.options)
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                raise BuzzError(f"not a valid Label Studio record ({error!r}). Export it again.") from error
        if not annotations:
            parsed.exclude_row(origin, "not transcribed", "its task has no submitted annotation.")
        for annotation in annotations:
            if (previous := selected.setdefault(annotation.task, annotation)) is not annotation:
                selected[annotation.task] = max(previous, annotation, key=lambda candidate: candidate.rank)
                detail = "only a task's ground truth or latest annotation is used."
                parsed.exclude_row(origin, "superseded annotation", detail)
    return list(selected.values())


def _parse_task(origin: str, task: Record, options: ReadOptions) -> list[_Annotation]:
    annotations = []
    for annotation in task["annotations"]:
        if annotation.get("was_cancelled") or annotation.get("skipped"):
            continue
        rank = (bool(annotation.get("ground_truth")), _get_timestamp(annotation))
        regions = _parse_results(annotation.get("result") or [], options)
        regions = regions or [{"text": task["data"].get(options.get("text_column"))}]
        annotations.append(_create_annotation(origin, origin, rank, task["data"], regions, options))
    return annotations


def _parse_results(results: list[Record], options: ReadOptions) -> list[Record]:
    text_results = [result for result in results if result.get("type") == "textarea"]
    names = list(dict.fromkeys(result["from_name"] for result in text_results))
    columns = find_columns(names, options)
    text_options: ReadOptions = {"text_column": options["text_column"]} if "text_column" in options else {}
    check_unambiguous_columns(names, columns, text_options)
    if "text" not in columns and "text_column" not in options and len(names) > 1:
        raise BuzzError(f"the transcript could be {format_list(names)}. Name one with --text-column.")
    text_name = columns.get("text") or (names[0] if names and "text_column" not in options else None)
    # The results of one region share its id.
    spans = {result.get("id"): _get_span(result["value"]) for result in results if "start" in result.get("value", {})}
    regions: list[Record] = []
    for result in text_results:
        if result["from_name"] == text_name:
            shared_span = spans.pop(result.get("id"), {})
            span = _get_span(result["value"]) or shared_span
            regions.append({**span, "text": _join_lines(result["value"])})
    if any("start" in region for region in regions):
        regions += [{**span, "text": ""} for span in spans.values()]
    return regions


def _parse_flat_record(origin: str, record: Record, options: ReadOptions) -> list[_Annotation]:
    columns = find_columns(record, options)
    check_unambiguous_columns(record, columns, options)
    value = parse_json_cell(record.get(columns.get("text", "")))
    if is_empty(value):
        value = []
    texts = value if isinstance(value, list) else [value]
    spans = _find_regions(record)
    if all(isinstance(text, dict) and "start" in text for text in texts):
        spans = texts
    elif not spans and len(texts) == 1:
        spans = [{}]
    if len(spans) != len(texts):
        raise BuzzError(
            f"it has {len(spans)} regions and {len(texts)} texts, and this export does not say which belong together. "
            "Export the project as JSON."
        )
    pairs = zip(spans, texts, strict=True)
    regions: list[Record] = [{**_get_span(span), "text": _join_lines(text)} for span, text in pairs]
    task = origin if "annotation_id" not in record or is_empty(record.get("id")) else str(record["id"])
    rank = (False, _get_timestamp(record))
    return [_create_annotation(origin, task, rank, record, regions or [{"text": ""}], options)]


def _create_annotation(
    origin: str, task: object, rank: tuple[bool, str], data: Record, regions: list[Record], options: ReadOptions
) -> _Annotation:
    columns = find_columns(data, options)
    urls = [value for value in data.values() if isinstance(value, str) and is_media(_get_url_path(value))]
    if len(urls) == 1 and "audio_column" not in options:
        audio = urls[0]
    elif columns.get("audio", "id") != "id":
        audio = data[columns["audio"]]
    else:
        raise BuzzError(f"the fields are {format_list(data)}. Name the one with the audio with --audio-column.")
    fields = {role: data[columns[role]] for role in _INHERITED_ROLES if role in columns}
    return _Annotation(origin, task, rank, _get_url_path(audio), fields, regions)


def _get_timestamp(annotation: Record) -> str:
    return str(annotation.get("updated_at") or annotation.get("created_at") or "")


def _get_span(region: Record) -> Record:
    return {"start": region["start"], "end": region["end"]} if "start" in region else {}


def _join_lines(value: Any) -> object:
    return " ".join(value["text"]) if isinstance(value, dict) else value


def _find_regions(record: Record) -> list[Record]:
    for value in map(parse_json_cell, record.values()):
        if isinstance(value, list) and value and all(map(_is_region, value)):
            return value
    return []


def _is_region(item: object) -> bool:
    return isinstance(item, dict) and item.keys() >= {"start", "end", "labels"}


def _get_url_path(url: str) -> str:
    """Return the file path in an upload, local storage or cloud storage URL."""
    if not url.startswith("/data/") and "://" not in url:
        return url
    parts = urlsplit(url)
    local_paths = parse_qs(parts.query.replace("+", "%2B")).get("d")
    return local_paths[0] if local_paths else unquote(parts.path)


def _resolve_uploads(paths: set[str], root: Path) -> dict[str, str | Path]:
    """Map each uploaded file to its copy, or else its original, under `root`. Other paths map to themselves."""
    resolved: dict[str, str | Path] = {path: path for path in paths}
    uploads = {path: _normalize_name(path) for path in paths if _UPLOAD_PREFIX.match(os.path.basename(path))}
    files = defaultdict(list)
    for file in filter(is_media, list_visible_files(root)) if uploads else ():
        files[_normalize_name(file)].append(file)
    # Two uploads with the same original name can be different recordings.
    upload_counts = Counter(_UPLOAD_PREFIX.sub("", name) for name in uploads.values())
    for path, name in uploads.items():
        original_name = _UPLOAD_PREFIX.sub("", name)
        candidates = files.get(name) or (files.get(original_name, []) if upload_counts[original_name] == 1 else [])
        if len(candidates) == 1:
            resolved[path] = Path(candidates[0])
    return resolved


def _normalize_name(path: str) -> str:
    """Apply the rule by which Django, and so Label Studio, names an upload."""
    return re.sub(r"[^-\w.]", "", fold_name(os.path.basename(path)).replace(" ", "_"))
