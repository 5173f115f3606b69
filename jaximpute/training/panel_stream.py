"""Training windows read from a panel on the host, equal to those of `Store.cut` on a device."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from jaximpute.errors import OptionError
from jaximpute.layers.gaps import FAR
from jaximpute.lazy_arrays import advise_random_access, is_out_of_core
from jaximpute.panel import Panel
from jaximpute.training.batch import Context
from jaximpute.training.hiding import GapMix, is_in_overhang
from jaximpute.training.mesh import use_host_cpu
from jaximpute.training.sampling import draw_index, get_window_start
from jaximpute.training.task import PyTree, Task
from jaximpute.training.window_record import WindowRecord

# An observation more than this many rows from a window and its overhang is treated as absent,
# which bounds the I/O per window.
MAX_EDGE_DISTANCE = 256
_MAX_PROBED_CELLS = 2**20
# The sign of a row offset on each side of a window: (before, after).
_DIRECTIONS = np.array([-1, 1])


def fits_on_device(panel: Panel) -> bool:
    """Return whether `panel` fits in host memory, and its `Store` in half of a device's memory."""
    if is_out_of_core(panel.values):
        return False
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    padded_row_count = 1 << (len(panel.values) - 1).bit_length()
    # A row has a value and two neighbours per variable, two lag rows and a phase per period, two
    # parts of its time, two subject bounds and a label. Each takes 4 bytes.
    row_bytes = 4 * (3 * panel.variable_count + 3 * len(panel.periods) + 5)
    return padded_row_count * row_bytes <= memory_stats.get("bytes_limit", math.inf) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class PanelStream:
    """A `Stream` of the windows that a series task draws from `panel`, as determined by keys."""

    panel: Panel

    def get_example(self, task: Task) -> WindowRecord:
        """Return the panel's first window."""
        window, _ = _get_window_settings(task)
        overhang = np.zeros((1, 2, self.panel.variable_count), np.int64)
        records = read_windows(self.panel, np.zeros(1, np.int64), overhang, window)
        return jax.tree.map(lambda field: field[0], records)

    def get_identity(self) -> PyTree:
        """Return the panel, whose entire content identifies the checkpoints."""
        return self.panel

    def read_examples(
        self,
        task: Task,
        key_data: UInt32[np.ndarray, "models 2"],
        steps: range,
        example_indices: Int[np.ndarray, "examples"],
    ) -> WindowRecord:
        """Draw and read the windows of `steps`. See `Stream.read_examples`."""
        window, gaps = _get_window_settings(task)
        with use_host_cpu(), jax.enable_x64(True):
            draws = _draw_windows(
                self.panel.values.shape, window, gaps, key_data, np.array(steps), example_indices
            )
            centres, overhang = jax.device_get(draws)
        flat_overhang = overhang.reshape(centres.size, 2, -1)
        with advise_random_access(self.panel):
            records = read_windows(self.panel, centres.ravel(), flat_overhang, window)
        return jax.tree.map(lambda field: field.reshape(*centres.shape, *field.shape[1:]), records)

    def get_state(self) -> None:
        """Return None, since the step determines the windows."""

    def seek(self, step: int, state: str | None) -> None:
        """Do nothing, since the step determines the windows."""


def read_windows(
    panel: Panel,
    centres: Int[np.ndarray, "windows"],
    overhang: Int[np.ndarray, "windows 2 variables"],
    window: int,
) -> WindowRecord:
    """Read the window around each of the rows `centres`, with its context.

    `Store.cut` looks up edges and lags in tables that have an entry for every row. This searches
    for them instead, so that it reads only the rows that it needs.

    Args:
      panel: The data, which may be memory-mapped.
      centres: The centre row of each window.
      overhang: As in `Hiding`. Observations in those rows are excluded from the context.
      window: The number of rows in a window.

    Returns:
      NumPy arrays with a leading window axis.
    """
    subjects = panel.find_subjects(centres)
    subject_bounds = panel.offsets[subjects[:, None] + np.arange(2)]
    subject_starts, subject_ends = subject_bounds.T
    starts = get_window_start(centres, subject_starts, subject_ends, window)
    unclipped_rows = starts[:, None] + np.arange(window)
    rows = np.minimum(unclipped_rows, subject_ends[:, None] - 1)
    times = np.asarray(panel.times[rows], np.float64)

    # These are the first and the last row of each window together with its overhang.
    boundary_rows = unclipped_rows[:, [0, -1], None] + _DIRECTIONS[:, None] * overhang
    edge_values, edge_times = _read_edges(panel, boundary_rows, subject_bounds, times[:, 0])

    lag_rows = _find_lag_rows(panel, times, subject_bounds)
    lag_steps = lag_rows - starts[:, None, None]
    is_unavailable = (lag_rows < 0)[..., None] | is_in_overhang(lag_steps, overhang, window)
    lagged = np.where(is_unavailable, np.nan, panel.values[lag_rows.clip(min=0)])
    phases = times[..., None] / np.array(panel.periods) % 1
    labels = np.full(len(centres), np.nan) if panel.labels is None else panel.labels[subjects]

    # The fields are annotated as JAX arrays, which they become when the feed transfers them.
    context_fields: dict[str, Any] = {
        "edge_values": edge_values,
        "edge_times": edge_times,
        "lagged": lagged.astype(np.float32),
        "phases": phases.astype(np.float32),
    }
    fields: dict[str, Any] = {
        "values": np.asarray(panel.values[rows], np.float32),
        "times": (times - times[:, :1]).astype(np.float32),
        "valid": unclipped_rows < subject_ends[:, None],
        "labels": labels.astype(np.float32),
        "lag_steps": lag_steps.clip(-1, window).astype(np.int32),
    }
    return WindowRecord(context=Context(**context_fields), **fields)


def _get_window_settings(task: Task) -> tuple[int, GapMix]:
    """Return the window length and the `GapMix` of a series task's recipe."""
    recipe = getattr(task, "recipe", None)
    if recipe is None or not hasattr(recipe, "window"):
        raise OptionError(
            f"data can be a Panel only for the task of a series model, not {type(task).__name__}."
        )
    return recipe.window, recipe.gaps


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _draw_windows(
    panel_shape: tuple[int, int],
    window: int,
    gaps: GapMix,
    key_data: UInt32[Array, "models 2"],
    steps: Int[Array, "steps"],
    example_indices: Int[Array, "examples"],
) -> tuple[Int[Array, "steps examples models"], Int[Array, "steps examples models 2 variables"]]:
    """Return each window's centre row and overhang, from the same key as the compiled step uses."""
    row_count, variable_count = panel_shape

    def draw_window(step: Array, example_index: Array, model_key: Array) -> tuple[Array, Array]:
        key = jax.random.wrap_key_data(model_key, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, step), example_index)
        centre = draw_index(key, row_count, row_count)
        return centre, gaps.draw(key, window, variable_count).overhang

    draw_for_models = jax.vmap(draw_window, in_axes=(None, None, 0))
    draw_for_examples = jax.vmap(draw_for_models, in_axes=(None, 0, None))
    draw_for_steps = jax.vmap(draw_for_examples, in_axes=(0, None, None))
    return draw_for_steps(steps, example_indices, key_data)


def _read_edges(
    panel: Panel,
    boundary_rows: Int[np.ndarray, "windows 2 variables"],
    subject_bounds: Int[np.ndarray, "windows 2"],
    start_times: Float[np.ndarray, "windows"],
) -> tuple[Float[np.ndarray, "windows 2 variables"], Float[np.ndarray, "windows 2 variables"]]:
    """Return the value and time of each variable's nearest observation beyond `boundary_rows`."""
    edge_values = np.zeros(boundary_rows.shape, np.float32)
    edge_times = np.full(boundary_rows.shape, FAR * _DIRECTIONS[:, None], np.float32)
    first_and_last_rows = subject_bounds - np.arange(2)
    available_rows = _DIRECTIONS[:, None] * (first_and_last_rows[..., None] - boundary_rows)
    max_distances = np.minimum(available_rows, MAX_EDGE_DISTANCE)

    # Each search has a (window, side, variable) index.
    pending = np.nonzero(max_distances > 0)
    searched_distance = 0
    while len(pending[0]):
        _, sides, variables = pending
        # Most searches end at the first row, so the probes start narrow and grow geometrically.
        max_width = min(MAX_EDGE_DISTANCE - searched_distance, _MAX_PROBED_CELLS // len(sides))
        probe_width = max(1, min(3 * searched_distance, max_width))
        distances = searched_distance + 1 + np.arange(probe_width)
        distances = np.minimum(distances, max_distances[pending][:, None])
        rows = boundary_rows[pending][:, None] + _DIRECTIONS[sides, None] * distances
        values = panel.values[rows, variables[:, None]]

        nearest = (np.arange(len(sides)), np.isnan(values).argmin(axis=1))
        is_resolved = ~np.isnan(values[nearest])
        resolved = _select_indices(pending, is_resolved)
        edge_values[resolved] = values[nearest][is_resolved]
        edge_times[resolved] = panel.times[rows[nearest][is_resolved]] - start_times[resolved[0]]

        searched_distance += probe_width
        has_unsearched_rows = max_distances[pending] > searched_distance
        pending = _select_indices(pending, ~is_resolved & has_unsearched_rows)
    return edge_values, edge_times


def _select_indices(
    indices: tuple[np.ndarray, ...], mask: Bool[np.ndarray, "cells"]
) -> tuple[np.ndarray, ...]:
    return tuple(axis_indices[mask] for axis_indices in indices)


def _find_lag_rows(
    panel: Panel,
    times: Float[np.ndarray, "windows time"],
    subject_bounds: Int[np.ndarray, "windows 2"],
) -> Int[np.ndarray, "windows lags time"]:
    """Return `Panel.rows_at` for one period before and after `times`, by binary search."""
    shifts = np.outer(panel.periods, _DIRECTIONS).reshape(-1, 1)
    target_times = times[:, None] + shifts
    low = np.broadcast_to(subject_bounds[:, :1, None], target_times.shape)
    high = np.broadcast_to(subject_bounds[:, 1:, None] - 1, target_times.shape)
    while (low < high).any():
        middle = (low + high) // 2
        is_too_early = panel.times[middle] <= target_times - 0.5
        low = np.where(is_too_early, np.minimum(middle + 1, high), low)
        high = np.where(is_too_early, high, middle)
    is_match = np.abs(panel.times[low] - target_times) < 0.5
    return np.where(is_match, low, -1)
