"""The schema of a sweep's plan, and its reader. docs/sweeps.md describes each field."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from buzzasr.corpus.options import MAX_LOST_PERCENT
from buzzasr.errors import BuzzError
from buzzasr.storage.schemas import ErrorRateName, Settings
from buzzasr.utils.io import StrPath, check_format_version, read_lines

PLAN_FORMAT = 1

_BUILT_IN_DIRECTORY = Path(__file__).parent / "plans"

_StringList = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class System(_StrictModel):
    """A group of runs that differ only in configuration and seed."""

    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{0,40}$")]
    recipe: Literal["auto", "simple", "full"] = "auto"
    configurations: list[Literal["A", "B", "C"]] = []
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = [42]
    settings: Settings = {}
    first_corpus_only: bool = False
    pairs: list[tuple[str, str]] = []


class LanguageOverrides(_StrictModel):
    """The fields of a `[language.CODE]` table, which take precedence over the plan's."""

    corpora: _StringList | None = None
    text: _StringList | None = None
    settings: Settings = {}
    reading: dict[str, object] = {}


class Plan(_StrictModel):
    format: int = PLAN_FORMAT
    languages: Annotated[_StringList, Field(min_length=1)]
    base: str | None = None
    minutes: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    faithful: bool = False
    corpora: _StringList | None = None
    text: _StringList | None = None
    settings: Settings = {}
    reading: dict[str, object] = {}
    """`ReadOptions`, which are validated for each language."""
    max_lost: float = MAX_LOST_PERCENT
    select_by: ErrorRateName = "cer"
    baselines: _StringList = []
    latency_utterances: Annotated[int, Field(ge=0)] = 0
    keep_losers: bool = False
    cpus_per_run: Annotated[int, Field(ge=1)] | None = None
    systems: Annotated[list[System], Field(min_length=1)] = [System(name="auto")]
    language: dict[str, LanguageOverrides] = {}


def read_plan(
    name_or_path: StrPath, overrides: Mapping[str, object], seeds: list[int], settings: Settings
) -> tuple[Plan, Path]:
    """Return a built-in plan or that of a TOML file, and the directory to which its paths are relative.

    `overrides` replaces top-level fields. `seeds`, unless empty, and `settings` apply to every system and language.
    """
    path = Path(name_or_path)
    plan_directory = path.absolute().parent
    if not path.is_file():
        built_in_paths = {path.stem: path for path in sorted(_BUILT_IN_DIRECTORY.glob("*.toml"))}
        name = str(name_or_path).lower()
        if name not in built_in_paths:
            raise BuzzError(f"{name_or_path} is not a file. Give a TOML plan, or one of: {', '.join(built_in_paths)}.")
        path = built_in_paths[name]
        plan_directory = Path.cwd()
    if "corpora" in overrides:
        # The plan's text corpora belong to its speech corpora.
        overrides = {"text": [], **overrides}
    try:
        content = tomllib.loads("\n".join(line for _, line in read_lines(path)))
        check_format_version(path, content.get("format", PLAN_FORMAT), PLAN_FORMAT)
        plan = Plan.model_validate({**content, **overrides})
        return _override_nested_fields(plan, overrides, seeds, settings), plan_directory
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        message = f"{path} is not valid TOML ({error}). Write paths with backslashes in single quotes."
        raise BuzzError(message) from error
    except ValidationError as error:
        details = error.errors()[0]
        field = ".".join(str(part + 1 if isinstance(part, int) else part) for part in details["loc"])
        raise BuzzError(f"{path}, at {field}: {details['msg']}. docs/sweeps.md lists the fields of a plan.") from error


def _override_nested_fields(plan: Plan, overrides: Mapping[str, object], seeds: list[int], settings: Settings) -> Plan:
    systems = [
        System.model_validate(vars(system) | {"seeds": seeds or system.seeds, "settings": system.settings | settings})
        for system in plan.systems
    ]
    cleared_fields = {field: None for field in ("corpora", "text") if field in overrides}
    languages = {}
    for name, language in plan.language.items():
        kept_settings = {key: value for key, value in language.settings.items() if key not in settings}
        languages[name] = language.model_copy(update={**cleared_fields, "settings": kept_settings})
    return plan.model_copy(update={"systems": systems, "language": languages, "settings": plan.settings | settings})
