"""The result of imputing one table: fills, intervals, samples and counts, in the table's units."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute import gap_statistics
from jaximpute.calibration.conformal import (
    MIN_CALIBRATION_GAPS,
    check_level,
    compute_critical_value,
)
from jaximpute.errors import DataError, warn
from jaximpute.panel import Panel
from jaximpute.series.constraints.projection import Projector
from jaximpute.series.constraints.relations import Constraints
from jaximpute.series.decoding import ChannelColumns, Decoder
from jaximpute.series.diagnostics import reasons
from jaximpute.series.diagnostics.gap_rules import GapRules, find_unsupported_cells
from jaximpute.series.diagnostics.jumps import Jumps, find_jumps
from jaximpute.series.diagnostics.reasons import CellMask, GapReason
from jaximpute.series.ensemble import Ensemble
from jaximpute.series.ensemble_estimates import EnsembleEstimates
from jaximpute.series.sampling import sample_cells
from jaximpute.series.shift_validation import validate_shifted_variables
from jaximpute.tables.encoding import Encoding, Table
from jaximpute.tables.from_panel import from_panel
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.reshape.base import FilledTable
from jaximpute.tables.scaling import Scaling

NO_INTERVAL_REASON = (
    f"too little data to calibrate intervals, which takes {MIN_CALIBRATION_GAPS} held-out gaps"
)
UNSUPPORTED_REASON = (
    "lie further from any reading than twice the time that their column was read for"
)

# A pair (low, high) for all columns, or such pairs by column. None is no limit.
Bounds = Sequence[float | None] | Mapping[Hashable, Sequence[float | None]] | None


class TransformOptions(NamedTuple):
    """The options of `Imputer` that apply after fitting."""

    bounds: Bounds
    max_gap: int | None
    extrapolate: bool
    unsupported: str
    constraints: bool


@dataclasses.dataclass(frozen=True, eq=False)
class ImputationResult:
    """An ensemble applied to one table. Its methods share the lazily computed `estimates`.

    Attributes:
      estimates: The estimates of the standardised channels. All other outputs are by column.
      limits: The range to which each column's fills are clipped.
      filled_mask: The cells that get a fill.
      unfilled_masks: The missing cells that get none, by the first reason that applies.
      forced_masks: The cells that are filled only because of ``unsupported="fill"``.
      jumps: The filled cells that take the value of an end of their gap, in place of an estimate.
      constraints: Those that are enforced.
      spike_counts: The number of observations in each column that are output but not used.
    """

    table: ParsedTable
    encoding: Encoding
    scaling: Scaling
    options: TransformOptions
    estimates: EnsembleEstimates
    limits: Float[np.ndarray, "2 columns"]
    filled_mask: Bool[np.ndarray, "rows columns"]
    unfilled_masks: dict[GapReason, CellMask]
    forced_masks: dict[GapReason, CellMask]
    jumps: Jumps
    constraints: Constraints
    spike_counts: Int[np.ndarray, "columns"]

    @classmethod
    def from_table(
        cls,
        table: ParsedTable,
        encoding: Encoding,
        scaling: Scaling,
        ensemble: Ensemble,
        gap_rules: GapRules | None,
        constraints: Constraints,
        options: TransformOptions,
    ) -> ImputationResult:
        """Standardise `table` and select the cells to fill. Warn of any change of units."""
        channels = encoding.encode(table.panel)
        value_range = encoding.get_identity_range(table.panel)
        is_shifted = scaling.find_shifted_variables(channels.values, value_range)
        # Against the fitted range, every observation of a shifted column would be a spike.
        spike_scaling = scaling._replace(
            outlier_threshold=np.where(is_shifted, np.inf, scaling.outlier_threshold)
        )
        panel, channel_spike_counts = spike_scaling.standardise_in_place(channels, value_range)
        validation = validate_shifted_variables(ensemble, scaling, panel, is_shifted)
        validation.warn_of_other_units(
            [table.schema.variables[index] for index in encoding.channel_columns]
        )

        filled_mask, unfilled_masks = _split_cells(
            table.target_mask, _find_exclusions(table.panel, ensemble, options)
        )
        supported_mask, unsupported_masks = _split_cells(
            filled_mask, find_unsupported_cells(table, encoding, gap_rules)
        )
        forced_masks = {}
        if options.unsupported == "fill":
            forced_masks = unsupported_masks
        else:
            filled_mask = supported_mask
            unfilled_masks |= unsupported_masks

        jumps = Jumps.create_empty()
        # A causal method must not read the observation after a gap.
        if gap_rules is not None and not ensemble.candidates[-1].is_causal:
            jumps = find_jumps(table.panel, encoding, panel, gap_rules.change_scales)
            jumps = jumps.select(supported_mask[jumps.row, jumps.column])

        estimates = EnsembleEstimates(
            ensemble,
            panel,
            target_mask=filled_mask[:, encoding.channel_columns],
            is_shifted=is_shifted,
            is_rejected=validation.is_rejected,
            change_ratios=validation.change_ratios,
            outlier_threshold=scaling.outlier_threshold / scaling.scale,
            fitted_range=scaling.standardised_range,
        )
        return cls(
            table=table,
            encoding=encoding,
            scaling=scaling,
            options=options,
            estimates=estimates,
            limits=encoding.get_limits(table.panel, table.schema.variables, options.bounds),
            filled_mask=filled_mask,
            unfilled_masks=unfilled_masks,
            forced_masks=forced_masks,
            jumps=jumps,
            constraints=constraints if options.constraints else Constraints(),
            spike_counts=channel_spike_counts[encoding.first_channels],
        )

    @property
    def ensemble(self) -> Ensemble:
        """The fitted ensemble."""
        return self.estimates.ensemble

    @functools.cached_property
    def cell_indices(self) -> Int[np.ndarray, "filled"]:
        """For each filled cell in row-major order, its first channel's index in `estimates`."""
        gaps = self.estimates.gaps
        indices = np.flatnonzero(np.isin(gaps.variable, self.encoding.first_channels))
        columns = self.encoding.channel_columns[gaps.variable[indices]]
        flat_positions = gaps.row[indices] * len(self.encoding.first_channels) + columns
        return indices[np.argsort(flat_positions, kind="stable")]

    def compute_values(self) -> Table:
        """Return the table's observations, with the fills in the cells of `filled_mask`."""
        values = self._decoder.decode_values(self.estimates.dense_fill)
        self.jumps.write_fills(values, self.table.panel, self.limits)
        self._projector.project_values(values)
        return values

    def compute_intervals(self, level: float) -> list[Table]:
        """Return the lower and upper bounds of the central intervals with coverage `level`.

        An observation is its own bound. A cell without an interval is NaN, with a warning.

        Raises:
          OptionError: If `level` is out of range.
        """
        check_level(level)
        if not self._has_intervals:
            warn(f"No intervals: {NO_INTERVAL_REASON}.")
        self._warn_if_unsupported("interval")
        normal_scores = compute_critical_value(level) * np.array([[-1], [1]])
        lower, upper = self.estimates.transform_normal_scores(normal_scores)
        bounds = self._decoder.decode_intervals(
            self.estimates.dense_fill, self._scatter_quantile(lower), self._scatter_quantile(upper)
        )
        self.jumps.write_intervals(bounds, self.table.panel, self.limits)
        if self.constraints.relations:
            self._projector.project_intervals(bounds, self.compute_values())
        return bounds

    def sample_values(self, count: int, seed: int) -> Iterator[Table]:
        """Return an iterator over `count` joint samples, in the layout of `compute_values`.

        A cell without an interval is NaN.

        Raises:
          DataError: If the ensemble is not calibrated.
        """
        if not self._has_intervals:
            raise DataError(f"No draws can be made: there is {NO_INTERVAL_REASON}.")
        self._warn_if_unsupported("draw")
        samples = sample_cells(self.estimates, count, seed)
        draws = (self._decoder.decode_values(self._scatter_quantile(cells)) for cells in samples)
        rng = np.random.default_rng([seed % 2**32, 1])  # `sample_cells` has another stream.
        return (self._adjust_draw(values, rng) for values in draws)

    def write_values(self, values: Table) -> FilledTable:
        """Return the original table, with `values` written to the cells of `filled_mask`."""
        return from_panel(self.table, values, self.filled_mask)

    def compute_method_weights(self) -> pd.DataFrame:
        """Return each method's mean weight over the filled cells, with one row per column."""
        names = list(self.table.schema.variables)
        columns = self.encoding.channel_columns[self.estimates.gaps.variable]
        candidate_sums = [
            np.bincount(columns, weights, len(names)) for weights in self.estimates.weights
        ]
        method_sums = pd.DataFrame(self.ensemble.sum_by_method(np.array(candidate_sums)), names)
        return method_sums.div(method_sums.sum(axis=1), axis=0)

    def count_cells(self) -> pd.DataFrame:
        """Count the cells of each column.

        Returns:
          One row per column, with the numbers of cells that are `filled`, that are filled by
          extrapolation (`outside`), that remain missing (`left`), and that are `spikes`.
        """
        gaps = self.estimates.gaps
        extrapolated_channels = gaps.variable[gaps.is_extrapolated]
        channel_counts = np.bincount(
            extrapolated_channels, minlength=len(self.encoding.channel_columns)
        )
        filled_counts = self.filled_mask.sum(axis=0)
        counts = {
            "filled": filled_counts,
            "outside": channel_counts[self.encoding.first_channels],
            "left": self.table.target_mask.sum(axis=0) - filled_counts,
            "spikes": self.spike_counts,
        }
        return pd.DataFrame(counts, index=list(self.table.schema.variables))

    def list_special_gaps(self) -> pd.DataFrame:
        """Return the table that `Imputer.diagnose` documents."""
        masks = self.unfilled_masks | self.forced_masks | {GapReason.JUMP: self._get_jump_mask()}
        return reasons.list_gaps(self.table, masks)

    def describe_omissions(self) -> list[str]:
        """Return messages on spikes, jumps, and cells left missing although no option asked so."""
        messages = []
        if self.spike_counts.any():
            variables = self.table.schema.variables
            names = [variables[index] for index in np.flatnonzero(self.spike_counts)]
            messages.append(
                f"Kept {self.spike_counts.sum():,} spike(s), but did not fill from them, in: "
                f"{', '.join(names)}."
            )
        for reason, mask in self.unfilled_masks.items():
            if reason not in (GapReason.MAX_GAP, GapReason.EXTRAPOLATE):
                messages.append(reasons.describe_unfilled_cells(self.table, reason, mask))
        if len(self.jumps.row):
            messages.append(reasons.describe_jumps(self.table, self._get_jump_mask()))
        return messages

    def describe_requested_omissions(self) -> list[str]:
        """Return messages on the cells that `max_gap` and `extrapolate` left missing."""
        messages = []
        long_gap_count = np.count_nonzero(self.unfilled_masks.get(GapReason.MAX_GAP, False))
        if long_gap_count:
            messages.append(
                f"Left {long_gap_count:,} cells in gaps longer than max_gap={self.options.max_gap}."
            )
        extrapolated_count = np.count_nonzero(self.unfilled_masks.get(GapReason.EXTRAPOLATE, False))
        if extrapolated_count:
            messages.append(
                f"Left {extrapolated_count:,} cells in gaps before a column's first reading or "
                "after its last."
            )
        return messages

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.table.panel, self.encoding, self.scaling, self.limits, self.filled_mask)

    @functools.cached_property
    def _projector(self) -> Projector:
        return Projector(
            panel=self.table.panel,
            kinds=self.encoding.kinds,
            constraints=self.constraints,
            limits=self.limits,
            filled_mask=self.filled_mask,
            is_causal=self.ensemble.candidates[-1].is_causal,
        )

    @functools.cached_property
    def _is_certain(self) -> Bool[np.ndarray, "cells"]:
        """Whether each cell's channel was constant in the fit, and has that same value here."""
        has_other_values = (np.abs(self.estimates.panel.value_range) > 0).any(axis=0)
        return (self.scaling.is_constant & ~has_other_values)[self.estimates.gaps.variable]

    @property
    def _has_intervals(self) -> bool:
        return self.ensemble.is_calibrated or bool(self._is_certain.all())

    def _get_jump_mask(self) -> CellMask:
        mask = np.zeros_like(self.filled_mask)
        mask[self.jumps.row, self.jumps.column] = True
        return mask

    def _adjust_draw(self, values: Table, rng: np.random.Generator) -> Table:
        """Apply the jumps and the constraints to the drawn `values`, in place."""
        self.jumps.write_draw(values, self.table.panel, self.limits, rng)
        self._projector.project_values(values)
        return values

    def _warn_if_unsupported(self, output_name: str) -> None:
        """Warn if any filled cell lies beyond the ensemble's horizon."""
        is_unsupported = self.estimates.is_unsupported & ~self._is_certain
        count = np.count_nonzero(is_unsupported[self.cell_indices])
        if count:
            warn(f"{count:,} cells get no {output_name}: they {UNSUPPORTED_REASON}.")

    def _scatter_quantile(self, quantile: Float[np.ndarray, "cells"]) -> ChannelColumns:
        """Convert a per-cell `quantile` to channel columns.

        A channel that was constant in the fit has no calibration. It gets its fill if it is still
        constant, and otherwise NaN.
        """
        was_constant = self.scaling.is_constant[self.estimates.gaps.variable]
        quantile = np.where(was_constant, np.nan, quantile)
        quantile = np.where(self._is_certain, self.estimates.fill, quantile)
        return self.estimates.scatter_cells(quantile)


def _find_exclusions(
    panel: Panel, ensemble: Ensemble, options: TransformOptions
) -> Iterator[tuple[GapReason, CellMask]]:
    """Yield each reason for which `options` or the method leave cells missing, with their mask."""
    if options.max_gap is not None:
        yield GapReason.MAX_GAP, gap_statistics.compute_gap_lengths(panel) > options.max_gap
    if not options.extrapolate:
        previous_rows, next_rows = panel.neighbours
        yield GapReason.EXTRAPOLATE, (previous_rows < 0) | (next_rows < 0)
    if not ensemble.can_fill_leading_gaps:
        previous_rows, next_rows = panel.neighbours
        yield GapReason.LEADING_GAP, (previous_rows < 0) & (next_rows >= 0)


def _split_cells(
    cells: CellMask, exclusions: Iterable[tuple[GapReason, CellMask]]
) -> tuple[CellMask, dict[GapReason, CellMask]]:
    """Return the `cells` that no exclusion covers, and the others by the first one that does."""
    masks = {}
    for reason, is_excluded in exclusions:
        mask = cells & is_excluded
        if mask.any():
            masks[reason] = mask
            cells = cells & ~mask
    return cells, masks
