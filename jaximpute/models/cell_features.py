"""CellNet's input features, computed for each cell from the observations of its own variable."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaximpute.layers.gaps import FAR, Neighbours, nearest_readings
from jaximpute.ops.lookup import take_along
from jaximpute.training.batch import Batch

# The square of a larger value would overflow float32.
_MAX_MAGNITUDE = 1e19


def compute_cell_features(
    batch: Batch, gain: float, fading_steps: float
) -> tuple[Float[Array, "batch time variables"], Float[Array, "batch features time variables"]]:
    """Compute each cell's linear interpolation and its input features.

    Args:
      batch: The windows.
      gain: The factor on the features that are differences between nearby values.
      fading_steps: The time constant of the exponential decay with the distance to an observation.

    Returns:
      The interpolation of each cell from its neighbours, which excludes its own value, and the
      features. The first feature is the cell's compressed value.
    """
    values = batch.values
    observed = batch.observed
    neighbours = nearest_readings(
        values, observed, batch.times, batch.context.edge_values, batch.context.edge_times
    )
    interpolation = neighbours.interpolation
    residuals = jnp.where(observed, gain * (values - interpolation), 0)
    observed_count = observed.sum(1, keepdims=True, dtype=jnp.float32)

    def compute_window_mean(x: Array) -> Array:
        return x.sum(1, keepdims=True) / jnp.maximum(observed_count, 1)

    def stack_features(features: list[Array]) -> Array:
        broadcast = [jnp.broadcast_to(x, values.shape).astype(jnp.float32) for x in features]
        return jnp.stack(broadcast, 1)

    value_features = [
        values,
        interpolation,
        residuals,
        *(gain * (neighbours.values - interpolation)),
        jnp.where(observed_count > 0, compute_window_mean(values) - interpolation, 0),
        gain * compute_window_mean(jnp.abs(residuals)),
        *_compute_seasonal_features(batch, neighbours, gain),
    ]
    distances = neighbours.distances
    mask_features = [
        observed,
        jnp.log1p(observed_count) / 3,
        *(1 / jnp.maximum(distances, 1)),
        *jnp.exp(-distances / fading_steps),
        *(distances > FAR / 2),
    ]
    # Compressing after the differences are taken preserves linear relations between variables.
    compressed = 2 * _compute_arcsinh(stack_features(value_features) / 2)
    return interpolation, jnp.concatenate([compressed, stack_features(mask_features)], 1)


def compute_calendar_features(
    phases: Float[Array, "*shape cycles"],
) -> Float[Array, "*shape features"]:
    """Compute Fourier features: three harmonics of the shortest cycle, and one of each other."""
    shortest_cycle = phases[..., :1]
    harmonics = jnp.concatenate([phases, 2 * shortest_cycle, 3 * shortest_cycle], -1)
    angles = 2 * jnp.pi * harmonics
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def _compute_arcsinh(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return ``arcsinh(x)``, with an absolute error of float32 rounding.

    XLA's own implementation is not vectorised on a CPU.
    """
    sign = jnp.where(x < 0, -1.0, 1.0)
    magnitude = jnp.minimum(sign * x, _MAX_MAGNITUDE)
    return sign * jnp.log(magnitude + jnp.sqrt(magnitude**2 + 1))


def _compute_seasonal_features(
    batch: Batch, neighbours: Neighbours, gain: float
) -> list[Float[Array, "batch time variables"]]:
    """Compute features from the series one period earlier and later, for the shortest period.

    Returns:
      The error that linear interpolation across the same gap makes on the seasonal profile, and
      the profile's offset from the cell's interpolation. The list is empty without a period.
    """
    lagged = batch.context.lagged[:, :2]
    if lagged.shape[1] == 0:
        return []
    is_observed = ~jnp.isnan(lagged) & batch.valid[:, None, :, None]
    lagged = jnp.where(is_observed, lagged, 0)
    interpolated = nearest_readings(lagged, is_observed, batch.times[:, None]).interpolation
    lag_count = is_observed.any(2, keepdims=True).sum(1)
    profile = jnp.where(is_observed, lagged, interpolated).sum(1) / jnp.maximum(lag_count, 1)

    neighbour_indices = neighbours.steps.clip(0, profile.shape[1] - 1)
    profile_at_neighbours = take_along(profile[None], neighbour_indices, 2)
    return [
        gain * (profile - neighbours.interpolate(profile_at_neighbours)),
        jnp.where(lag_count > 0, profile - neighbours.interpolation, 0),
    ]
