"""Exceptions for problems that the caller can fix. The commands print them without a traceback."""

import warnings


class JaximputeError(Exception):
    """The base class of every error that jaximpute raises deliberately."""


class OptionError(JaximputeError, ValueError):
    """An argument is invalid, or would have no effect."""


class DataError(JaximputeError, ValueError):
    """A table or data file is missing, corrupt or ambiguous."""


class TrainingError(JaximputeError, RuntimeError):
    """Training cannot continue."""


class SavedModelError(JaximputeError, ValueError):
    """A saved model cannot be read or written."""


class OutputError(JaximputeError, OSError):
    """A result cannot be written."""


class DataWarning(UserWarning):
    """The result is valid, but the data has a property that the user should check."""


def warn(message: str) -> None:
    """Issue a `DataWarning`.

    `stacklevel` assumes that the caller is a helper of a public method, so that the warning is
    attributed to the code that called that method.
    """
    warnings.warn(message, DataWarning, stacklevel=4)
