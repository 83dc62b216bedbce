"""Resolve a MODEL argument (a run, a model directory or a hub id) to a directory, and upload to the hub."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from buzzasr.errors import BuzzError
from buzzasr.utils.io import StrPath, read_json
from buzzasr.utils.logging import is_progress_enabled

_TEXT_FILES = ["*.json", "merges.txt", "README.md"]
_WEIGHT_FILES = ["model.safetensors", "model-*-of-*.safetensors", "buzzasr/*.safetensors", "model.onnx*", "ngram.npz"]
_REQUEST_TIMEOUT_SECONDS = 15
_UPLOAD_TIMEOUT_SECONDS = 300


def resolve_model_directory(model: StrPath, *, weights: bool = True) -> Path:
    """Return the directory of `model`, downloading it if necessary. `weights=False` skips the weight files."""
    path = Path(model)
    if (path / "model").is_dir():
        return path / "model"
    if (path / "run.json").is_file() and (path / "summary.json").is_file():
        raise BuzzError(f"{path} is a finished run, but {path / 'model'} is missing. Restore it, or train again.")
    if (path / "run.json").is_file():
        raise BuzzError(f"{path} is a run that has not finished. Repeat its `buzzasr train` command to finish it.")
    if path.is_dir():
        return path
    remedy = "Give a run directory, a model directory or a hub id such as openai/whisper-tiny."
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise BuzzError(f"{os.fspath(model)} is not a directory. {remedy}")
    try:
        with limit_request_time():
            return _download_snapshot(model, _TEXT_FILES + _WEIGHT_FILES if weights else _TEXT_FILES)
    except Exception as error:  # The hub client also raises the exceptions of its HTTP library.
        if cached_directory := _find_cached_model(model, weights):
            return cached_directory
        raise BuzzError(
            f"{model} is not a directory, and its download failed ({summarize_error(error)}). "
            f"{suggest_remedy(error, remedy)}"
        ) from error


@contextmanager
def limit_request_time(seconds: float | None = None) -> Iterator[None]:
    """Give a timeout to the hub client's requests that have none, which would wait forever on a stalled connection."""
    from huggingface_hub import get_session

    def set_timeout(request: Any) -> None:
        timeouts = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {
            phase: timeouts.get(phase) or seconds or _REQUEST_TIMEOUT_SECONDS
            for phase in ("connect", "read", "write", "pool")
        }

    hooks = get_session().event_hooks["request"]
    hooks.append(set_timeout)
    try:
        yield
    finally:
        hooks.remove(set_timeout)


def suggest_remedy(error: BaseException, default: str) -> str:
    """Return what to do about a failed request, by its HTTP status."""
    from huggingface_hub.errors import GatedRepoError

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return "It is gated: accept its terms on its page, and log in with `hf auth login`."
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
            return "Check the name. If it is private or gated, get access on its page, and log in with `hf auth login`."
        cause = cause.__cause__
    return default


def _find_cached_model(model: str, weights: bool) -> Path | None:
    """Return the cached snapshot if it has the required files. The hub client also requires the optional ones."""
    from huggingface_hub import try_to_load_from_cache

    config_path = try_to_load_from_cache(model, "config.json")
    if not isinstance(config_path, str):
        return None
    directory = Path(config_path).parent
    if (directory / "model.onnx").is_file():
        return directory
    has_tokenizer = (directory / "tokenizer.json").is_file() or (directory / "vocab.json").is_file()
    has_weights = (directory / "model.safetensors").is_file() or any(directory.glob(_WEIGHT_FILES[1]))
    # Without its generation config, a Whisper would decode with other settings.
    config = read_json(Path(config_path))
    has_settings = config.get("model_type") != "whisper" or (directory / "generation_config.json").is_file()
    is_bare_encoder = all(name.endswith(("Model", "ForPreTraining")) for name in config.get("architectures") or ["?"])
    return directory if (has_tokenizer or is_bare_encoder) and has_settings and (has_weights or not weights) else None


def _download_snapshot(model: str, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class DownloadProgressBar(tqdm):
        """A transient progress bar that does not appear for a cached model."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": not is_progress_enabled(), "leave": False, "delay": 1}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def refresh(self, *arguments: Any, **options: Any) -> None:
            # The hub client calls refresh regardless of `delay`.
            if self.format_dict["elapsed"] >= 1:
                super().refresh(*arguments, **options)

    return Path(snapshot_download(model, allow_patterns=files, tqdm_class=DownloadProgressBar))


def push_files(files: Mapping[str, Path | bytes], repo: str, public: bool) -> str:
    """Upload `files`, which are keyed by their path in the repository, and return the repository's URL."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi()
    try:
        with limit_request_time():
            repository = api.create_repo(repo, private=not public, exist_ok=True)
            # An existing repository keeps its visibility regardless of `private`.
            if not public and not api.model_info(repository.repo_id).private:
                raise BuzzError(f"{repository.repo_id} exists and is public. Give --public, or another name.")
        with limit_request_time(_UPLOAD_TIMEOUT_SECONDS):
            operations = [CommitOperationAdd(name, content) for name, content in files.items()]
            api.create_commit(repository.repo_id, operations, commit_message="Export from buzzasr")
    except BuzzError:
        raise
    except Exception as error:
        cause = summarize_error(error)
        raise BuzzError(f"The upload to {repo} failed ({cause}). Check the name, and `hf auth login`.") from error
    return str(repository)


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def get_model_name(model: StrPath) -> str:
    """Return a publishable name for `model`: its hub id, or its directory name without the parent path."""
    path = Path(model)
    if not path.exists():
        return os.fspath(model)
    path = path.resolve()
    return path.parent.name if path.name == "model" else path.name
