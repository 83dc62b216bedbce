"""The exceptions that are reported to users without a traceback."""


class BuzzError(Exception):
    """An error in the input or the environment. The message names the cause and the remedy."""


class UnsupportedLanguageError(BuzzError):
    """The model does not support the requested language."""


class OutputExistsError(BuzzError):
    """Writing an output would replace a file or directory, and `overwrite` is false."""


class DivergenceError(BuzzError):
    """The loss of a run is no longer finite."""
