"""Command-line parsing that drops no repeated value, and expands wildcards where the shell does not."""

import copy
import glob
import os
from collections import Counter
from pathlib import Path
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

from buzzasr.errors import BuzzError

SHELL_EXPANDS_WILDCARDS = os.name != "nt"


class StrictCommand(TyperCommand):
    """A command that rejects conflicting values of an option, and expands wildcards on Windows."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._reject_conflicting_values(ctx, args)
        extra_arguments = super().parse_args(ctx, args)
        if not SHELL_EXPANDS_WILDCARDS:
            self._expand_path_parameters(ctx.params)
        return extra_arguments

    def _reject_conflicting_values(self, context: Any, arguments: list[str]) -> None:
        """Typer keeps only the last value of a single-valued option, so parse once with every option repeatable."""
        probe = copy.copy(self)
        probe.params = [copy.copy(parameter) for parameter in self.params]
        options = [option for option in probe.params if isinstance(option, TyperOption) and not option.multiple]
        for option in options:
            option.multiple = True
        values_by_name, _, _ = probe.make_parser(context).parse_args(list(arguments))
        for option in options:
            # The values are omitted from the message, because one may be a secret.
            if len(set(values_by_name.get(option.name or "", ()))) > 1:
                raise BuzzError(f"{option.opts[0]} takes one value, and was given different ones. Give it once.")
        setting_counts = Counter(setting.partition("=")[0] for setting in set(values_by_name.get("settings", ())))
        for key, count in setting_counts.items():
            if count > 1:
                raise BuzzError(f"--set gives {key} different values. Give it once.")

    def _expand_path_parameters(self, values_by_name: dict[str, Any]) -> None:
        """Typer's own expansion covers every argument, so would also rewrite tier and sweep patterns."""
        for parameter in self.params:
            name = parameter.name or ""
            value = values_by_name.get(name)
            is_argument = isinstance(parameter, TyperArgument)
            if value and isinstance(value, tuple | list):
                if is_argument or isinstance(value[0], Path) or parameter.metavar == "MODEL...":
                    values_by_name[name] = [path for pattern in value for path in _expand_wildcards(pattern)]
            elif value and is_argument:
                matches = _expand_wildcards(value)
                if len(matches) > 1:
                    raise BuzzError(
                        f"{value} matches {len(matches)} paths, and {parameter.metavar} takes one. Give that path."
                    )
                values_by_name[name] = matches[0]


def _expand_wildcards[PathType: (str, Path)](pattern: PathType) -> list[PathType]:
    """Only `*` and `?` are wildcards: Windows allows `[` in file names. A pattern without a match stays as it is."""
    text = os.fspath(pattern)
    matches = glob.glob(text.replace("[", "[[]"), recursive=True) if "*" in text or "?" in text else []
    return [type(pattern)(match) for match in sorted(matches)] or [pattern]
