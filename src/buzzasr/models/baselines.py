"""Third-party models, run through transformers, as a `Backend` that only generates text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Never

import torch
from huggingface_hub import metadata_load

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES, Samples, find_quietest_cut
from buzzasr.decoding.types import DecodingOptions, Hypothesis
from buzzasr.errors import BuzzError, UnsupportedLanguageError
from buzzasr.inference.backend import BackendInfo
from buzzasr.inference.worker_pool import WorkerPool
from buzzasr.models.device import Hardware
from buzzasr.text.languages import Language, find_language
from buzzasr.text.normalization import join_texts, normalize_whitespace
from buzzasr.utils.batching import batch_by_length
from buzzasr.utils.hub import resolve_model_directory, summarize_error
from buzzasr.utils.io import StrPath, read_json

_MAX_NEW_TOKENS = 512
_MMS_CODES = {
    "azj": "azj-script_latin",
    "cmn": "cmn-script_simplified",
    "srp": "srp-script_latin",
    "urd": "urd-script_arabic",
    "uzb": "uzb-script_latin",
    "yue": "yue-script_traditional",
    "fil": "tgl",
    "msa": "zlm",
}
_OMNILINGUAL_CODES = {"ara": "arb", "azj": "aze", "est": "ekk", "msa": "zsm", "npi": "nep"}
_SHORT_CODES = {"fil": "fil", "yue": "yue"}


def load_baseline(model: StrPath, device: str) -> BaselineBackend | None:
    """Return the backend for `model`, or None if it is of no baseline architecture. Weights load at their first use."""
    directory = resolve_model_directory(model, weights=False)
    config_path = directory / "config.json"
    config = read_json(config_path) if config_path.is_file() else {}
    is_ctc = any(str(name).endswith("ForCTC") for name in config.get("architectures") or [])
    backend_class = _CtcBaseline if is_ctc else _BACKENDS_BY_MODEL_TYPE.get(str(config.get("model_type")))
    return backend_class(str(model), directory, Hardware.detect(device)) if backend_class else None


class BaselineBackend(ABC):
    """transformers runs the encoder inside `generate`, so a clip's states are its samples."""

    ctc = None
    _auto_class = "AutoModelForSpeechSeq2Seq"
    _batch_size = 8

    def __init__(self, name: str, directory: Path, hardware: Hardware) -> None:
        self._name = name
        self._directory = directory
        self._hardware = hardware
        self.info = BackendInfo(hardware.device.type, hardware.describe_device(), is_baseline=True)

    def get_language_token(self, language: str) -> str:
        """Return the model's own code for `language`, or raise `UnsupportedLanguageError`."""
        resolved_language = find_language(language)
        if not (token := self._find_language_token(resolved_language)):
            message = f"{self._name} does not support {resolved_language.name}. Compare with another model."
            raise UnsupportedLanguageError(message)
        return token

    def get_max_batch_sizes(self, sample_counts: Sequence[int], beam_size: int) -> list[int]:
        # `_transcribe_clips` forms the real batches, each of one language.
        return [len(sample_counts)] * len(sample_counts)

    def encode(self, clips: Sequence[Samples]) -> list[Samples]:
        return list(clips)

    def offload_states(self, states: Samples) -> Samples:
        return states

    def create_decoder(self, states: Sequence[Samples]) -> _BaselineDecoder:
        return _BaselineDecoder(states, self._transcribe_clips)

    def create_worker_pool(self) -> WorkerPool:
        # One worker, since MMS loads another adapter for each language.
        return WorkerPool()

    @torch.no_grad()
    def _transcribe_clips(self, clips: Sequence[Samples], language_tokens: Sequence[str]) -> list[str]:
        windows = [(index, window) for index, clip in enumerate(clips) for window in _split_into_windows(clip)]
        window_texts: dict[int, str] = {}
        for token in dict.fromkeys(language_tokens):
            positions = [position for position, (index, _) in enumerate(windows) if language_tokens[index] == token]
            for batch in batch_by_length(
                positions, lambda position: len(windows[position][1]), lambda batch, _: len(batch) < self._batch_size
            ):
                with self._hardware.translate_oom_errors():
                    texts = self._transcribe_batch([windows[position][1] for position in batch], token)
                window_texts.update(zip(batch, texts, strict=True))
        texts_by_clip: list[list[str]] = [[] for _ in clips]
        for position, (index, _) in enumerate(windows):
            texts_by_clip[index].append(normalize_whitespace(window_texts[position]))
        return [normalize_whitespace(join_texts(texts)) for texts in texts_by_clip]

    @abstractmethod
    def _find_language_token(self, language: Language) -> str | None:
        """Must not load the weights."""

    @abstractmethod
    def _transcribe_batch(self, clips: list[Samples], language_token: str) -> list[str]: ...

    @cached_property
    def _processor(self) -> Any:
        return self._load_pretrained("AutoProcessor")

    @cached_property
    def _model(self) -> Any:
        model = self._load_pretrained(self._auto_class, dtype=self._hardware.compute_dtype, use_safetensors=True)
        return model.to(self._hardware.device).eval()

    def _load_pretrained(self, auto_class: str, **options: Any) -> Any:
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            return getattr(transformers, auto_class).from_pretrained(self._name, trust_remote_code=False, **options)
        except (OSError, ValueError, ImportError) as error:
            remedy = "Check your access to it, and that transformers is recent."
            raise BuzzError(f"{self._name} cannot be loaded ({summarize_error(error)}). {remedy}") from error

    def _generate_token_ids(self, inputs: Any) -> Any:
        """Return the greedy output without its prompt."""
        inputs = inputs.to(self._model.device, self._model.dtype)
        token_ids = self._model.generate(**inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False, num_beams=1)
        prompt_ids = inputs["input_ids" if "input_ids" in inputs else "decoder_input_ids"]
        return token_ids[:, prompt_ids.shape[1] :]


@dataclass(frozen=True)
class _BaselineDecoder:
    clips: Sequence[Samples]
    transcribe_clips: Callable[[Sequence[Samples], Sequence[str]], list[str]]

    def generate_hypotheses(self, language_tokens: Sequence[str], options: DecodingOptions) -> list[Hypothesis]:
        return [Hypothesis(text) for text in self.transcribe_clips(self.clips, language_tokens)]

    def _raise_unsupported(self, *_: object, **__: object) -> Never:
        raise BuzzError("A baseline model supports neither language detection, rescoring nor word timestamps.")

    compute_language_probabilities = score_texts = compute_alignment_inputs = _raise_unsupported


class _CtcBaseline(BaselineBackend):
    """MMS, Omnilingual's CTC models, and any wav2vec 2.0."""

    _auto_class = "AutoModelForCTC"
    # Some of these take no attention mask, so padding would change their output.
    _batch_size = 1
    _loaded_adapter: str | None = None

    @property
    def _adapter_names(self) -> list[str]:
        tokenizer = self._processor.tokenizer
        return list(tokenizer.vocab) if getattr(tokenizer, "target_lang", None) else []

    def _find_language_token(self, language: Language) -> str | None:
        if adapter_names := self._adapter_names:
            candidates = (_MMS_CODES.get(language.code), language.code)
            return next((code for code in candidates if code in adapter_names), None)
        # The model takes no language. If its model card lists exactly one, it supports only that.
        with suppress(OSError, ValueError, BuzzError):
            card_value = (metadata_load(self._directory / "README.md") or {}).get("language") or []
            card_languages = [card_value] if isinstance(card_value, str) else card_value
            if len(card_languages) == 1 and card_languages != ["multilingual"]:
                return language.code if find_language(str(card_languages[0])).code == language.code else None
        return language.code

    def _transcribe_batch(self, clips: list[Samples], language_token: str) -> list[str]:
        if self._adapter_names and self._loaded_adapter != language_token:
            self._processor.tokenizer.set_target_lang(language_token)
            self._model.load_adapter(language_token, use_safetensors=True)
            self._loaded_adapter = language_token
        inputs = self._processor(audio=clips, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        logits = self._model(**inputs.to(self._model.device, self._model.dtype)).logits
        # wav2vec 2.0's tokenizer would drop the blanks before it merges repeats, and so lose double letters.
        skip_special_tokens = not hasattr(self._processor.tokenizer, "word_delimiter_token")
        return [self._processor.decode(row, skip_special_tokens=skip_special_tokens) for row in logits.argmax(dim=-1)]


class _OmnilingualBaseline(BaselineBackend):
    def _find_language_token(self, language: Language) -> str | None:
        prefix = f"<|lang:{_OMNILINGUAL_CODES.get(language.code, language.code)}_"
        tokens = [token for token in self._processor.tokenizer.get_vocab() if token.startswith(prefix)]
        codes = sorted(token.removeprefix("<|lang:").removesuffix("|>") for token in tokens)
        return max(codes, key=lambda code: code.endswith(f"_{language.script}".lower()), default=None)

    def _transcribe_batch(self, clips: list[Samples], language_token: str) -> list[str]:
        options = {"processor_kwargs": {"padding": True, "padding_side": "left"}, "return_tensors": "pt"}
        inputs = self._processor.apply_transcription_request(clips, language=language_token, **options)
        return list(self._processor.decode(self._generate_token_ids(inputs), skip_special_tokens=True))


class _QwenBaseline(BaselineBackend):
    def _find_language_token(self, language: Language) -> str | None:
        from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

        code = _get_short_code(language)
        return code if code in LANGUAGE_CODE_TO_NAME else None

    def _transcribe_batch(self, clips: list[Samples], language_token: str) -> list[str]:
        inputs = self._processor.apply_transcription_request(clips, language=language_token)
        return list(self._processor.decode(self._generate_token_ids(inputs), return_format="transcription_only"))


class _CohereBaseline(BaselineBackend):
    def _find_language_token(self, language: Language) -> str | None:
        from transformers.models.cohere_asr.processing_cohere_asr import LANGUAGES

        code = _get_short_code(language)
        return code if code in LANGUAGES else None

    def _transcribe_batch(self, clips: list[Samples], language_token: str) -> list[str]:
        inputs = self._processor(clips, language=language_token, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        options = {"audio_chunk_index": inputs.get("audio_chunk_index"), "language": language_token}
        return list(self._processor.decode(self._generate_token_ids(inputs), skip_special_tokens=True, **options))


_BACKENDS_BY_MODEL_TYPE: dict[str, type[BaselineBackend]] = {
    "omniasr": _OmnilingualBaseline,
    "qwen3_asr": _QwenBaseline,
    "cohere_asr": _CohereBaseline,
}


def _get_short_code(language: Language) -> str:
    return _SHORT_CODES.get(language.code) or language.own_token or language.code


def _split_into_windows(clip: Samples) -> list[Samples]:
    """Split at the quietest points, without overlap: merging an overlap needs word timestamps."""
    if len(clip) <= WINDOW_SAMPLES:
        return [clip]
    split_index = find_quietest_cut(clip)
    return _split_into_windows(clip[:split_index]) + _split_into_windows(clip[split_index:])
