"""Interpret the child tiers of an ELAN or Praat file that buzzasr wrote, after a person has worked on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from buzzasr.corpus.readers.base import Interval
from buzzasr.transcripts.status import (
    find_unchecked,
    has_own_checksum,
    is_file_confirmed,
    parse_checksums,
    remove_confirmation,
    subtract_checksums,
)
from buzzasr.transcripts.tiers import CHILD_KINDS, SINGLE_TIER, TIER_PREFIX, AnnotationIndex, name_child_tier

type Tiers = Mapping[str, Sequence[Interval]]


@dataclass(frozen=True)
class ResolvedTiers:
    text_tiers: dict[str, list[Interval]]
    """All tiers except the child tiers, with `is_unchecked` set."""
    child_tiers: Tiers


def resolve_child_tiers(tiers: Tiers, indexed_checksums: Sequence[str]) -> ResolvedTiers | None:
    """Return None for a file that has no status, such as one that a person or buzzasr 0.5.0 wrote."""
    machine_names = [name for name in tiers if name.startswith(TIER_PREFIX)]
    if not machine_names and SINGLE_TIER in tiers:
        machine_names = [SINGLE_TIER]
    expected_status_names = {name_child_tier("status", name) for name in machine_names}
    checksums = {name: _collect_checksums(intervals) for name, intervals in tiers.items()}
    status_names = [name for name in tiers if checksums[name] or name in expected_status_names]
    if not status_names and not indexed_checksums:
        return None
    suffixes = {name.removeprefix("status") for name in {*status_names, *expected_status_names}}
    child_names = {kind + suffix for kind in CHILD_KINDS for suffix in suffixes}.union(status_names)
    children = {name: intervals for name, intervals in tiers.items() if name in child_names}
    text_tiers = {name: sorted(tiers[name], key=lambda item: item.start) for name in tiers if name not in children}

    statuses = [interval for name in status_names for interval in tiers[name]]
    stored_checksums = [checksum for name in status_names for checksum in checksums[name]]
    # The statuses that were deleted from the file are still in the index.
    lost_checksums = subtract_checksums(indexed_checksums, stored_checksums)
    has_renamed_tier = not machine_names or not expected_status_names.issuperset(status_names)
    texts = (interval.text for intervals in text_tiers.values() for interval in intervals)
    is_confirmed = is_file_confirmed(texts, (status.text for status in statuses))
    for name, intervals in text_tiers.items():
        if is_confirmed:
            flags = [False] * len(intervals)
        elif name in machine_names and not has_renamed_tier:
            own_statuses = children.get(name_child_tier("status", name), [])
            flags = _flag_intervals(intervals, own_statuses, _collect_checksums(own_statuses) + lost_checksums)
        elif has_renamed_tier:
            flags = _flag_intervals(intervals, statuses, stored_checksums + lost_checksums)
        else:
            # A person's own tier, into which machine text may have been copied.
            index = AnnotationIndex(statuses)
            flags = [has_own_checksum(item.text, index.find_texts(item.start, item.end)) for item in intervals]
        speakers = AnnotationIndex(children.get(name_child_tier("speaker", name), []))
        intervals[:] = [
            replace(
                interval,
                text=remove_confirmation(interval.text),
                speaker=interval.speaker or next(iter(speakers.find_texts(interval.start, interval.end)), None),
                is_unchecked=is_unchecked,
            )
            for interval, is_unchecked in zip(intervals, flags, strict=True)
        ]
    return ResolvedTiers(text_tiers, children)


def _collect_checksums(statuses: Sequence[Interval]) -> list[str]:
    return [checksum for status in statuses for checksum in parse_checksums(status.text)]


def _flag_intervals(intervals: Sequence[Interval], statuses: Sequence[Interval], checksums: list[str]) -> list[bool]:
    index = AnnotationIndex(statuses)
    own_statuses = [index.find_texts(interval.start, interval.end) for interval in intervals]
    return find_unchecked([interval.text for interval in intervals], own_statuses, checksums)
