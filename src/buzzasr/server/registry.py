"""The served models, and request routing by `model` and `language`. A request's `model` is never used as a path."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from buzzasr.errors import BuzzError
from buzzasr.inference.language_selection import ModelLanguages, SelectedLanguage, format_languages
from buzzasr.server.errors import ApiError
from buzzasr.text.languages import find_language
from buzzasr.utils.hub import get_model_name, resolve_model_directory
from buzzasr.utils.io import StrPath, to_list
from buzzasr.utils.logging import log

# OpenAI's clients require `model`, so OpenAI's model names, with or without a date suffix, match any served model.
_WILDCARD_MODEL_NAME = re.compile(r"|auto|whisper-1|gpt(-[\w.]+)*-(transcribe|realtime)(-[\w.]+)*")
_MAX_MODEL_NAME_LENGTH = 100


@dataclass(frozen=True)
class ServedModel:
    """A model's metadata, without its weights."""

    name: str
    directory: Path
    modification_time: int
    languages: ModelLanguages = field(compare=False)

    @classmethod
    def from_path(cls, model: StrPath) -> ServedModel:
        directory = resolve_model_directory(model)
        name = get_model_name(model)
        return cls(name, directory, int(directory.stat().st_mtime), ModelLanguages(directory, name))

    @property
    def language_codes(self) -> tuple[str, ...]:
        """The languages that it was trained on. Empty for a stock Whisper."""
        return tuple(language.code for language in self.languages.trained)

    def find_language(self, requested: str) -> SelectedLanguage | None:
        if self.language_codes:
            return self.languages.find_trained_language(requested)
        return self.languages.find_language(requested)


type Candidates = dict[ServedModel, list[SelectedLanguage]]
"""The models that may answer a request, each with the languages that it may use. Empty means any of Whisper's."""


class ModelRegistry:
    """`models` maps names to models. Each of `paths` is a model, or a directory of models."""

    def __init__(self, paths: StrPath | Iterable[StrPath]) -> None:
        self.models: dict[str, ServedModel] = {}
        for path in to_list(paths):
            for model in map(ServedModel.from_path, _list_model_paths(path)):
                existing = self.models.setdefault(model.name, model)
                if existing.directory.resolve() != model.directory.resolve():
                    raise BuzzError(
                        f"{existing.directory} and {model.directory} would both be named {model.name!r}. Rename one."
                    )
        if not self.models:
            raise BuzzError("No model was given. Name a run or Whisper directory, a hub id or a directory of models.")

    def get_model(self, name: str) -> ServedModel:
        if name not in self.models:
            raise ApiError(404, "No such model is served. /v1/models lists them.", "model", "model_not_found")
        return self.models[name]

    def find_candidates(self, name: str, languages: Sequence[str] = (), language_param: str = "language") -> Candidates:
        """Return several models if the language has to be identified. `language_param` is the field of `languages`."""
        matches_wildcard = len(name) < _MAX_MODEL_NAME_LENGTH and _WILDCARD_MODEL_NAME.fullmatch(name)
        is_wildcard = matches_wildcard and name not in self.models
        models = list(self.models.values()) if is_wildcard else [self.get_model(name)]
        candidates: Candidates = {}
        for requested in languages:
            model, language = _match_language(models, requested, "This server" if is_wildcard else name, language_param)
            candidates.setdefault(model, []).append(language)
        if candidates:
            return candidates
        for model in models:
            # Of several models for the same languages, only the first is a candidate.
            if model.language_codes and all(model.language_codes != other.language_codes for other in candidates):
                candidates[model] = model.languages.trained
        return candidates or {models[0]: []}


def _match_language(
    models: list[ServedModel], requested: str, subject: str, param: str
) -> tuple[ServedModel, SelectedLanguage]:
    """Prefer the language itself to its macrolanguage or variety, and then a trained model to a stock Whisper."""
    try:
        code = find_language(requested).code
    except BuzzError as error:
        raise ApiError(400, str(error), param, "invalid_value") from error
    matches = [(model, language) for model in models if (language := model.find_language(requested))]
    if matches:
        return min(matches, key=lambda match: (match[1].code != code, not match[0].language_codes))
    trained_codes = sorted({trained_code for model in models for trained_code in model.language_codes})
    supported = [format_languages(trained_codes)] if trained_codes else []
    if not all(model.language_codes for model in models):
        supported.append("the languages of stock Whisper")
    message = f"{subject} does not support {format_languages([code])}, only {' and '.join(supported)}."
    raise ApiError(400, message, param, "unsupported_language")


def _list_model_paths(model: StrPath) -> list[StrPath]:
    """Return the models in a directory of models, or else `model` itself."""
    path = Path(model)
    if not path.is_dir() or _is_model(path) or (path / "run.json").is_file():
        return [model]
    subdirectories = sorted(child for child in path.iterdir() if child.is_dir() and not child.name.startswith("."))
    if skipped_names := [child.name for child in subdirectories if not _is_model(child)]:
        log.info("Skipping the directories in %s that have no finished model: %s.", path, ", ".join(skipped_names))
    return [child for child in subdirectories if _is_model(child)] or [model]


def _is_model(path: Path) -> bool:
    return (path / "config.json").is_file() or (path / "model" / "config.json").is_file()
