"""Resolve a language code or name to its ISO 639-3 code, its macrolanguage and its Whisper language tokens."""

import csv
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from rapidfuzz import process
from rapidfuzz.distance import OSA

from buzzasr.errors import BuzzError
from buzzasr.utils.logging import log


@dataclass(frozen=True)
class Language:
    code: str
    """ISO 639-3, or `x-` and the name where there is no such code."""
    name: str
    script: str | None = None
    """ISO 15924."""
    token_candidates: tuple[str, ...] = ()
    """Whisper's codes for it, best first. A checkpoint may have none of them."""
    fleurs: str | None = None
    common_voice: str | None = None
    fish_food: str | None = None
    own_token: str | None = None
    """Whisper's code for the language itself, and not for a proxy. Mostly that of ISO 639-1."""


# Checkpoints before large-v3 have no token for Cantonese.
_FALLBACK_TOKENS = {"yue": "zh"}
_NAME_ALIASES = {"mandarin": "cmn", "luganda": "lug", "odia": "ory", "farsi": "fas", "sorani": "ckb", "swahili": "swh"}
# As in Common Voice, the Chinese of Hong Kong and Macao is Cantonese.
_CANTONESE_SUBTAGS = frozenset({"hk", "mo", "yue"})
_MIN_TYPO_LENGTH = 6
_MIN_NAME_SIMILARITY = 0.7
_MAX_SIMILAR_LANGUAGES = 3


@cache
def _load_language_table() -> dict[str, Language]:
    languages_by_key = {}
    rows = files("buzzasr.text").joinpath("languages.tsv").read_text("utf-8").splitlines()
    for row in csv.DictReader(rows, delimiter="\t"):
        code = row["iso639_3"]
        fleurs = row["fleurs_config"]
        locale = row["common_voice_locale"] or None
        fish_food = row["fish_food_name"] or None
        whisper_code = row["whisper_code"] or None
        tokens = tuple(filter(None, (whisper_code, row["proxy_code"], _FALLBACK_TOKENS.get(code))))
        language = Language(code, row["name"], row["script"], tokens, fleurs, locale, fish_food, whisper_code)
        prefixes = (fleurs.split("_")[0], row["fish_food_name"][:3])
        names = (code, row["name"], whisper_code, locale, fleurs, fish_food, *prefixes)
        languages_by_key.update({_normalize_name(name): language for name in names if name})
    return languages_by_key | {name: languages_by_key[code] for name, code in _NAME_ALIASES.items()}


def list_paper_languages() -> list[Language]:
    """Return the 102 languages of FLEURS."""
    return list(dict.fromkeys(_load_language_table().values()))


def find_language(query: str) -> Language:
    """Look up a code or an English name. Any other name is treated as a language with no ISO code."""
    key = _normalize_name(query)
    if not any(character.isalpha() for character in key):
        raise BuzzError(f"{query!r} is not a language. Give a code such as am, or a name such as Amharic.")
    if key.startswith("x-"):
        return Language(key, query.strip()[2:])
    if language := find_known_language(query):
        return language
    if re.fullmatch("[a-z]{2}", key):
        raise BuzzError(f"{query!r} is not an ISO 639-1 code. Give the language's three-letter code or its name.")
    nearest_match = process.extractOne(key, list(_load_language_table()), scorer=OSA.distance, score_cutoff=1)
    if nearest_match and len(key) >= _MIN_TYPO_LENGTH:
        raise BuzzError(
            f"Unknown language {query!r}. Did you mean {_load_language_table()[nearest_match[0]].name}? "
            f"If it is another language, with no ISO code, write x-{key}."
        )
    return Language(f"x-{key}", query.strip())


def find_known_language(query: str) -> Language | None:
    """Return the language that an ISO 639 code, a locale or an English name stands for, or None. Never raises."""
    key = _normalize_name(query)
    if language := _look_up_language(key):
        return language
    if " " in query.strip() or not re.fullmatch(r"[a-z]{2,3}(-\w+)+", key):
        return None
    primary_subtag, *subtags = key.split("-")
    if primary_subtag in ("zh", "zho") and _CANTONESE_SUBTAGS.intersection(subtags):
        return _load_language_table()["yue"]
    return _look_up_language(primary_subtag)


def resolve_language(query: str) -> Language:
    """Call `find_language` on a command's `language` argument, and log the result. An unknown name is a warning."""
    language = find_language(query)
    if not language.code.startswith("x-") or _normalize_name(query).startswith("x-"):
        log.info("Language: %s (%s).", language.name, language.code)
        return language
    names = ", ".join(f"{similar.name} ({similar.code})" for similar in find_similar_languages(query))
    hint = f" Similar names: {names}." if names else ""
    log.warning("%r is not a known language, and is treated as having no ISO code: %s.%s", query, language.code, hint)
    return language


def find_similar_languages(query: str) -> list[Language]:
    """Return a few languages whose names are spelled nearly as `query` is, or contain it as a word, best first."""
    import pycountry

    key = _normalize_name(query)
    registry_codes = _index_registry_names()
    # Ties go to the major languages, which have an ISO 639-1 code.
    major_codes = {entry.alpha_3 for entry in pycountry.languages if hasattr(entry, "alpha_2")}
    registry_names = sorted(registry_codes, key=lambda name: registry_codes[name] not in major_codes)
    paper_names = [_normalize_name(language.name) for language in list_paper_languages()]
    names = list(dict.fromkeys(paper_names + registry_names))
    matches = process.extract(key, names, scorer=OSA.normalized_similarity, score_cutoff=_MIN_NAME_SIMILARITY)
    similar_names = [name for name in names if f"-{key}-" in f"-{name}-"] + [name for name, _, _ in matches]
    languages = dict.fromkeys(filter(None, map(_look_up_language, similar_names)))
    return list(languages)[:_MAX_SIMILAR_LANGUAGES]


@cache
def _index_registry_names() -> dict[str, str]:
    """Map each name in ISO 639-3 to its code."""
    import pycountry

    codes: dict[str, str] = {}
    for entry in pycountry.languages:
        # Registry names carry remarks, as in "Swahili (macrolanguage)".
        codes.setdefault(_normalize_name(entry.name.split(" (")[0]), entry.alpha_3)
    return codes


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "-", name.strip().lower())


def _look_up_language(key: str) -> Language | None:
    if key in (table := _load_language_table()):
        return table[key]
    import pycountry  # Loading its 8,000 languages is slow.

    registry = pycountry.languages
    entry = registry.get(alpha_2=key) or registry.get(alpha_3=key) or registry.get(bibliographic=key)
    entry = entry or registry.get(alpha_3=_index_registry_names().get(key, ""))
    if entry is None:
        return None
    short_code = getattr(entry, "alpha_2", entry.alpha_3)
    paper_language = table.get(entry.alpha_3) or table.get(short_code)
    return paper_language or Language(entry.alpha_3, entry.name, None, (short_code,), own_token=short_code)


def list_accepted_codes(requested: str) -> list[str]:
    """Return the ISO 639-3 code of `requested`, then its macrolanguage or its varieties, but no sibling variety."""
    code = find_language(requested).code
    members = _load_macrolanguages()
    macrolanguages = [macrolanguage for macrolanguage in members if code in members[macrolanguage]]
    codes = [code, *macrolanguages, *members.get(code, ())]
    for macrolanguage in macrolanguages:
        # find_language maps some macrolanguages to their main variety, such as sw and swa to swh.
        if _is_macrolanguage_code(requested, macrolanguage):
            codes += members[macrolanguage]
    return list(dict.fromkeys(codes))


def _is_macrolanguage_code(requested: str, macrolanguage: str) -> bool:
    import pycountry  # Loading its 8,000 languages is slow.

    primary_subtag = re.split("[-_]", requested.strip().lower())[0]
    return primary_subtag in (macrolanguage, getattr(pycountry.languages.get(alpha_3=macrolanguage), "alpha_2", None))


@cache
def _load_macrolanguages() -> dict[str, list[str]]:
    """Return the active members of each ISO 639-3 macrolanguage."""
    lines = files("buzzasr.text").joinpath("macrolanguages.tsv").read_text("utf-8").splitlines()
    return {row["macrolanguage"]: row["members"].split() for row in csv.DictReader(lines, delimiter="\t")}
