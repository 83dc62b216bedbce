"""The `tune` command as a function: the Bayesian hyperparameter search of the paper's appendix B."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from buzzasr.corpus.options import MAX_LOST_PERCENT, ReadOptions
from buzzasr.errors import BuzzError, DivergenceError
from buzzasr.models.device import Hardware
from buzzasr.storage.identity import compute_digest, list_changes, require_no_changes
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.storage.schemas import ErrorRateName, Settings, Summary
from buzzasr.text.languages import find_language
from buzzasr.training.config import get_error_rate_name, parse_overrides
from buzzasr.training.recipes import compute_width_factor
from buzzasr.training.train import train
from buzzasr.utils.extras import require_extra
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import StrPath, lock_directory, read_json, remove_path, to_list
from buzzasr.utils.logging import log
from buzzasr.utils.outputs import find_unused_path

if TYPE_CHECKING:
    import optuna

_DEFAULT_SETTINGS = {"epochs": 12, "patience": 3, "select_by": "wer"}
_MIN_LEARNING_RATE = 1e-5
_MAX_LEARNING_RATE = 8e-5
# The range of learning rates is scaled by 1 for large models, and by this for whisper-tiny.
_TINY_LR_SCALE = 5
_CATEGORICAL_CHOICES: dict[str, list[str | float]] = {
    # Micro-batches of 2 utterances, with 16, 24 or 32 gradient accumulation steps.
    "batch_utterances": [32, 48, 64],
    "schedule": ["linear", "cosine", "exponential"],
    "decay": [0.9, 0.95, 0.99],
    "warmup_steps": [100, 150],
}
_RANDOM_TRIAL_COUNT = 3
_UNPRUNED_TRIAL_COUNT = 2


@dataclass(frozen=True)
class Trial:
    run: str
    """The run directory."""
    state: str
    """`complete` or `pruned`."""
    score: float | None
    settings: Settings


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`. The field names are the keys of its --json output."""

    measure: ErrorRateName
    """The dev error rate that each trial's `score` is."""
    best: Trial
    trials: list[Trial]
    command: str
    """The shell command that reproduces the best trial in a new directory."""


def tune(
    corpus: StrPath | Iterable[StrPath],
    *,
    language: str,
    out: StrPath,
    trials: int = 5,
    text: StrPath | Iterable[StrPath] = (),
    base: StrPath | None = None,
    recipe: str = "simple",
    faithful: bool = False,
    minutes: float | None = None,
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
    max_lost: float = MAX_LOST_PERCENT,
    **read_options: Unpack[ReadOptions],
) -> Tuning:
    """Run trials until the study in the directory `out` has `trials` of them. Only the best keeps its weights.

    The values in `settings` are fixed, not searched. `minutes` limits each trial. The other keywords are `train`'s.
    """
    require_extra("sweep", "optuna")
    import optuna

    out = Path(out)
    corpora = to_list(corpus)
    text_paths = to_list(text)
    base = base or Hardware.detect(device).choose_default_base(recipe == "auto")
    fixed_settings = _DEFAULT_SETTINGS | parse_overrides(settings or {})
    measure = get_error_rate_name(str(fixed_settings["select_by"]))
    width = read_json(resolve_model_directory(base, weights=False) / "config.json").get("d_model", 384)
    lr_scale = _TINY_LR_SCALE ** compute_width_factor(width)
    language_code = find_language(language).code
    arguments = {"language": language_code, "recipe": recipe, "faithful": faithful, "minutes": minutes}
    file_names = [Path(path).name for path in (*corpora, *text_paths, base)]
    identity = ascii([*file_names, arguments, fixed_settings, read_options])
    train_model = partial(
        train,
        corpora,
        language=language_code,
        text=text_paths,
        base=base,
        recipe=recipe,
        faithful=faithful,
        minutes=minutes,
        device=device,
        max_lost=max_lost,
        cache=out / "cache",
        **read_options,
    )

    with lock_directory(out, "Another search is running"):
        study = _open_study(out, identity)
        finished_trials = _list_finished_trials(study, out)
        while len(finished_trials) < trials:
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIAL_COUNT, seed=len(study.trials))
            trial = study.ask()
            sampled_settings = _sample_settings(trial, fixed_settings, lr_scale)
            trial_number = len(finished_trials) + 1
            log.info("Trial %d of %d: %s", trial_number, trials, " ".join(_format_settings(sampled_settings)))
            run = _get_trial_directory(out, sampled_settings)
            train_trial = partial(train_model, out=run.path, settings=fixed_settings | sampled_settings)
            try:
                study.tell(trial, _run_trial(trial, run, train_trial, measure))
            except optuna.TrialPruned, DivergenceError:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            finished_trials = _list_finished_trials(study, out)
            _keep_best_model(finished_trials)
        best_trial = _keep_best_model(finished_trials)
        if not best_trial:
            raise BuzzError("Every trial was pruned. Raise --trials, or give a lower decoder_rate with --set.")
        best_directory = find_unused_path(out, "best")
    options: dict[str, object] = {**arguments, "out": best_directory, "base": base, "device": device}
    options.update(max_lost=max_lost, **read_options)
    command = _format_train_command(corpora, text_paths, options, fixed_settings | best_trial.settings)
    return Tuning(measure, best_trial, finished_trials, command)


def _open_study(directory: Path, identity: str) -> optuna.Study:
    """Create or load the study, check that its `identity` is unchanged, and enqueue any interrupted trial again."""
    import optuna
    from optuna.trial import TrialState

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        storage=f"sqlite:///{(directory / 'study.db').absolute()}",
        study_name="tune",
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIAL_COUNT),
    )
    if _list_finished_trials(study, directory):
        key = "data, base model or configuration"
        changes = list_changes({key: study.user_attrs.get("asked")}, {key: identity}, digest_keys=[key])
        require_no_changes(changes, directory, "a search")
    study.set_user_attr("asked", identity)
    for interrupted_trial in study.get_trials(states=(TrialState.RUNNING,)):
        # The same settings give the same directory, so the run resumes.
        study.tell(interrupted_trial.number, state=TrialState.FAIL)
        study.enqueue_trial(interrupted_trial.params)
    return study


def _get_trial_directory(study_directory: Path, settings: Settings) -> RunDirectory:
    return RunDirectory(study_directory / f"trial-{compute_digest(sorted(settings.items()))[:8]}")


def _list_finished_trials(study: optuna.Study, directory: Path) -> list[Trial]:
    from optuna.trial import TrialState

    trials = []
    for trial in study.get_trials(states=(TrialState.COMPLETE, TrialState.PRUNED)):
        run = _get_trial_directory(directory, trial.params)
        trials.append(Trial(str(run.path), trial.state.name.lower(), trial.value, trial.params))
    return trials


def _sample_settings(trial: optuna.Trial, fixed_settings: Settings, lr_scale: float) -> Settings:
    ranges = {
        "decoder_rate": (lr_scale * _MIN_LEARNING_RATE, lr_scale * _MAX_LEARNING_RATE),
        "weight_decay": (1e-5, 1e-3),
    }
    settings: Settings = {}
    for name, (low, high) in ranges.items():
        if name not in fixed_settings:
            settings[name] = trial.suggest_float(name, low, high, log=True)
    for name, choices in _CATEGORICAL_CHOICES.items():
        if name not in fixed_settings:
            settings[name] = trial.suggest_categorical(name, choices)
    return settings


def _run_trial(
    trial: optuna.Trial, run: RunDirectory, train_trial: Callable[..., Summary], measure: ErrorRateName
) -> float:
    """Return the run's final dev error rate. Raises `TrialPruned` if the pruner stops it at a validation."""
    import optuna

    validation_indices = count()

    def report_scores(scores: dict[str, float]) -> None:
        trial.report(scores[measure], next(validation_indices))
        if trial.should_prune():
            raise optuna.TrialPruned

    # The sampler can repeat the settings of a finished trial, whose weights may have been removed.
    summary = run.read_summary() if run.summary_path.is_file() else train_trial(on_score=report_scores)
    return summary.scores["after"][measure]


def _keep_best_model(trials: list[Trial]) -> Trial | None:
    """Return the complete trial with the lowest score, and delete the weights of all others."""
    complete_trials = [trial for trial in trials if trial.state == "complete"]
    best_trial = min(complete_trials, key=lambda trial: trial.score or 0, default=None)
    for trial in trials:
        if not best_trial or trial.run != best_trial.run:
            run = RunDirectory(Path(trial.run))
            for path in (*run.model_directories, run.checkpoint_directory):
                remove_path(path)
    return best_trial


def _format_settings(settings: Settings) -> list[str]:
    return [f"{name}={value}" for name, value in settings.items()]


def _format_train_command(
    corpora: Sequence[StrPath], text_paths: Sequence[StrPath], options: Mapping[str, object], settings: Settings
) -> str:
    """Return a shell command. `options` are keywords of `train` whose command-line option has the same name."""
    arguments = ["buzzasr", "train", *map(str, corpora)]
    for name, value in options.items():
        option = f"--{name.replace('_', '-')}"
        if value is True:
            arguments.append(option)
        elif isinstance(value, list | tuple):
            arguments += [argument for item in value for argument in (option, str(item))]
        elif value is not None and value is not False:
            arguments += [option, str(value)]
    if text_paths:
        arguments += ["--text", *map(str, text_paths)]
    return shlex.join([*arguments, "--set", *_format_settings(settings)])
