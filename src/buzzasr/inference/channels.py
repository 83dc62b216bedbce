"""Transcribe each speaker's channel separately, and label the segments with their channel."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from buzzasr.audio import open_audio
from buzzasr.audio.channels import find_speaker_channels
from buzzasr.errors import BuzzError
from buzzasr.inference.recordings import Recording
from buzzasr.transcripts.tiers import name_channel
from buzzasr.transcripts.types import Segment

type RecordingResults = Generator[tuple[Recording, Iterator[Segment]]]


def transcribe_channels(
    transcribe: Callable[[Iterable[Recording]], RecordingResults], recordings: Iterable[Recording]
) -> RecordingResults:
    """Like `transcribe`, which is a bound `transcribe_recordings`, but with a speaker for each separate channel.

    A recording that is mono or a stereo mix is transcribed as usual, and its segments have no speaker.
    """
    # Each recording that has been submitted and has no result yet, with its number of parts.
    pending: deque[tuple[Recording, int]] = deque()

    def generate_parts() -> Iterator[Recording]:
        for recording in recordings:
            parts = _split_recording(recording)
            pending.append((recording, len(parts)))
            yield from parts

    with closing(transcribe(generate_parts())) as results:
        for first_result in results:
            recording, part_count = pending.popleft()
            if part_count == 1:
                yield first_result
            else:
                yield recording, _merge_parts(recording, chain([first_result], islice(results, part_count - 1)))


def _split_recording(recording: Recording) -> list[Recording]:
    if recording.error or isinstance(recording.source, np.ndarray):
        return [recording]
    try:
        with open_audio(recording.source, recording.name) as track:
            channels = find_speaker_channels(track, 3600 * recording.max_hours)
    except BuzzError as error:
        recording.error = error
        return [recording]
    return [replace(recording, channel=channel) for channel in channels] or [recording]


def _merge_parts(recording: Recording, results: Iterable[tuple[Recording, Iterator[Segment]]]) -> Iterator[Segment]:
    """Return the segments of all parts in order of time, and set the result fields of `recording`."""
    segments = []
    for part, part_segments in results:
        assert part.channel
        segments += [replace(segment, speaker=name_channel(part.channel.number)) for segment in part_segments]
        recording.duration = part.duration
        recording.expected_duration = part.expected_duration
        recording.gap_warning = part.gap_warning
        recording.language_token = recording.language_token or part.language_token
        recording.error = recording.error or part.error
        recording.has_sound |= part.has_sound
        recording.has_speech |= part.has_speech
    return iter(sorted(segments, key=lambda segment: segment.start))
