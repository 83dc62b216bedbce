"""Assign decoded frames their positions on the container's timeline."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from statistics import median_low

import av
import numpy as np

from buzzasr.audio.packets import DecodedFrame
from buzzasr.audio.samples import Chunk, Gap

MAX_GAP_SECONDS = 3600

# Frames are contiguous unless their timestamps deviate by more than this throughout the look-ahead.
# That absorbs rounding, jitter and a single corrupt timestamp.
_TOLERANCE_SECONDS = 0.009
_LOOKAHEAD_SECONDS = 0.3
# A damaged packet in Ogg corrupts the timestamps of the rest of its page.
_OGG_PAGE_SECONDS = 5.0
_MAX_LOOKAHEAD_FRAMES = 1000
# A shorter gap is a correction of clock drift. A packet lasts longer.
_MIN_REPORTED_GAP_SECONDS = 0.015
# Files often begin or end with an incomplete packet.
_MIN_EDGE_GAP_SECONDS = 0.2
# A longer step backwards is a restart of the clock, as in joined files.
_MAX_OVERLAP_SECONDS = 0.5
# The error of the difference of two rounded timestamps, with a rounded codec delay.
_ROUNDING_SECONDS = 0.002
_CHECKPOINT_INTERVAL_SECONDS = 1.0
# At a variable bit rate, a larger multiple of the mean size is more than one frame.
_MAX_RELATIVE_FRAME_SIZE = 2


@dataclass(slots=True)
class Cursor:
    """The state of a `Timeline` between two frames."""

    origin: float
    """The timestamp of second 0."""
    seconds: float = 0.0
    byte_position: int = 0
    byte_count: int = 0
    frame_count: int = 0

    @property
    def is_at_start(self) -> bool:
        return not self.frame_count and not self.seconds


@dataclass(frozen=True)
class TimelineOptions:
    has_timestamps: bool
    """Without timestamps, the duration of damaged data is estimated from the mean frame size."""
    can_restart: bool
    """Whether the clock can restart. It cannot within one link of an Ogg file."""
    max_jump_seconds: float
    """A longer step forwards is a restart of the clock."""
    is_rounded: bool
    """Whether timestamps are whole milliseconds, as in Matroska and FLV."""
    frame_boundary: float
    """The end of the first frame, in seconds. Rounded timestamps are restored to whole frames from it."""


@dataclass
class SeekIndex:
    """Cursors from which reading can resume, in order: about one a second, and one after each irregular frame."""

    checkpoints: list[Cursor] = field(default_factory=list)
    by_byte_position: dict[int, Cursor] = field(default_factory=dict)
    end: float = math.inf


class Timeline:
    def __init__(
        self, frames: Iterator[DecodedFrame], cursor: Cursor, options: TimelineOptions, index: SeekIndex | None = None
    ) -> None:
        """In a format without timestamps, the positions in `index` take precedence over the count of samples."""
        self._frames = frames
        self._lookahead = deque[DecodedFrame]()
        self._options = options
        self.cursor = cursor
        self._index = index or SeekIndex()
        self._buffer = _FrameBuffer()
        self._is_indexing = False
        self._recent_durations = deque[float](maxlen=2)

    def build_index(self) -> SeekIndex:
        """Decode all frames, because only that finds the damaged ones."""
        self._is_indexing = True
        deque(self.read_chunks(), maxlen=0)
        self._index.end = self.cursor.seconds
        return self._index

    def synchronize(self) -> bool:
        """After a seek, set the cursor from the next timestamps. Return False if there are none."""
        while (decoded := self._read_frame()) and not (decoded.frame and decoded.timestamp is not None):
            pass
        if decoded is None:
            return False
        position = median_low(self._estimate_positions(decoded, _LOOKAHEAD_SECONDS))
        self.cursor.seconds = self._restore_position(position, decoded)
        self._lookahead.appendleft(decoded)
        return True

    def read_chunks(self) -> Iterator[Chunk | Gap]:
        cursor = self.cursor
        buffer = self._buffer
        damage = _Damage()
        while decoded := self._read_frame():
            if decoded.frame is None:
                damage.add_packet(decoded, cursor)
                continue
            if self._options.has_timestamps:
                position = self._locate_by_timestamp(decoded)
            else:
                position = self._locate_by_size(decoded, damage)
            if position != cursor.seconds:
                yield from buffer.flush()
                yield from self._report_gap(position, damage)
                cursor.seconds = position
            if damage.packet_count:
                damage = _Damage()
            if self._is_indexing:
                self._record_checkpoint(decoded)
            yield from buffer.append(decoded.frame, position)
            cursor.seconds += decoded.duration
            cursor.byte_count += decoded.byte_count
            cursor.frame_count += 1
        yield from buffer.flush()
        if self._options.has_timestamps and _MIN_EDGE_GAP_SECONDS < damage.end - cursor.seconds < MAX_GAP_SECONDS:
            yield Gap(cursor.seconds, damage.end)
            yield from self.mark_end(damage.end)

    def mark_end(self, seconds: float) -> Iterator[Chunk]:
        """Yield one silent frame that ends at `seconds`, so that the gap before it is rendered."""
        self.cursor.seconds = seconds
        if self._buffer.format:
            sample_rate, _, layout = self._buffer.format
            yield Chunk(round(seconds * sample_rate) - 1, sample_rate, np.zeros((layout.nb_channels, 1), np.float32))

    def _read_frame(self) -> DecodedFrame | None:
        return self._lookahead.popleft() if self._lookahead else next(self._frames, None)

    def _locate_by_size(self, decoded: DecodedFrame, damage: _Damage) -> float:
        """Return the start of a frame in seconds, for a format without timestamps."""
        cursor = self.cursor
        if not self._is_indexing and (checkpoint := self._index.by_byte_position.get(decoded.byte_position or -1)):
            return checkpoint.seconds
        if not damage.packet_count or damage.has_tag:
            return cursor.seconds
        return cursor.seconds + round(damage.frame_count) * decoded.duration

    def _locate_by_timestamp(self, decoded: DecodedFrame) -> float:
        """Return the start of a frame in seconds. Move the origin if the clock has restarted."""
        cursor = self.cursor
        if cursor.is_at_start and decoded.timestamp is not None:
            return self._check_gap(max(0.0, decoded.timestamp - cursor.origin))
        if decoded.timestamp is None or abs(decoded.timestamp - cursor.origin - cursor.seconds) <= _TOLERANCE_SECONDS:
            return cursor.seconds
        step = self._measure_step(decoded, _LOOKAHEAD_SECONDS)
        if abs(step) > _LOOKAHEAD_SECONDS and not self._options.can_restart:
            step = self._measure_step(decoded, _OGG_PAGE_SECONDS)
        if not step:
            return cursor.seconds
        is_restart = step < -_MAX_OVERLAP_SECONDS or step > self._options.max_jump_seconds
        if is_restart and self._options.can_restart:
            cursor.origin += step
            return cursor.seconds
        return self._check_gap(self._restore_position(cursor.seconds + step, decoded))

    def _check_gap(self, position: float) -> float:
        if (length := position - self.cursor.seconds) > MAX_GAP_SECONDS:
            raise ValueError(f"it has a gap of {length:.0f} s at {self.cursor.seconds:.0f} s, over {MAX_GAP_SECONDS} s")
        return position

    def _measure_step(self, first: DecodedFrame, lookahead_seconds: float) -> float:
        """Return the deviation from the cursor on which all timestamps in the look-ahead agree, or 0."""
        steps = [position - self.cursor.seconds for position in self._estimate_positions(first, lookahead_seconds)]
        if min(steps) <= _TOLERANCE_SECONDS and max(steps) >= -_TOLERANCE_SECONDS:
            return 0.0
        # Timestamps that stand still, or run at the wrong rate, would make every frame overlap the one before it.
        if steps[0] < 0 and len(steps) > 2 and all(later < earlier - 1e-4 for earlier, later in pairwise(steps)):
            return 0.0
        return min(steps, key=abs)

    def _estimate_positions(self, first: DecodedFrame, lookahead_seconds: float) -> list[float]:
        """Return the start of `first` as implied by its own timestamp and by each one in the look-ahead."""
        positions = []
        elapsed = 0.0
        for decoded in chain([first], islice(self._peek_frames(), _MAX_LOOKAHEAD_FRAMES)):
            if decoded.frame is None:
                continue
            if decoded.timestamp is not None:
                positions.append(decoded.timestamp - self.cursor.origin - elapsed)
            elapsed += decoded.duration
            if decoded is not first and elapsed >= lookahead_seconds:
                break
        return positions

    def _peek_frames(self) -> Iterable[DecodedFrame]:
        yield from list(self._lookahead)
        for decoded in self._frames:
            self._lookahead.append(decoded)
            yield decoded

    def _restore_position(self, seconds: float, decoded: DecodedFrame) -> float:
        if not self._options.is_rounded:
            return seconds
        boundary = self._options.frame_boundary
        nearest = boundary + round((seconds - boundary) / decoded.duration) * decoded.duration
        return nearest if abs(nearest - seconds) <= _ROUNDING_SECONDS else seconds

    def _report_gap(self, end: float, damage: _Damage) -> Iterator[Gap]:
        if not self.cursor.is_at_start:
            if end - self.cursor.seconds >= _MIN_REPORTED_GAP_SECONDS:
                yield Gap(self.cursor.seconds, end)
            # Overlapping audio is dropped. Damaged packets that decode to too many samples cause it.
            elif self.cursor.seconds - end > _MIN_EDGE_GAP_SECONDS:
                yield Gap(end, self.cursor.seconds)
        # Audio that starts late is not missing.
        elif damage.duration > _MIN_EDGE_GAP_SECONDS:
            yield Gap(max(0.0, end - damage.duration), end)

    def _record_checkpoint(self, decoded: DecodedFrame) -> None:
        checkpoints = self._index.checkpoints
        is_due = not checkpoints or self.cursor.seconds >= checkpoints[-1].seconds + _CHECKPOINT_INTERVAL_SECONDS
        is_irregular = len(set(self._recent_durations)) > 1
        self._recent_durations.append(decoded.duration)
        if decoded.byte_position is not None and (is_due or is_irregular):
            checkpoints.append(replace(self.cursor, byte_position=decoded.byte_position))
            self._index.by_byte_position[decoded.byte_position] = checkpoints[-1]


@dataclass
class _Damage:
    """A run of packets that cannot be decoded."""

    packet_count: int = 0
    frame_count: float = 0.0
    """Estimated from the sizes of the packets."""
    duration: float = 0.0
    end: float = 0.0
    has_tag: bool = False

    def add_packet(self, decoded: DecodedFrame, cursor: Cursor) -> None:
        self.packet_count += 1
        relative_size = decoded.byte_count * cursor.frame_count / (cursor.byte_count or 1)
        is_single_frame = decoded.has_sync_word and 0 < relative_size < _MAX_RELATIVE_FRAME_SIZE
        self.frame_count += 1 if is_single_frame else relative_size
        self.duration += decoded.duration
        self.has_tag = self.has_tag or decoded.is_tag
        if decoded.timestamp is not None:
            self.end = decoded.timestamp + decoded.duration - cursor.origin


class _FrameBuffer:
    """Joins contiguous frames up to the next whole second, because converting each to an array is slow."""

    def __init__(self) -> None:
        self._fifo = av.AudioFifo()
        self.format: tuple[int, str, av.AudioLayout] | None = None
        self._start = 0

    def append(self, frame: av.AudioFrame, seconds: float) -> Iterator[Chunk]:
        sample_rate = frame.sample_rate
        # Broadcasts and joined files change their rate or channels midway.
        if (frame_format := (sample_rate, frame.format.name, frame.layout)) != self.format:
            yield from self.flush()
            self._fifo = av.AudioFifo()
            self.format = frame_format
        if not self._fifo.samples:
            self._start = round(seconds * sample_rate)
        frame.pts = None
        self._fifo.write(frame)
        if self._start % sample_rate + self._fifo.samples >= sample_rate:
            yield from self.flush()

    def flush(self) -> Iterator[Chunk]:
        if frame := self._fifo.read():
            samples = frame.to_ndarray()
            if not frame.format.is_planar:
                samples = samples.reshape(-1, frame.layout.nb_channels).T
            yield Chunk(self._start, frame.sample_rate, samples)
