"""The table of `Imputer.report_`: each column's methods and its estimated error."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaximpute.panel import Panel
from jaximpute.series.ensemble import Ensemble
from jaximpute.series.ensemble_fitting import HeldOutFills
from jaximpute.series.error_estimates import MIN_SCORED_CELLS, ErrorEstimates
from jaximpute.series.result import NO_INTERVAL_REASON
from jaximpute.tables.encoding import Encoding
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.scaling import Scaling
from jaximpute.tables.summary import describe_stuck_sensors

# A smaller weight would be formatted as 0%.
_MIN_LISTED_WEIGHT = 0.005


def build_report(
    table: ParsedTable,
    panel: Panel,
    encoding: Encoding,
    scaling: Scaling,
    ensemble: Ensemble,
    held_out_fills: HeldOutFills,
) -> pd.DataFrame:
    """Build the report of a fit.

    Args:
      table: The fitted table.
      panel: Its standardised channels. A column is represented by its first channel.
      encoding, scaling: The transforms from `table` to `panel`.
      ensemble, held_out_fills: The results of `fit_ensemble`.

    Returns:
      One row per filled column, as `Imputer.report_` describes.
    """
    errors = _compute_errors(held_out_fills.ensemble_fill, held_out_fills, encoding, scaling)
    linear_errors = _compute_errors(held_out_fills.baseline_fill, held_out_fills, encoding, scaling)
    estimates = ErrorEstimates.from_errors(errors, linear_errors, held_out_fills.gaps, panel)
    candidate_weights = np.einsum("vk,vkc->cv", estimates.kind_fractions, ensemble.weights)
    method_weights = ensemble.sum_by_method(candidate_weights)
    # Standardising hides the spikes.
    spike_counts = (
        table.panel.observed.sum(axis=0) - panel.observed.sum(axis=0)[encoding.first_channels]
    )
    stuck_sensor_notes = describe_stuck_sensors(table, encoding)

    rows = []
    for column, channel in enumerate(encoding.first_channels):
        notes = _list_notes(
            table,
            ensemble,
            is_constant=bool(scaling.is_constant[encoding.get_channels(column)].all()),
            has_error_estimate=not np.isnan(estimates.mae[channel]),
            spike_count=spike_counts[column],
            stuck_sensor_note=stuck_sensor_notes[column],
        )
        channel_weights = {name: weights[channel] for name, weights in method_weights.items()}
        row = {
            "method": format_method_weights(channel_weights),
            "gaps": table.target_mask[:, column].sum(),
            "held_out": estimates.cell_counts[channel],
            "mae": estimates.mae[channel],
            "mae_error": estimates.standard_error[channel],
            "linear_mae": estimates.baseline_mae[channel],
            "spikes": spike_counts[column],
            "note": "; ".join(notes),
        }
        rows.append(row)
    report = pd.DataFrame(rows, index=pd.Index(table.schema.variables, name="column"))
    filled_columns = [
        name for name in table.present_variables if name not in table.schema.predictors
    ]
    return report.loc[filled_columns]


def format_method_weights(weights: Mapping[str, float]) -> str:
    """Format the methods that have weight, in descending order of it.

    >>> format_method_weights({"linear": 0.0, "cellnet": 0.3, "gaussian": 0.7})
    'gaussian 70%, cellnet 30%'
    >>> format_method_weights({"linear": 0.0, "kalman": 1.0})
    'kalman'
    """
    names = [name for name, weight in weights.items() if weight >= _MIN_LISTED_WEIGHT]
    if len(names) == 1:
        return names[0]
    names.sort(key=lambda name: -weights[name])
    return ", ".join(f"{name} {weights[name]:.0%}" for name in names)


def _list_notes(
    table: ParsedTable,
    ensemble: Ensemble,
    is_constant: bool,
    has_error_estimate: bool,
    spike_count: int,
    stuck_sensor_note: str,
) -> list[str]:
    """Return the notes on one column."""
    notes = []
    if is_constant:
        notes.append("constant")
    if not has_error_estimate:
        notes.append(f"too few readings to hold out {MIN_SCORED_CELLS} and measure the error")
    if not is_constant and not ensemble.is_calibrated:
        notes.append(NO_INTERVAL_REASON)
    if not is_constant and ensemble.pooling is not None:
        notes.append("subjects help each other")
    if spike_count:
        notes.append(f"{spike_count} spike(s) kept, but not used for filling")
    if stuck_sensor_note:
        notes.append(stuck_sensor_note)
    if table.absent_row_count and not table.row_index.is_added.any():
        notes.append(f"{table.absent_row_count:,} absent timestamps counted as elapsed time")
    return notes


def _compute_errors(
    fill: Float[np.ndarray, "cells"],
    held_out_fills: HeldOutFills,
    encoding: Encoding,
    scaling: Scaling,
) -> Float[np.ndarray, "cells"]:
    """Return the errors of `fill` in each column's units, at the cells of its first channel."""
    gaps = held_out_fills.gaps
    fill = scaling.restore(fill, gaps.variable)
    truth = scaling.restore(held_out_fills.truth, gaps.variable)
    errors = np.zeros(len(fill))
    for column, cells in encoding.group_cells_by_column(gaps).items():
        errors[cells[:, 0]] = encoding.kinds[column].compute_error(fill[cells], truth[cells])
    return errors
