"""A panel in device memory, and the extraction of one window with its context."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaximpute.layers.gaps import FAR
from jaximpute.panel import Panel
from jaximpute.training.batch import Batch, Context, Example
from jaximpute.training.hiding import Hiding, is_hidden_in_window, is_in_overhang

_MIN_PADDED_ROWS = 256


class Store(NamedTuple):
    """A `Panel` in float32, with the lookup tables that `cut` needs.

    The row axis is padded to a power of two, so that a new panel rarely causes a recompilation. In
    narrow arrays it is the last axis, because a TPU pads that axis to a multiple of 128.

    Attributes:
      row_count: The number of rows without padding.
      values: The data, with NaN for missing values.
      times: Each row's time in float32 and its rounding error. Together they resolve single steps
        in long series.
      subject_bounds: The first row of each row's subject, and the row after its last.
      labels: The label of each row's subject, or NaN.
      neighbours: `Panel.neighbours`, stacked, or a single row of -1 that applies to every row.
      lag_rows: The row one calendar period before and after each row, or -1.
      phases: Each row's position in each calendar period, from 0 to 1.

    Example:
      >>> store = Store.of(Panel.from_samples(np.zeros((2, 150, 3))))
      >>> int(store.row_count), store.values.shape, store.subject_bounds[:, 200].tolist()
      (300, (512, 3), [150, 300])
    """

    row_count: Int[Array, ""]
    values: Float[Array, "rows variables"]
    times: Float[Array, "2 rows"]
    subject_bounds: Int[Array, "2 rows"]
    labels: Float[Array, "rows"]
    neighbours: Int[Array, "2 #rows variables"]
    lag_rows: Int[Array, "lags rows"]
    phases: Float[Array, "cycles rows"]

    @classmethod
    def of(cls, panel: Panel, with_neighbours: bool = True) -> Store:
        """Convert `panel` to the device layout.

        Args:
          panel: The standardised data.
          with_neighbours: Whether to compute `neighbours`, which is most of the cost. False is
            valid only if every window contains an entire subject.

        Returns:
          A store of NumPy arrays, which the caller transfers to its devices.
        """
        row_count = len(panel.values)
        subjects = panel.subject_of_row
        subject_bounds = np.stack([panel.offsets[subjects], panel.offsets[subjects + 1]])
        elapsed_times = panel.times - panel.times[subject_bounds[0]]
        rounded_times = elapsed_times.astype(np.float32)
        labels = np.full(row_count, np.nan) if panel.labels is None else panel.labels[subjects]
        shifts = np.outer(panel.periods, [-1, 1]).ravel()
        lag_rows = np.array([panel.rows_at(shift) for shift in shifts], np.int32)
        if with_neighbours:
            neighbours = _pad_rows(np.stack(panel.neighbours), axis=1)
        else:
            neighbours = np.full((2, 1, panel.variable_count), -1, np.int32)
        return cls(
            row_count=np.int32(row_count),  # type: ignore[arg-type]
            values=_pad_rows(panel.values, axis=0),
            times=_pad_rows(np.stack([rounded_times, elapsed_times - rounded_times])),
            subject_bounds=_pad_rows(subject_bounds),
            labels=_pad_rows(labels),
            neighbours=neighbours,
            lag_rows=_pad_rows(lag_rows.reshape(len(shifts), row_count)),
            phases=_pad_rows(panel.times / np.array(panel.periods)[:, None] % 1),
        )

    def cut(self, start: Int[Array, ""], hiding: Hiding) -> Example:
        """Extract one window and its context, so that neither depends on a hidden cell.

        Args:
          start: The window's first row. Rows beyond the end of its subject become padding.
          hiding: The cells to hide. Their shape determines the window's length.

        Returns:
          The model's input and the hidden values, without a batch axis. Use `jax.vmap` for a batch.

        Example:
          >>> import jax
          >>> store = Store.of(Panel.from_samples(np.arange(10.0, 15.0).reshape(1, 5, 1)))
          >>> hiding = Hiding.nothing(3, 1)._replace(cells=np.array([[False], [True], [False]]))
          >>> example = jax.jit(Store.cut)(store, 1, hiding)
          >>> example.batch.values.ravel().tolist(), example.targets.ravel().tolist()
          ([11.0, 0.0, 13.0], [0.0, 12.0, 0.0])
          >>> example.batch.context.edge_values.ravel().tolist()
          [10.0, 14.0]
        """
        subject_start, subject_end = self.subject_bounds[:, start]
        unclipped_rows = start + jnp.arange(len(hiding.cells))
        valid = unclipped_rows < subject_end
        rows = jnp.minimum(unclipped_rows, subject_end - 1)
        values = self.values[rows]
        is_present = valid[:, None] & ~jnp.isnan(values)
        observed = is_present & ~hiding.cells
        hidden = is_present & hiding.cells

        edge_values, edge_times = self._gather_edges(start, subject_start, subject_end, hiding)
        context = Context(
            edge_values=edge_values,
            edge_times=edge_times,
            lagged=self._gather_lags(start, rows, hiding),
            phases=self.phases[:, rows].T,
        )
        label = self.labels[start]
        batch = Batch(
            values=jnp.where(observed, values, 0),
            observed=observed,
            valid=valid,
            times=self._compute_relative_times(start, rows),
            labels=jnp.nan_to_num(label),
            labelled=~jnp.isnan(label),
            context=context,
        )
        return Example(batch, targets=jnp.where(hidden, values, 0), hidden=hidden)

    def _compute_relative_times(
        self, start: Int[Array, ""], rows: Int[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        """Return the time of each of `rows` minus that of the row `start`."""
        rounded_times, rounding_errors = self.times
        rounded_differences = rounded_times[rows] - rounded_times[start]
        return rounded_differences + (rounding_errors[rows] - rounding_errors[start])

    def _gather_edges(
        self,
        start: Int[Array, ""],
        subject_start: Int[Array, ""],
        subject_end: Int[Array, ""],
        hiding: Hiding,
    ) -> tuple[Float[Array, "2 variables"], Float[Array, "2 variables"]]:
        """Return `Context.edge_values` and `Context.edge_times` for the window at `start`."""
        length, variable_count = hiding.cells.shape
        sides = jnp.arange(2)[:, None]
        directions = 2 * sides - 1
        variables = jnp.arange(variable_count)
        # These are the first and the last row of the window together with its overhang.
        boundary_rows = jnp.stack(
            [start - hiding.overhang[0], start + length - 1 + hiding.overhang[1]]
        )
        adjacent_rows = boundary_rows + directions
        clipped_rows = jnp.clip(adjacent_rows, subject_start, subject_end - 1)
        edge_rows = self.neighbours.at[sides, clipped_rows, variables].get(mode="clip")
        is_in_subject = (adjacent_rows >= subject_start) & (adjacent_rows < subject_end)
        has_edge = is_in_subject & (edge_rows >= 0)
        edge_values = jnp.where(has_edge, self.values[edge_rows, variables], 0)
        edge_times = self._compute_relative_times(start, edge_rows)
        return edge_values, jnp.where(has_edge, edge_times, FAR * directions)

    def _gather_lags(
        self, start: Int[Array, ""], rows: Int[Array, "time"], hiding: Hiding
    ) -> Float[Array, "lags time variables"]:
        """Return `Context.lagged` for the window with `rows`, whose first row is `start`."""
        lag_rows = self.lag_rows[:, rows]
        lag_steps = lag_rows - start
        is_unavailable = (
            is_hidden_in_window(lag_steps, hiding.cells)
            | is_in_overhang(lag_steps, hiding.overhang, len(rows))
            | (lag_rows[..., None] < 0)
        )
        return jnp.where(is_unavailable, jnp.nan, self.values[lag_rows])


def _pad_rows(array: np.ndarray, axis: int = -1) -> Any:
    """Convert `array` to 32 bits, and zero-pad its row `axis` to a power of two."""
    shape = list(array.shape)
    shape[axis] = max(_MIN_PADDED_ROWS, 1 << (shape[axis] - 1).bit_length())
    dtype = np.float32 if array.dtype.kind == "f" else np.int32
    # JAX transposes a column-major array during transfer several times faster than NumPy would.
    is_column_major = array.ndim == 2 and array.strides[0] < array.strides[1]
    order: Literal["C", "F"] = "F" if is_column_major else "C"
    padded = np.zeros(shape, dtype, order)
    padded[tuple(map(slice, array.shape))] = array
    return padded
