"""Match a requested language to one of a model's languages and its language token."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from buzzasr.errors import UnsupportedLanguageError
from buzzasr.storage.model_info import INFO_FILE
from buzzasr.text.languages import find_language, list_accepted_codes
from buzzasr.tokenizer.whisper import WhisperTokenizer, read_language_tokens


@dataclass(frozen=True)
class SelectedLanguage:
    code: str
    """The model's code for the language, which may be a macrolanguage or variety of the one requested."""
    token: str
    """Whisper's language code, for the decoder's prefix."""


class ModelLanguages:
    """The languages of the model in `directory`, read without its weights. Messages call the model `name`."""

    def __init__(self, directory: Path, name: str) -> None:
        self._directory = directory
        self._name = name
        self.trained = [SelectedLanguage(code, token) for code, token in read_language_tokens(directory).items()]
        """The languages that the model was trained on. Empty for a stock Whisper."""

    def find_trained_language(self, requested: str) -> SelectedLanguage | None:
        trained_by_code = {language.code: language for language in self.trained}
        return next((trained_by_code[code] for code in list_accepted_codes(requested) if code in trained_by_code), None)

    def find_language(self, requested: str) -> SelectedLanguage | None:
        """Return the language to decode with, or None if the model lacks `requested`. No proxy token is used."""
        if trained := self.find_trained_language(requested):
            return trained
        # Other trainers often leave a wrong language in generation_config.json, so only buzzasr's list is exhaustive.
        if self.trained and (self._directory / INFO_FILE).is_file():
            return None
        for language in map(find_language, list_accepted_codes(requested)):
            if language.own_token and language.own_token in self._whisper_tokens:
                return SelectedLanguage(language.code, language.own_token)
        return None

    def select_language(self, requested: str) -> SelectedLanguage:
        """Like `find_language`, but raises `UnsupportedLanguageError` instead of returning None."""
        if selected := self.find_language(requested):
            return selected
        requested_name = format_languages([find_language(requested).code])
        if self.trained:
            trained_names = format_languages(language.code for language in self.trained)
            raise UnsupportedLanguageError(
                f"{self._name} was trained on {trained_names}, not on {requested_name}. "
                "Leave out --language, or use a model of that language."
            )
        raise UnsupportedLanguageError(
            f"{self._name} does not support {requested_name}. "
            "Train a model of that language, or leave out --language to have the closest one detected."
        )

    @cached_property
    def _whisper_tokens(self) -> frozenset[str]:
        return frozenset(WhisperTokenizer.load(self._directory).language_ids)


def format_languages(codes: Iterable[str]) -> str:
    return ", ".join(f"{find_language(code).name} ({code})" for code in codes)
