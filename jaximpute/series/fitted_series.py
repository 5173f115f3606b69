"""The fitted state of an `Imputer`, and the function that fits it to a parsed table."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaximpute.errors import OptionError
from jaximpute.panel import Panel
from jaximpute.registry import FitOptions
from jaximpute.series.constraints.relations import Constraints
from jaximpute.series.constraints.search import learn_constraints
from jaximpute.series.diagnostics.gap_rules import GapRules
from jaximpute.series.ensemble import Ensemble
from jaximpute.series.ensemble_fitting import fit_ensemble
from jaximpute.series.holdout import NEVER_HELD_OUT
from jaximpute.series.labels import LabelEncoder
from jaximpute.series.mapped_array import MappedSample
from jaximpute.series.report import build_report
from jaximpute.series.result import Bounds, ImputationResult, TransformOptions
from jaximpute.tables.encoding import Encoding
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.scaling import Scaling
from jaximpute.tables.schema import Schema

if TYPE_CHECKING:
    from jaximpute.network import Network


class FittedSeries(NamedTuple):
    """The fitted state of an `Imputer`.

    Attributes:
      columns: The names of the input's columns.
      encoding, scaling: The transforms from columns to standardised channels.
      label_encoder: None if the model has no task.
      report: The columns of `Imputer.report_`.
      has_column_names: Whether all of the input's column labels were strings.
      gap_rules: None for a model of format 1 or 2.
    """

    schema: Schema
    columns: tuple[str, ...]
    encoding: Encoding
    scaling: Scaling
    ensemble: Ensemble
    label_encoder: LabelEncoder | None
    report: dict[str, list[str | float]]
    has_column_names: bool
    gap_rules: GapRules | None
    constraints: Constraints

    @property
    def network(self) -> Network | None:
        """The fitted network, or None if none was trained."""
        return self.ensemble.network

    @property
    def network_name(self) -> str:
        """The method name of `network`, if that is not None."""
        return self.ensemble.candidates[-1].name

    def standardise(self, table: ParsedTable) -> Panel:
        """Return the standardised channels of `table`."""
        return self.scaling.standardise(self.encoding.encode(table.panel))

    def impute(self, table: ParsedTable, options: TransformOptions) -> ImputationResult:
        """Return the result for `table`, from which fills, intervals and samples are computed."""
        return ImputationResult.from_table(
            table,
            self.encoding,
            self.scaling,
            self.ensemble,
            self.gap_rules,
            self.constraints,
            options,
        )


def fit_table(
    table: ParsedTable,
    encoding: Encoding,
    options: FitOptions,
    bounds: Bounds = None,
    task: str | None = None,
    y: Any = None,
    previous: FittedSeries | None = None,
    mapped: MappedSample | None = None,
    constraints: bool = True,
) -> FittedSeries:
    """Fit an ensemble to the observations in `table.panel`, and report its held-out error.

    Args:
      table: The data. Its panel may hide observations that its frame has.
      encoding: The kind of each column.
      options: The method and its training options.
      bounds, task, y, constraints: As for `Imputer`.
      previous: A model whose network is fine-tuned. Its columns, scaling and label encoder are
        reused.
      mapped: The larger array of which `table` is a sample. The network is trained on all of it.

    Returns:
      The fitted state.

    Raises:
      OptionError: If an option is invalid, or `task` differs from that of `previous`.
      DataError: If `y` does not give one valid label per subject.
    """
    channels = encoding.encode(table.panel)
    scaling = previous.scaling if previous else Scaling.fit_panel(channels, encoding.is_identity)
    if mapped is not None:
        extend_sample = functools.partial(mapped.extend_sample, table, encoding, scaling)
        options = dataclasses.replace(options, independent=True, extend_sample=extend_sample)

    limits = _standardise_limits(table, encoding, scaling, bounds)
    # All channels of a column are held out together with its first one.
    is_predictor = np.isin(table.schema.variables, table.schema.predictors)
    mask_sources = np.where(is_predictor, NEVER_HELD_OUT, encoding.first_channels)[
        encoding.channel_columns
    ]
    label_encoder, labels = _encode_labels(task, y, table, previous)
    standardised, _ = scaling.standardise_in_place(channels, channels.value_range)
    panel = dataclasses.replace(standardised, labels=labels)

    ensemble, held_out_fills = fit_ensemble(
        panel,
        limits,
        mask_sources,
        options,
        label_output_count=label_encoder.output_count if label_encoder else 0,
        warm_start=previous.ensemble.candidates[-1] if previous else None,
        is_ordinal=encoding.is_ordinal,
    )
    report_frame = build_report(table, panel, encoding, scaling, ensemble, held_out_fills)
    report = report_frame.reset_index().to_dict("list")
    gap_rules = GapRules.fit(table, encoding)
    learnt_constraints = learn_constraints(table, encoding) if constraints else Constraints()
    if previous is not None:
        return previous._replace(
            ensemble=ensemble, report=report, gap_rules=gap_rules, constraints=learnt_constraints
        )

    columns = table.layout.source
    return FittedSeries(
        schema=table.schema,
        columns=tuple(columns.names),
        encoding=encoding,
        scaling=scaling,
        ensemble=ensemble,
        label_encoder=label_encoder,
        report=report,
        has_column_names=all(isinstance(label, str) for label in columns.frame.columns),
        gap_rules=gap_rules,
        constraints=learnt_constraints,
    )


def _standardise_limits(
    table: ParsedTable, encoding: Encoding, scaling: Scaling, bounds: Bounds
) -> Float[np.ndarray, "2 channels"]:
    """Return each channel's lower and upper limit on the standardised scale; 0 for a constant."""
    column_limits = encoding.get_limits(table.panel, table.schema.variables, bounds)
    unbounded = [[-np.inf], [np.inf]]
    limits = np.where(encoding.is_identity, column_limits[:, encoding.channel_columns], unbounded)
    limits = (limits - scaling.center) / scaling.scale
    limits[:, scaling.is_constant] = 0
    return limits


def _encode_labels(
    task: str | None, y: Any, table: ParsedTable, previous: FittedSeries | None
) -> tuple[LabelEncoder | None, Float[np.ndarray, "subjects"] | None]:
    """Return the label encoder and each subject's encoded label, or None twice without a task."""
    if previous is None:
        if not task:
            return None, None
        return LabelEncoder.fit(task, y, table.row_index)

    encoder = previous.label_encoder
    fitted_task = encoder.task if encoder else None
    if fitted_task != task:
        raise OptionError(f"warm_start cannot change the task from {fitted_task!r} to {task!r}.")
    if encoder is None:
        return None, None
    return encoder, encoder.encode(y, table.row_index)
