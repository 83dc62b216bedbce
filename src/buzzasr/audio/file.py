"""An open audio file: byte ranges of it, and cached results of scanning it."""

import io
import os
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import IO, Any

_MAX_CACHED_FILES = 4096
_SCAN_BYTES = 1 << 20
_MAX_PATTERN_BYTES = 64


class ByteRange:
    """A seekable view of `file` from byte `start` to byte `stop`, with a position of its own."""

    def __init__(self, file: IO[bytes], start: int = 0, stop: int | None = None) -> None:
        self._file = file
        self._start = start
        self.size = (file.seek(0, io.SEEK_END) if stop is None else stop) - start
        self._position = 0
        # FFmpeg uses the suffix to recognise formats that have no signature.
        self.name = str(getattr(file, "name", ""))

    def read(self, size: int) -> bytes:
        data = self.read_at(self._position, size)
        self._position += len(data)
        return data

    def read_at(self, position: int, size: int) -> bytes:
        if position >= self.size:
            return b""
        self._file.seek(self._start + position)
        return self._file.read(min(size, self.size - position))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Return -1 for a negative position, as FFmpeg expects: PyAV would print an exception."""
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


def find_pattern(file: ByteRange, pattern: re.Pattern[bytes]) -> list[int]:
    """Return the position of every match in `file`."""
    positions = []
    for start in range(0, file.size, _SCAN_BYTES):
        matches = pattern.finditer(file.read_at(start, _SCAN_BYTES + _MAX_PATTERN_BYTES))
        positions += [start + match.start() for match in matches if match.start() < _SCAN_BYTES]
    return positions


class ScanCache:
    """Results that need a pass over a whole file, so that reading many spans of one recording stays linear."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._results: dict[str, Any] = {}

    def get_result[Result](self, key: str, scan: Callable[[], Result]) -> Result:
        with self._lock:
            if key not in self._results:
                self._results[key] = scan()
            result: Result = self._results[key]
            return result


def get_scan_cache(file: IO[bytes]) -> ScanCache:
    """Return the cache of a file on disk, which lasts until the file changes."""
    status = os.fstat(file.fileno())
    return _get_cache_by_identity((file.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(_MAX_CACHED_FILES)
def _get_cache_by_identity(identity: tuple[object, ...]) -> ScanCache:
    return ScanCache()
