"""The definition of a study: its options, its runs and the rows of its results."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaximpute.custom_methods import compute_package_digest, compute_source_digest
from jaximpute.network import default_size
from jaximpute.registry import Size
from jaximpute.training.fingerprint import compute_fingerprint
from jaximpute.training.hyperparameters import Design
from jaximpute.training.task import PyTree

# The number of hexadecimal digits of a digest in the name of a file or directory.
DIGEST_LENGTH = 10


class Preset(enum.StrEnum):
    """The compute budget of a study: seconds, minutes, or the paper's full protocol."""

    SMOKE = "smoke"
    QUICK = "quick"
    PAPER = "paper"


@dataclasses.dataclass(frozen=True)
class StudyOptions:
    """The user's options for a study.

    Attributes:
      preset: The compute budget.
      methods: The methods to run.
      parts: The parts of the study to run.
      seeds: The training seeds.
      data_dir: The directory of the public data sets, or None for the default.
      simulated: Whether to use generated data in place of the public data sets.
      output_directory: The directory for results, figures, cached runs and checkpoints.
      hyperparameters: The values of ``--set``.
      named_methods: The methods that the user listed by name, not by default or through ``all``.
    """

    preset: Preset
    methods: tuple[str, ...]
    parts: tuple[str, ...]
    seeds: tuple[int, ...]
    data_dir: Path | None
    simulated: bool
    output_directory: Path
    hyperparameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    named_methods: tuple[str, ...] = ()

    @property
    def is_smoke(self) -> bool:
        """Whether the preset is ``smoke``."""
        return self.preset is Preset.SMOKE

    @property
    def size(self) -> Size:
        """The size of the networks."""
        if self.preset is Preset.QUICK:
            return default_size()
        return "small" if self.is_smoke else "large"

    def format_title(self, text: str) -> str:
        """Append the preset to a table's or figure's title, and a notice if data is simulated."""
        if self.simulated:
            return f"{text} ({self.preset}, SIMULATED DATA)"
        return f"{text} ({self.preset})"

    def apply_hyperparameters(self, design: Design) -> Design:
        """Apply the hyperparameters that `design` has. The others may belong to other networks."""
        if not self.hyperparameters:
            return design
        valid_names = design.list_hyperparameters()
        applicable = {
            name: value for name, value in self.hyperparameters.items() if name in valid_names
        }
        return design.apply_hyperparameters(applicable)

    def get_training_arguments(self, method: str) -> dict[str, Any]:
        """Return the training loop's keyword arguments for `method`.

        Only the ``paper`` preset runs long enough to need checkpoints.
        """
        checkpoint_directory = None
        if self.preset is Preset.PAPER:
            digest = compute_fingerprint((compute_library_digest(), compute_source_digest(method)))
            checkpoint_directory = self.output_directory / "checkpoints" / digest[:DIGEST_LENGTH]
        return {"progress": method, "checkpoints": checkpoint_directory}


class ResultRow(NamedTuple):
    """One row of ``results.csv``, without the study's name."""

    method: str
    setting: str
    seed: int
    metric: str
    value: float


class Run(NamedTuple):
    """A unit of a study whose results are cached for each seed.

    The cache key covers `inputs`, the preset, the hyperparameters, the backend and the code.

    Attributes:
      name: The prefix of the cache files.
      inputs: The data that `compute_rows` reads.
      compute_rows: Maps seeds to their results. It may train the seeds together.
      create_design: Returns the design of the run's network, or is None if the run has none. It
        lets the runner validate hyperparameters before any training.
      method: The method that the run fits. A custom method's code is part of the cache key.
    """

    name: str
    inputs: PyTree
    compute_rows: Callable[[Sequence[int]], Iterable[ResultRow]]
    create_design: Callable[[], Design] | None = None
    method: str = ""


@dataclasses.dataclass(frozen=True)
class Study:
    """An experiment that compares methods.

    Attributes:
      name: The value of the ``experiment`` column, and the default output directory's name.
      methods: The built-in methods. The ``paper`` preset runs all of them.
      parts: The values that ``--parts`` accepts. The ``paper`` preset runs all of them.
      create_runs: Yields the runs for the given options.
      write_report: Prints the tables and saves the figures for the results.
      quick_methods: The default methods of the other presets. Empty means all.
      quick_parts: The default parts of the other presets. Empty means all.
      subparts: Single settings within `parts`, which ``--parts`` also accepts.
      method_suffix: A suffix that selects a variant of a method. It is not part of a custom
        method's import path.
    """

    name: str
    methods: Sequence[str]
    parts: Sequence[str]
    create_runs: Callable[[StudyOptions], Iterable[Run]]
    write_report: Callable[[StudyOptions, pd.DataFrame], None]
    quick_methods: Sequence[str] = ()
    quick_parts: Sequence[str] = ()
    subparts: Sequence[str] = ()
    method_suffix: str = ""


@functools.cache
def compute_library_digest() -> str:
    """Return the digest of jaximpute's source, which keys cached results and checkpoints."""
    return compute_package_digest("jaximpute")
