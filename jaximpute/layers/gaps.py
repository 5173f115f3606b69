"""Gap features: the nearest observations before and after each cell of a time series."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaximpute.ops.auto_sharding import auto_shard
from jaximpute.ops.lookup import take_along

# The distance to an observation that does not exist. It is finite, so arithmetic gives no NaN.
FAR = 1e9
# Added to both distances, so that the interpolation weight is defined where both are 0.
_DISTANCE_EPSILON = 1e-6


class Neighbours(NamedTuple):
    """The previous and the next observation of each cell's variable, stacked on the first axis.

    A cell is never its own neighbour, so the interpolation at an observed cell is a leave-one-out
    estimate.

    Attributes:
      steps: Their step indices, which are -1 before the window and its length after it.
      values: Their values. If one does not exist, it has the other's value, or 0 if neither exists.
      distances: Their distances in time, which are about `FAR` where they do not exist.
    """

    steps: Int[Array, "2 *batch time variables"]
    values: Float[Array, "2 *batch time variables"]
    distances: Float[Array, "2 *batch time variables"]

    @property
    def interpolation(self) -> Float[Array, "*batch time variables"]:
        """The linear interpolation of `values` at each cell."""
        return self.interpolate(self.values)

    def interpolate(
        self, endpoints: Float[Array, "2 *batch time variables"]
    ) -> Float[Array, "*batch time variables"]:
        """Interpolate linearly in time between `endpoints`, a quantity at the two neighbours."""
        previous_distance, next_distance = self.distances + _DISTANCE_EPSILON
        next_weight = previous_distance / (previous_distance + next_distance)
        return endpoints[0] + (endpoints[1] - endpoints[0]) * next_weight


@auto_shard
def nearest_readings(
    values: Float[Array, "*batch time variables"],
    observed: Bool[Array, "*batch time variables"],
    times: Float[Array, "*batch time"],
    edge_values: Float[Array, "*batch 2 variables"] | None = None,
    edge_times: Float[Array, "*batch 2 variables"] | None = None,
) -> Neighbours:
    """Find the previous and the next observation of each cell, excluding the cell itself.

    Args:
      values: The observations. Cells that are not `observed` may have any value.
      observed: True at the observed cells.
      times: The time of each step, in non-decreasing order.
      edge_values: Each variable's last observation before the window, and its first one after it.
      edge_times: The times of `edge_values`, or ``-FAR`` and ``FAR`` where they do not exist.

    Returns:
      The step index, the value and the distance of both neighbours of every cell.

    Example:
      >>> values = jnp.array([[0.0], [jnp.nan], [10.0]])
      >>> neighbours = nearest_readings(values, ~jnp.isnan(values), jnp.array([0.0, 1.0, 10.0]))
      >>> round(float(neighbours.interpolation[1, 0]), 4)
      1.0
    """
    time_axis = values.ndim - 2
    if edge_values is None or edge_times is None:
        edge_values = jnp.zeros((*values.shape[:-2], 2, values.shape[-1]), values.dtype)
        edge_times = jnp.broadcast_to(jnp.array([[-FAR], [FAR]]), edge_values.shape)
    steps = _find_neighbour_steps(observed, values.shape)

    def gather_at_neighbours(window: Array, edges: Array) -> Array:
        padded = jnp.concatenate([edges[..., :1, :], window, edges[..., 1:, :]], time_axis)
        return take_along(padded[None], steps + 1, -2)

    cell_times = jnp.broadcast_to(times[..., None], values.shape)
    distances = jnp.abs(gather_at_neighbours(cell_times, edge_times) - cell_times[None])
    neighbour_values = gather_at_neighbours(values, edge_values)
    has_neighbour = distances < FAR / 2
    neighbour_values = jnp.where(has_neighbour, neighbour_values, neighbour_values[::-1])
    return Neighbours(steps, neighbour_values, distances)


def _find_neighbour_steps(
    observed: Bool[Array, "*batch time variables"], shape: tuple[int, ...]
) -> Int[Array, "2 *batch time variables"]:
    """Return `Neighbours.steps` for values of shape `shape`."""
    time_axis = len(shape) - 2
    length = shape[time_axis]
    step_indices = lax.broadcasted_iota(jnp.int32, shape, time_axis)
    ones = jnp.ones_like(observed[..., :1, :], jnp.int32)
    # Shifting by one step before the cumulative reduction excludes the cell itself.
    earlier_steps = jnp.where(observed, step_indices, -1)[..., :-1, :]
    previous_steps = lax.cummax(jnp.concatenate([-ones, earlier_steps], time_axis), time_axis)
    later_steps = jnp.where(observed, step_indices, length)[..., 1:, :]
    next_steps = lax.cummin(
        jnp.concatenate([later_steps, length * ones], time_axis), time_axis, reverse=True
    )
    return jnp.stack([previous_steps, next_steps])
