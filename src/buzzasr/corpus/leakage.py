"""Find duplicate audio within a split, and audio, sentences and speakers that leak between splits."""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from buzzasr.corpus.types import Problem, Utterance
from buzzasr.text.normalization import compute_sentence_key
from buzzasr.text.scripts import find_main_scripts

DUPLICATE = "duplicate"
SHARED_AUDIO = "audio in two splits"
SHARED_SENTENCE = "sentence in two splits"
CONFLICTING_TRANSCRIPTS = "conflicting transcripts"

type Splits = Mapping[str, Sequence[Utterance]]

# Of two rows that leak, the one in the key's split is reported.
_HELD_OUT_SPLITS = {"train": ("dev", "test"), "dev": ("test",)}
_SAMPLED_BYTES = 4096


def find_duplicate_audio(splits: Splits) -> dict[Utterance, Problem]:
    """Return a problem for each row whose audio another row has, under any file name.

    A training row with held-out audio would bias the scores, so it is rejected. So are the rows of a split that
    give one span different transcripts, of which at most one is correct. Other duplicates get a warning.
    """
    originals = _identify_files(utterance.audio for rows in splits.values() for utterance in rows)
    problems = {}
    same_spans: dict[Utterance, list[Utterance]] = {}
    first_occurrences: dict[Hashable, tuple[str, Utterance]] = {}
    for split in ("test", "dev", "train"):
        for utterance in splits[split]:
            if not (original := originals.get(utterance.audio)):
                continue
            key = original, round(utterance.offset or 0, 1), utterance.channel
            first_split, first = first_occurrences.setdefault(key, (split, utterance))
            if first is utterance:
                continue
            if first_split != split:
                detail = f"its audio is also in {first_split}, at {first.origin}. Keep it in one split."
                problems[utterance] = Problem(utterance.origin, SHARED_AUDIO, detail, left_out=split == "train")
            else:
                text_note = "" if first.text == utterance.text else ", with another transcript"
                detail = f"its audio is also at {first.origin}{text_note}. Remove one."
                problems[utterance] = Problem(utterance.origin, DUPLICATE, detail, left_out=False)
                if first.duration == utterance.duration or (first.offset is None and utterance.offset is None):
                    same_spans.setdefault(first, [first]).append(utterance)
    for rows in same_spans.values():
        problems |= _find_conflicts(rows)
    return problems


def find_shared_sentences(splits: Splits) -> dict[Utterance, Problem]:
    """Return a warning for each row of train whose sentence is in dev or test, and for each of dev that is in test."""
    keyed_rows = {
        split: [(compute_sentence_key(row.text, row.language), row) for row in rows] for split, rows in splits.items()
    }
    problems = {}
    for split, held_out_splits in _HELD_OUT_SPLITS.items():
        held_out = {key: (name, row) for name in held_out_splits for key, row in keyed_rows[name] if key}
        for key, utterance in keyed_rows[split]:
            if key in held_out:
                other_split, other_row = held_out[key]
                remedy = "That makes scores optimistic. `data prepare` removes this row."
                detail = f"its sentence is also in {other_split}, at {other_row.origin}. {remedy}"
                problems[utterance] = Problem(utterance.origin, SHARED_SENTENCE, detail, left_out=False)
    return problems


def compare_splits(splits: Splits) -> Iterator[Problem]:
    """Yield a warning for each held-out split that has a script that train lacks, or speakers that train has."""
    if not splits["train"]:
        return
    train_scripts = find_main_scripts(row.text for row in splits["train"])
    train_speakers = {(row.source, row.speaker) for row in splits["train"]}
    for split in _HELD_OUT_SPLITS["train"]:
        rows = splits[split]
        scripts = find_main_scripts(row.text for row in rows)
        if scripts - train_scripts:
            detail = (
                f"train is written in {'+'.join(sorted(train_scripts))}, but {split} in {'+'.join(sorted(scripts))}. "
                "The model will write train's script: convert one of them."
            )
            yield Problem(split, "other script", detail, left_out=False)
        speakers = {row.speaker[:20] for row in rows if row.speaker and (row.source, row.speaker) in train_speakers}
        if speakers:
            consequence = "Unseen speakers will score worse."
            detail = f"{len(speakers)} of its speakers, such as {min(speakers)}, are in train. {consequence}"
            yield Problem(split, "speakers in two splits", detail, left_out=False)


def _find_conflicts(rows: Sequence[Utterance]) -> dict[Utterance, Problem]:
    """Return a problem for each of `rows`, which have the same audio, unless they all have the same words."""
    rows = [row for row in rows if row.text and not row.fault]
    origins = {compute_sentence_key(row.text, row.language): row.origin for row in rows}
    if len(origins) < 2:
        return {}
    first, second = islice(origins.values(), 2)
    detail = (
        f"{len(rows)} rows give this audio {len(origins)} different transcripts, such as {first} and {second}. "
        "Keep the correct one, or give each row its start and end."
    )
    return {row: Problem(row.origin, CONFLICTING_TRANSCRIPTS, detail) for row in rows}


def _identify_files(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each non-empty file to the first of `paths` with the same bytes. Hash only files that might be equal."""
    originals: dict[Path, Path] = {}
    groups = [list(dict.fromkeys(paths))]
    for read_key in (_read_size, _hash_middle, _hash_file):
        subgroups = defaultdict[Hashable, list[Path]](list)
        for index, group in enumerate(groups):
            for path in group:
                with suppress(OSError, ValueError):
                    if key := read_key(path):
                        subgroups[index, key].append(path)
        originals |= {group[0]: group[0] for group in subgroups.values() if len(group) == 1}
        groups = [group for group in subgroups.values() if len(group) > 1]
    return originals | {path: group[0] for group in groups for path in group}


def _read_size(path: Path) -> Hashable:
    status = path.stat()
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _hash_middle(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hashlib.sha1(file.read(_SAMPLED_BYTES)).digest()


def _hash_file(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha1").digest()
