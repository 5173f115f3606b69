"""Process-wide set-up that the library leaves to commands: JAX's settings, logging and errors."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from jaximpute.cli_support import cache
from jaximpute.cli_support.flags import replace_options_with_flags
from jaximpute.errors import DataWarning, JaximputeError

# A setting with any other value was set by the user.
_JAX_DEFAULTS = {
    "jax_num_cpu_devices": -1,
    "jax_compilation_cache_dir": None,
    "jax_persistent_cache_min_compile_time_secs": 1,
}
_MAX_CPU_DEVICES = 8
# Orbax logs tracebacks to these for errors that it also raises.
_SUPPRESSED_LOGGERS = ("absl", "asyncio")
_OUT_OF_MEMORY_MESSAGE = (
    "There is not enough memory for this table. Split it, or save it as a directory of Parquet "
    "files, which jaximpute fill takes part by part."
)


def count_usable_cores() -> int:
    """Return the number of cores that this process may use, within any container's quota."""
    import joblib  # Deferred to keep `--help` fast.

    return joblib.cpu_count()


def tune_jax() -> None:
    """Configure JAX to use every core and a persistent compilation cache.

    The user's own settings take precedence. If JAX is not imported yet, the settings become
    environment variables, so that a run without a network never imports it.
    """
    cache.evict_entries()
    settings: dict[str, Any] = {"jax_persistent_cache_min_compile_time_secs": 0.2}
    compilation_directory = cache.create_compilation_directory()
    if compilation_directory is not None:
        settings["jax_compilation_cache_dir"] = str(compilation_directory)
    if "device_count" not in os.environ.get("XLA_FLAGS", ""):
        # Small models train faster with one device per core than with threads in one device.
        settings["jax_num_cpu_devices"] = min(count_usable_cores(), _MAX_CPU_DEVICES)

    jax = sys.modules.get("jax")
    for name, value in settings.items():
        if jax is None:
            os.environ.setdefault(name.upper(), str(value))
        elif jax.config.values[name] == _JAX_DEFAULTS[name]:
            # The update fails if the backend is already initialised, as in a notebook.
            with contextlib.suppress(RuntimeError):
                jax.config.update(name, value)


@contextlib.contextmanager
def print_logs(topic: str, stream: TextIO) -> Iterator[None]:
    """Print the records of the logger ``jaximpute.<topic>`` to `stream`, from level INFO."""
    logger = logging.getLogger(f"jaximpute.{topic}")
    handler = logging.StreamHandler(stream)
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@contextlib.contextmanager
def report_errors_and_warnings() -> Iterator[None]:
    """Print each `DataWarning`, `JaximputeError` and `OSError` as a message without a traceback.

    Raises:
      SystemExit: With status 1, in place of these errors and of `MemoryError`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape the column names that the terminal cannot encode, as standard error does.
        sys.stdout.reconfigure(errors="backslashreplace")
    with _format_warnings(), print_logs("advice", sys.stderr), _filter_library_logs():
        try:
            yield
        except (JaximputeError, OSError) as error:
            print(replace_options_with_flags(f"Error: {error}"), file=sys.stderr)
            raise SystemExit(1) from None
        except MemoryError:
            print(f"Error: {_OUT_OF_MEMORY_MESSAGE}", file=sys.stderr)
            raise SystemExit(1) from None


@contextlib.contextmanager
def _format_warnings() -> Iterator[None]:
    """Print a `DataWarning` without its source location, and handle JAX's cache warnings."""
    show_default_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if issubclass(category, DataWarning):
            print(replace_options_with_flags(f"Warning: {message}"), file=sys.stderr)
        elif not cache.handle_cache_warning(str(message)):
            show_default_warning(message, category, *location)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", cache.JAX_CACHE_WARNING.pattern)
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def _filter_library_logs() -> Iterator[None]:
    """Print logged warnings as Python does by default, except those of `_SUPPRESSED_LOGGERS`."""
    handler = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    handler.addFilter(lambda record: record.name not in _SUPPRESSED_LOGGERS)
    root_logger = logging.getLogger()
    if not root_logger.handlers:
        root_logger.addHandler(handler)
    try:
        yield
    finally:
        root_logger.removeHandler(handler)
