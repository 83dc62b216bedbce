"""The `serve` command as a function."""

from collections.abc import Iterable
from pathlib import Path

from buzzasr.decoding.types import get_decoding_options
from buzzasr.errors import BuzzError
from buzzasr.inference.backend import create_shared_worker_pool, get_free_memory
from buzzasr.inference.batching import DynamicBatcher
from buzzasr.inference.driver import DecodingDriver
from buzzasr.server.listening import bind_socket, format_url, require_server_extra, validate_api_key
from buzzasr.server.model_pool import ModelPool
from buzzasr.server.registry import ModelRegistry
from buzzasr.storage.model_info import has_ctc_head
from buzzasr.utils.io import StrPath
from buzzasr.utils.logging import log


def serve(
    models: StrPath | Iterable[StrPath],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    memory: float | None = None,
    max_requests: int = 64,
    max_streams: int = 16,
    max_upload: float = 500,
    identifier: StrPath = "openai/whisper-base",
    hotwords: StrPath | Iterable[str] | None = None,
    text: StrPath | Iterable[StrPath] = (),
    decoding: str = "auto",
    device: str = "auto",
    precision: str = "auto",
) -> None:
    """Serve `models` until interrupted.

    `memory` is the budget for loaded models in GB, and `max_upload` is in MB. `max_streams` limits the Realtime
    sessions. `identifier` is the stock Whisper that ranks the models for language identification. `hotwords` and
    `text` are as in `load`, and need a single model.
    """
    require_server_extra()
    from buzzasr.server.app import create_server
    from buzzasr.server.guard import RequestGuard
    from buzzasr.server.service import TranscriptionService

    api_key = validate_api_key(host, api_key)
    if not (0 < max_upload < 1e6 and (memory is None or memory > 0)):
        raise BuzzError("--max-upload and --memory take positive numbers, of MB and of GB.")
    registry = ModelRegistry(models)
    has_single_model = len(registry.models) == 1
    if (hotwords or text) and not has_single_model:
        raise BuzzError("--hotwords and --text need a single MODEL. With several, send `keywords` in each request.")
    needs_ctc_head = get_decoding_options(decoding).ctc_mode == "only"
    for model in registry.models.values():
        if needs_ctc_head and not has_ctc_head(model.directory):
            raise BuzzError(f"{model.name} has no CTC head. Use another --decoding.")

    def load_model(directory: Path) -> DynamicBatcher:
        # Only `identifier` can lack a required head, and it decodes no text.
        model_decoding = "auto" if needs_ctc_head and not has_ctc_head(directory) else decoding
        driver = DecodingDriver.load(directory, model_decoding, device, precision)
        return DynamicBatcher(driver.with_context(hotwords, text), worker_pool)

    with create_shared_worker_pool(device) as worker_pool:
        model_pool = ModelPool(load_model, memory * 2**30 if memory else get_free_memory(device) / 2)
        guard = RequestGuard(api_key, max_requests, max_streams, int(max_upload * 2**20))
        server = create_server(TranscriptionService(registry, model_pool, guard, identifier))
        with bind_socket(host, port) as listener:
            if has_single_model:
                model_pool.preload_model(*registry.models.values())
            log.info("Serving %s at %s", ", ".join(registry.models), format_url(host, listener))
            server.run([listener])
