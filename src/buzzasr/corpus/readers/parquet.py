"""Parquet files that hold their audio, as on the Hugging Face hub, or that name its files."""

import io
import json
import wave
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, repeat
from pathlib import Path
from typing import Any

import numpy as np

from buzzasr.audio import SAMPLE_RATE
from buzzasr.corpus.download import get_extraction_directory, write_cache_file
from buzzasr.corpus.readers.base import (
    CorpusSource,
    ParsedCorpus,
    format_list,
    get_subset_split,
    parse_locale,
    parse_split_name,
    select_split_files,
)
from buzzasr.corpus.readers.columns import Columns, find_columns, has_text
from buzzasr.corpus.readers.record_reader import read_record_files, warn_about_unread_splits
from buzzasr.corpus.readers.records import EmbeddedAudio, RecordFile, Records
from buzzasr.corpus.readers.segments import SEGMENT_COLUMNS
from buzzasr.errors import BuzzError

FLEURS_LICENCE = "FLEURS, CC BY 4.0"

_AUDIO_BATCH_SIZE = 32
_RECORD_BATCH_SIZE = 2048


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    if not (paths := source.list_documents(".parquet")):
        return None
    config_directory = source.select_language_directory(map(get_config_directory, paths))
    splits = assign_splits(source, [path for path in paths if get_config_directory(path) == config_directory])
    files = {open_file(source, path): split for path, split in splits.items()}
    parsed = read_record_files(source, files)
    warn_about_unread_splits(source, list(files), parsed)
    parsed.locale = parsed.locale or (parse_locale(config_directory.name) if "_" in config_directory.name else None)
    return parsed


def get_config_directory(path: Path) -> Path:
    return path.parent.parent if get_subset_split(path.parent.name) else path.parent


def assign_splits(source: CorpusSource, paths: list[Path]) -> dict[Path, str | None]:
    """Return the split of each of `paths` to read. All files of one split are treated as its shards."""
    splits = {}
    for path in paths:
        subset_split = get_subset_split(path.parent.name) if path.parent != source.root else None
        splits[path] = parse_split_name(path.stem) or subset_split or source.get_directory_split(path)
    return select_split_files({path: (split, path) for path, split in splits.items()})


def open_file(source: CorpusSource, path: Path) -> RecordFile:
    with _open_parquet(path) as file:
        schema = file.schema_arrow
    audio_columns = [field.name for field in schema if _holds_audio(field.type)]
    options = source.options.copy()
    if len(audio_columns) == 1:
        options.setdefault("audio_column", audio_columns[0])
    columns = find_columns(schema.names, options)
    if "audio" not in columns or not (has_text(columns) or set(SEGMENT_COLUMNS) & set(schema.names)):
        raise BuzzError(f"{path} has the columns {format_list(schema.names)}. Give --audio-column and --text-column.")
    embedded_audio = None
    if columns["audio"] in audio_columns:
        directory = get_extraction_directory(path)
        embedded_audio = EmbeddedAudio(directory, partial(_unpack_audio, path, columns["audio"], directory))
    is_fleurs = {"raw_transcription", "num_samples"} <= set(schema.names)
    is_common_voice = {"client_id", "sentence"} <= set(schema.names)
    return RecordFile(
        path,
        partial(_read_records, path, columns, embedded_audio, is_fleurs),
        options,
        # Their sentences were read aloud, so brackets in them are text.
        is_marked=not is_fleurs and not is_common_voice,
        checks_duration=is_fleurs,
        licence=FLEURS_LICENCE if is_fleurs else None,
        embedded_audio=embedded_audio,
    )


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (ArrowException, UnicodeError) as error:
        raise BuzzError(f"{path} cannot be read as parquet ({str(error).strip()}). Download it again.") from error


def _get_field_names(data_type: Any) -> set[str]:
    from pyarrow import types

    return {field.name for field in data_type} if types.is_struct(data_type) else set()


def _is_binary(data_type: Any) -> bool:
    return str(data_type) in ("binary", "large_binary", "binary_view")


def _holds_audio(data_type: Any) -> bool:
    return _is_binary(data_type) or not _get_field_names(data_type).isdisjoint(("bytes", "array"))


def _read_records(path: Path, columns: Columns, embedded_audio: EmbeddedAudio | None, is_fleurs: bool) -> Records:
    with _open_parquet(path) as file:
        schema = file.schema_arrow
        ignored_names = {columns["audio"]} if embedded_audio else set()
        if is_fleurs:
            ignored_names.add("language")
        required_names = {*columns.values(), *SEGMENT_COLUMNS}
        names = [
            field.name
            for field in schema
            if field.name not in ignored_names
            and (field.name in required_names or not (field.type.num_fields or _is_binary(field.type)))
        ]
        class_labels = _get_class_labels(schema, [columns[role] for role in ("language", "split") if role in columns])
        audio_values = _locate_audio(path, columns["audio"], embedded_audio.directory) if embedded_audio else None
        batches = file.iter_batches(_RECORD_BATCH_SIZE, columns=names)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            if audio_values:
                record[columns["audio"]] = next(audio_values)
            for name in class_labels.keys() & record.keys():
                record[name] = class_labels[name].get(record[name])
            if is_fleurs and isinstance(record["num_samples"], int):
                record["duration"] = record["num_samples"] / SAMPLE_RATE
            yield f"{path}, row {number}", record


def _get_class_labels(schema: Any, names: list[str]) -> dict[str, dict[int, str]]:
    """Return the label of each integer in the ClassLabel columns among `names`, from the metadata of `datasets`."""
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: dict(enumerate(features[name]["names"])) for name in names if "names" in features[name]}
    return {}


def _locate_audio(path: Path, column: str, directory: Path) -> Iterator[Path | str]:
    """Yield each row's file in the cache `directory`, or its `path` field if it holds no audio itself."""
    with _open_parquet(path) as file:
        fields = _get_field_names(file.schema_arrow.field(column).type)
        external_paths: Iterator[str | None] = repeat(None)
        if "path" in fields and not _has_bytes_in_every_row(file.metadata, f"{column}.bytes"):
            external_paths = (_get_external_path(value) for value in _iterate_values(file, column))
        for number, external_path in zip(count(1), external_paths):
            yield external_path or directory / f"{number}.audio"


def _has_bytes_in_every_row(metadata: Any, leaf: str) -> bool:
    """Return whether the column `leaf` has no nulls, from the row group statistics and without reading the audio."""
    indices = [index for index in range(metadata.num_columns) if metadata.schema.column(index).path == leaf]
    if not indices:
        return False
    groups = [metadata.row_group(index).column(indices[0]).statistics for index in range(metadata.num_row_groups)]
    return all(group is not None and group.has_null_count and not group.null_count for group in groups)


def _iterate_values(file: Any, column: str) -> Iterator[Any]:
    for batch in file.iter_batches(_AUDIO_BATCH_SIZE, columns=[column]):
        yield from batch.column(0)


def _get_field(value: Any, name: str) -> Any:
    """Return a struct scalar's field, or None if it is absent or null."""
    return value[name] if value.is_valid and name in _get_field_names(value.type) and value[name].is_valid else None


def _get_external_path(value: Any) -> str | None:
    has_audio = _get_field(value, "bytes") is not None or _get_field(value, "array") is not None
    return None if has_audio or _get_field(value, "path") is None else str(value["path"].as_py())


def _unpack_audio(path: Path, column: str, directory: Path, requested_paths: set[Path]) -> None:
    with _open_parquet(path) as file:
        for number, value in enumerate(_iterate_values(file, column), 1):
            if (clip_path := directory / f"{number}.audio") not in requested_paths:
                continue
            encoded = value if _is_binary(value.type) else _get_field(value, "bytes")
            if encoded is not None and (content := encoded.as_py()):
                write_cache_file(clip_path, io.BytesIO(content))
            elif _get_field(value, "array") is not None:
                write_cache_file(clip_path, _encode_array(value, f"{path}, row {number}"))


def _encode_array(value: Any, origin: str) -> io.BytesIO:
    """Return a WAV file of the `array` and `sampling_rate` that `datasets` gives for decoded audio."""
    rate = _get_field(value, "sampling_rate")
    try:
        sample_rate = int(rate.as_py())
        samples = np.array(value["array"].values.to_numpy(zero_copy_only=False).tolist(), np.float64, ndmin=2)
        frames = np.nan_to_num(samples.T if len(samples) <= samples.shape[1] else samples)
        # Integer samples, and floats above full scale, are scaled down.
        frames = frames / np.abs(frames).max(initial=1)
        with wave.open(buffer := io.BytesIO(), "wb") as wav:
            wav.setparams((max(1, frames.shape[1]), 4, max(0, sample_rate), 0, "NONE", ""))
            wav.writeframes((frames * (2**31 - 1)).astype("<i4").tobytes())
    except (AttributeError, TypeError, ValueError, wave.Error) as error:
        raise BuzzError(f"{origin}: the audio needs an array of samples and a sampling_rate above 0.") from error
    buffer.seek(0)
    return buffer
