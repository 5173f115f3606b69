"""Fitting a memory-mapped array that exceeds the size limit of a table.

The encoding, the scaling and the classical methods are fitted to a sample. The network streams the
whole array.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaximpute.errors import DataError
from jaximpute.lazy_arrays import LazyArray, is_memory_mapped
from jaximpute.panel import Panel
from jaximpute.panel_sampling import Segments, select_segments
from jaximpute.tables.encoding import Encoding
from jaximpute.tables.limits import MAX_CELLS
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.parsing.numbers import parse_numbers
from jaximpute.tables.scaling import Scaling

_FIT_NETWORKS_HINT = (
    "Standardise it, and pass Panel.from_samples(array, times, labels) to "
    "jaximpute.network.fit_networks."
)


def is_large_mapped_array(data: object) -> bool:
    """Return whether `data` is a memory-mapped series array with too many cells for a table."""
    if not isinstance(data, np.ndarray) or np.ma.isMaskedArray(data):
        return False
    return is_memory_mapped(data) and 1 <= data.ndim <= 3 and data.size > MAX_CELLS


class MappedSample(NamedTuple):
    """A memory-mapped array and a sample of it.

    Attributes:
      panel: The whole array, without a copy.
      segments: The sampled row ranges, which have equal lengths.
      parse_options: The codes for missing values.
    """

    panel: Panel
    segments: Segments
    parse_options: ParseOptions

    @classmethod
    def from_array(
        cls, array: np.ndarray, parse_options: ParseOptions, task: str | None
    ) -> MappedSample:
        """Select a sample of `array`, which is shaped (T,), (T, F) or (N, T, F).

        Raises:
          DataError: If `task` is not None.
        """
        if task is not None:
            raise DataError(
                f"Imputer cannot learn task={task!r} from an array of {array.size:,} cells. "
                f"{_FIT_NETWORKS_HINT}"
            )
        panel = Panel.from_samples(array[:, None] if array.ndim == 1 else array)
        starts, lengths = select_segments(panel)
        is_full_length = lengths == lengths.max()
        segments = Segments(starts[is_full_length], lengths[is_full_length])
        return cls(panel, segments, parse_options)

    def read_values(self) -> Float[np.ndarray, "segments time variables"]:
        """Load the sampled segments into memory."""
        return self.panel.values[self.segments.rows.reshape(len(self.segments.starts), -1)]

    def extend_sample(
        self, table: ParsedTable, encoding: Encoding, scaling: Scaling, sample: Panel
    ) -> Panel:
        """Return the whole array as a standardised panel whose cells are computed when read.

        Args:
          table: The parsed result of `read_values`.
          encoding, scaling: Fitted to `table`.
          sample: The standardised `table` without its held-out observations. It replaces the
            sampled rows of the array, so the network is never trained on a held-out observation.

        Returns:
          The panel.

        Raises:
          DataError: If a column of the array was inferred to hold the times.
        """
        if table.schema.time:
            raise DataError(
                f"Column {table.schema.time[0]} holds times, which Imputer cannot stream. "
                f"{_FIT_NETWORKS_HINT}"
            )
        names = table.schema.variables
        values = _StandardisedValues(
            raw_values=self.panel.values,
            columns=tuple(table.columns.names.index(name) for name in names),
            parse_options=tuple(self.parse_options.select_column(name) for name in names),
            encoding=encoding,
            scaling=scaling,
            sample_rows=self.segments.rows,
            sample_values=sample.values,
        )
        return dataclasses.replace(self.panel, values=values)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, eq=False)
class _StandardisedValues(LazyArray):
    """The standardised channels of `raw_values`, with each cell computed independently.

    Without its neighbours, every outlier becomes NaN even if it is not isolated, and a cumulative
    column keeps its resets.

    Attributes:
      columns: For each variable of `encoding`, its column index in `raw_values`.
      parse_options: For each variable, its codes for missing values.
      sample_rows, sample_values: Ascending row indices, and the values that replace those rows.
    """

    raw_values: Float[np.ndarray, "rows columns"]
    columns: tuple[int, ...]
    parse_options: tuple[ParseOptions, ...]
    encoding: Encoding
    scaling: Scaling
    sample_rows: Int[np.ndarray, "sample_rows"]
    sample_values: Float[np.ndarray, "sample_rows channels"]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.raw_values), self.sample_values.shape[1]

    def gather(self, *indices: Int[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        """Return whole rows for one index array, or single cells for two."""
        broadcast_indices = np.broadcast_arrays(*indices)
        rows = broadcast_indices[0].ravel()
        sample_positions = np.searchsorted(self.sample_rows[:-1], rows)
        is_sampled = self.sample_rows[sample_positions] == rows
        sample_positions = sample_positions[is_sampled]
        if len(indices) == 1:
            values = self._compute_rows(rows)
            values[is_sampled] = self.sample_values[sample_positions]
        else:
            channels = broadcast_indices[1].ravel()
            values = self._compute_cells(rows, channels)
            values[is_sampled] = self.sample_values[sample_positions, channels[is_sampled]]
        return values.reshape(*broadcast_indices[0].shape, *values.shape[1:])

    def _compute_rows(self, rows: Int[np.ndarray, "rows"]) -> Float[np.ndarray, "rows channels"]:
        """Read and standardise all channels of `rows`."""
        values = np.empty((len(rows), self.shape[1]))
        if len(rows) == 0:
            return values
        raw_rows = self.raw_values[rows]
        for variable, column in enumerate(self.columns):
            channels = self.encoding.get_channels(variable)
            values[:, channels] = self._standardise(raw_rows[:, column], variable)
        return values

    def _compute_cells(
        self, rows: Int[np.ndarray, "cells"], channels: Int[np.ndarray, "cells"]
    ) -> Float[np.ndarray, "cells"]:
        """Read and standardise the cells (`rows`, `channels`)."""
        values = np.empty(len(rows))
        cells_by_variable = (
            pd.Series(channels).groupby(self.encoding.channel_columns[channels]).indices
        )
        for variable, cells in cells_by_variable.items():
            raw_cells = self.raw_values[rows[cells], np.array(self.columns[variable])]
            standardised = self._standardise(raw_cells, variable)
            channel_offsets = channels[cells] - self.encoding.first_channels[variable]
            values[cells] = standardised[np.arange(len(cells)), channel_offsets]
        return values

    def _standardise(
        self, raw_cells: Float[np.ndarray, "cells"], variable: int
    ) -> Float[np.ndarray, "cells channels"]:
        """Parse, encode and scale some cells of one variable."""
        parsed, _ = parse_numbers(pd.Series(raw_cells), self.parse_options[variable])
        cell_count = len(parsed)
        # With one subject per cell, no cell's encoding depends on another's.
        panel = Panel(parsed[:, None], np.zeros(cell_count), np.arange(cell_count + 1))
        channels = self.encoding.get_channels(variable)
        centred = self.encoding.kinds[variable].encode(panel) - self.scaling.center[channels]
        is_inlier = np.abs(centred) < self.scaling.outlier_threshold[channels]
        return np.where(is_inlier, centred, np.nan) / self.scaling.scale[channels]
