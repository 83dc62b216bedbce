"""Fill the data cache: download data sets from the Hugging Face hub, and extract tar archives."""

import gzip
import hashlib
import lzma
import os
import shutil
import tarfile
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NotRequired, TypedDict, cast

from filelock import FileLock

from buzzasr.errors import BuzzError
from buzzasr.utils.hub import limit_request_time, suggest_remedy, summarize_error
from buzzasr.utils.io import PARTIAL_PREFIX, read_json, write_json
from buzzasr.utils.logging import create_progress_bar, log

type DatasetConfig = Mapping[str, Any]
"""An entry of a dataset card's `configs`, not yet validated."""

_STREAM_CHUNK_BYTES = 2**21
_DOWNLOAD_CHUNK_BYTES = 2**25
_MAX_RETRIES = 3


def get_cache_directory() -> Path:
    """Return $BUZZASR_CACHE, or else assets/buzzasr in Hugging Face's cache."""
    if directory := os.environ.get("BUZZASR_CACHE"):
        return Path(directory)
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "buzzasr")


def get_extraction_directory(path: Path) -> Path:
    """Return the cache directory for the contents of the file `path`, keyed by its path, size and modification time."""
    status = path.stat()
    key = hashlib.sha256(ascii((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode()).hexdigest()
    return get_cache_directory() / "unpacked" / key[:16]


def write_cache_file(path: Path, content: IO[bytes]) -> None:
    """Write `content` to `path` atomically. This is cheaper than `replace_atomically`, for 100,000 clips."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        with temporary_path.open("wb") as file:
            shutil.copyfileobj(content, file)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _join_safely(directory: Path, untrusted_name: str) -> Path | None:
    """Return the joined path, or None if it would be outside `directory` on any operating system."""
    relative = PureWindowsPath(untrusted_name)
    if relative.anchor or not relative.parts or any(part == ".." or ":" in part for part in relative.parts):
        return None
    return directory.joinpath(*relative.parts)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2"))


def extract_archive(archive: Path, directory: Path, get_destination: Callable[[Path], Path | None]) -> None:
    """Extract regular files from the tar file `archive`.

    `get_destination` receives each member's path under `directory`, and returns the path to write, or None to skip it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with (
            create_progress_bar() as progress,
            progress.open(archive, "rb", description=f"Unpacking {archive.name}") as file,
            tarfile.open(fileobj=file) as tar,
        ):
            while member := tar.next():
                # TarFile caches every header, and an archive can have a million members.
                vars(tar)["members"].clear()
                if not (member_path := _join_safely(directory, member.name)):
                    if not member.isdir():
                        log.warning("Skipping %r in %s: its path is outside the archive.", member.name, archive)
                elif member.isfile() and (path := get_destination(member_path)) and not path.exists():
                    if member.size > shutil.disk_usage(directory).free:
                        raise BuzzError(f"{directory} lacks disk space for {archive}. Free some, or set BUZZASR_CACHE.")
                    content = tar.extractfile(member)
                    assert content
                    write_cache_file(path, content)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        cause = summarize_error(error)
        raise BuzzError(f"{archive} is not a complete tar archive ({cause}). Download it again.") from error


def format_licence(value: object) -> str | None:
    """Return a dataset card's `license`, which is one identifier or a list of them, as one string."""
    identifiers = value if isinstance(value, list) else [value]
    return ", ".join(identifier for identifier in identifiers if isinstance(identifier, str)) or None


class _Listing(TypedDict):
    """The schema of .listing.json in a data set's cache directory."""

    revision: str | None
    licence: str | None
    sizes: dict[str, int]
    configs: NotRequired[list[DatasetConfig] | None]
    """Absent from listings that were cached before release 0.6."""


class HubDataset:
    """A data set on the hub. Its first use pins its revision, and cached files need no network.

    Files are fetched by HTTP range requests. `hf_hub_download` cannot stream a file's first bytes, and it deletes an
    interrupted download instead of resuming it in the next process.
    """

    def __init__(self, repo_id: str) -> None:
        self.repo_id = repo_id
        self.directory = get_cache_directory() / "hub" / repo_id
        listing_path = self.directory / ".listing.json"
        if not listing_path.exists():
            write_json(listing_path, self._fetch_listing())
        listing = cast(_Listing, read_json(listing_path))
        self._revision = listing["revision"]
        self.licence = listing["licence"]
        self.file_sizes = listing["sizes"]
        self.configs = listing.get("configs")

    def download_file(self, name: str) -> Path:
        """Download the file `name`, resuming any partial download, and return its path in the cache."""
        path = self.directory / name
        with create_progress_bar() as progress:
            task = progress.add_task(f"Downloading {name}", total=self._get_size(name))
            cached_size = 0
            while not path.exists():
                cached_size = self._fetch_chunk(name, cached_size, _DOWNLOAD_CHUNK_BYTES)
                progress.update(task, completed=cached_size)
        return path

    def stream_file(self, name: str) -> Iterator[bytes]:
        """Yield the file `name` in chunks, and download only the chunks that are consumed."""
        offset = 0
        while offset < self._get_size(name):
            self._fetch_chunk(name, offset, _STREAM_CHUNK_BYTES)
            with self._lock_file(name), self._get_cached_path(name).open("rb") as file:
                file.seek(offset)
                chunk = file.read(_STREAM_CHUNK_BYTES)
            offset += len(chunk)
            yield chunk

    def _get_size(self, name: str) -> int:
        if name not in self.file_sizes:
            raise BuzzError(f"{self.repo_id} on the hub has no {name}. Give your own files instead.")
        return self.file_sizes[name]

    def _get_cached_path(self, name: str) -> Path:
        complete_path = self.directory / name
        return complete_path if complete_path.exists() else self.directory / f"{name}.partial"

    def _lock_file(self, name: str) -> FileLock:
        return FileLock(self.directory / f"{name}.lock")

    def _fetch_listing(self) -> _Listing:
        from huggingface_hub import HfApi

        with self._convert_errors("Check the name and the network."), limit_request_time():
            info = HfApi().dataset_info(self.repo_id, files_metadata=True)
        files = [file for file in info.siblings or [] if _join_safely(self.directory, file.rfilename)]
        card = info.card_data.to_dict() if info.card_data else {}
        return _Listing(
            revision=info.sha,
            licence=format_licence(card.get("license")),
            sizes={file.rfilename: file.size or 0 for file in files},
            configs=card.get("configs"),
        )

    def _fetch_chunk(self, name: str, offset: int, chunk_size: int) -> int:
        """Append up to `chunk_size` bytes to the cached file unless it has the byte at `offset`. Return its size."""
        total_size = self.file_sizes[name]
        with self._lock_file(name):
            path = self._get_cached_path(name)
            with path.open("ab") as file:
                cached_size = file.tell()
                if cached_size <= offset and cached_size < total_size:
                    stop = min(total_size, cached_size + chunk_size)
                    cached_size += file.write(self._request_range(name, cached_size, stop))
            if cached_size == total_size:
                path.replace(self.directory / name)
        return cached_size

    def _request_range(self, name: str, start: int, stop: int) -> bytes:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        url = hf_hub_url(self.repo_id, name, repo_type="dataset", revision=self._revision)
        headers = build_hf_headers() | {"range": f"bytes={start}-{stop - 1}"}
        with self._convert_errors("Repeat the command to resume the download."):
            response = http_backoff("GET", url, headers=headers, max_retries=_MAX_RETRIES, timeout=60)
            hf_raise_for_status(response)
            if len(response.content) != stop - start:
                raise ValueError(f"received {len(response.content)} bytes of {name}, and expected {stop - start}")
        return response.content

    @contextmanager
    def _convert_errors(self, default_remedy: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub client also raises the exceptions of its HTTP library.
            message = f"Could not download the data set {self.repo_id} from the hub ({summarize_error(error)})."
            raise BuzzError(f"{message} {suggest_remedy(error, default_remedy)}") from error
