"""Expand a plan into the data of each language and a job for each run."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import TypedDict, cast

from buzzasr.corpus.options import ReadOptions, validate_options
from buzzasr.corpus.text import FISH_FOOD
from buzzasr.errors import BuzzError
from buzzasr.storage.schemas import Settings
from buzzasr.sweeps.plan import LanguageOverrides, Plan, System
from buzzasr.text.languages import find_language, list_paper_languages
from buzzasr.training.config import parse_overrides

MAX_JOBS = 100_000
ZERO_SHOT = "whisper"
"""The system name of the base model without fine-tuning."""
BEST = "best"
"""The system name, in reports, of each language's winner."""
BASELINE_MODELS = {
    "mms": "facebook/mms-1b-all",
    "omnilingual": "hf-audio/omniasr-llm-300m-v2",
    "omnilingual-ctc": "hf-audio/omniasr-ctc-300m-v2",
    "qwen3": "Qwen/Qwen3-ASR-1.7B-hf",
    "cohere": "CohereLabs/cohere-transcribe-03-2026",
}

# Table 2 of the paper.
_CORE_LANGUAGES = "ar yue ca gl ka de it lv ps pl ru es sw tg ta uk uz"


class JobRecord(TypedDict):
    language: str
    name: str
    system: str
    recipe: str
    settings: Settings
    first_corpus_only: bool
    partner: str | None


@dataclass(frozen=True)
class LanguageData:
    """The inputs that all runs of a language share."""

    language: str
    corpora: list[str]
    text: list[str]
    read_options: ReadOptions
    settings: Settings

    def to_record(self) -> dict[str, object]:
        """Return the entry of `sweep.json`, which is only compared for equality."""
        paths = {"corpora": self.corpora, "text": self.text}
        return {"language": self.language, **paths, "reading": self.read_options, "settings": self.settings}


@dataclass(frozen=True)
class Job:
    """The specification of one training run."""

    language: str
    name: str
    system: str
    recipe: str
    settings: Settings
    first_corpus_only: bool
    second_language: str | None
    """Set for a bilingual run."""

    @property
    def languages(self) -> list[str]:
        return [self.language, self.second_language] if self.second_language else [self.language]

    def to_record(self) -> JobRecord:
        return JobRecord(
            language=self.language,
            name=self.name,
            system=self.system,
            recipe=self.recipe,
            settings=self.settings,
            first_corpus_only=self.first_corpus_only,
            partner=self.second_language,
        )


def expand_plan(plan: Plan, plan_directory: Path) -> tuple[dict[str, LanguageData], list[Job]]:
    """Return the data by language code, and the jobs in the order of their languages."""
    groups = {"all": [language.code for language in list_paper_languages()], "core": _CORE_LANGUAGES.split()}
    names = [name for entry in plan.languages for name in groups.get(entry.lower(), [entry])]
    name_by_code = {find_language(name).code: name for name in names}
    overrides_by_code = {find_language(name).code: overrides for name, overrides in plan.language.items()}
    system_names = [ZERO_SHOT, BEST, *(system.name for system in plan.systems)]
    if len(set(system_names)) < len(system_names):
        raise BuzzError(f"Two systems have the same name, or one is named {ZERO_SHOT} or {BEST}. Rename it.")
    jobs_per_language = sum(len(system.seeds) * max(1, len(system.configurations)) for system in plan.systems)
    if len(name_by_code) * jobs_per_language > MAX_JOBS:
        raise BuzzError(f"The plan has over {MAX_JOBS:,} runs. Split it into several plans.")
    data = {
        code: _resolve_data(plan, overrides_by_code.get(code, LanguageOverrides()), name, plan_directory)
        for code, name in name_by_code.items()
    }
    jobs_by_language: dict[str, dict[str, Job]] = {code: {} for code in data}
    for system in plan.systems:
        for job in _create_jobs(system, data, plan.faithful):
            jobs_by_language[job.language][job.name] = job
    return data, [job for jobs in jobs_by_language.values() for job in jobs.values()]


def resolve_path(name: str, directory: Path) -> str:
    """Return the absolute path of `name` if it exists in `directory`, and otherwise `name`, which may be a hub ID."""
    return os.path.abspath(directory / name) if (directory / name).exists() else name


def _resolve_data(plan: Plan, overrides: LanguageOverrides, language_name: str, plan_directory: Path) -> LanguageData:
    language = find_language(language_name)
    if Path(language.code).name != language.code or "\\" in language.code:
        raise BuzzError(f"The language {language_name!r} is not a valid directory name. Remove its slashes.")
    corpus_patterns = plan.corpora if overrides.corpora is None else overrides.corpora
    text_patterns = plan.text if overrides.text is None else overrides.text
    if text_patterns is None:
        text_patterns = [FISH_FOOD] if corpus_patterns is None else []
    if corpus_patterns is None:
        corpus_patterns = ["fleurs"]
    if language.fleurs and not language.fish_food:
        # fish-food lacks one of the 102 FLEURS languages.
        text_patterns = [pattern for pattern in text_patterns if pattern != FISH_FOOD]
    read_options = cast(ReadOptions, plan.reading | overrides.reading)
    validate_options(read_options)
    placeholders = {
        "{language}": language_name,
        "{code}": language.code,
        "{fleurs}": language.fleurs,
        "{common_voice}": language.common_voice,
    }
    corpora = [path for pattern in corpus_patterns for path in _expand_pattern(pattern, placeholders, plan_directory)]
    text = [path for pattern in text_patterns for path in _expand_pattern(pattern, placeholders, plan_directory)]
    return LanguageData(language.code, corpora, text, read_options, parse_overrides(plan.settings | overrides.settings))


def _expand_pattern(pattern: str, placeholders: dict[str, str | None], directory: Path) -> list[str]:
    """Return the paths of `pattern`. There are none if a placeholder has no value, or a `*` matches no file."""
    for placeholder, value in placeholders.items():
        if placeholder in pattern and not value:
            return []
        pattern = pattern.replace(placeholder, value or "")
    names = sorted(glob.glob(pattern, root_dir=directory)) if "*" in pattern else [pattern]
    return [resolve_path(name, directory) for name in names]


def _create_jobs(system: System, data: dict[str, LanguageData], faithful: bool) -> Iterator[Job]:
    if system.recipe == "auto" and (faithful or system.configurations):
        raise BuzzError(f"The system {system.name} is `auto`, which has no configurations and cannot be faithful.")
    language_pairs: list[tuple[str, str | None]] = [(code, None) for code in data]
    if system.pairs:
        pairs = [(find_language(first).code, find_language(second).code) for first, second in system.pairs]
        available_pairs = [pair for pair in pairs if set(pair) <= data.keys()]
        language_pairs = list(available_pairs or pairwise(data))
    configurations: list[str | None] = [*system.configurations] or [None]
    for (code, second_code), configuration, seed in product(language_pairs, configurations, system.seeds):
        name = "-".join(str(part) for part in (system.name, second_code, configuration, seed) if part is not None)
        settings = data[code].settings | parse_overrides(system.settings | {"seed": seed})
        if configuration:
            settings["configuration"] = configuration
        yield Job(code, name, system.name, system.recipe, settings, system.first_corpus_only, second_code)
