"""The input types of the series models."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

from jaximpute.errors import OptionError
from jaximpute.layers.gaps import FAR
from jaximpute.ops.shapes import align_rank


class Context(NamedTuple):
    """Information from outside a window. The axes of size 2 are (before, after).

    Attributes:
      edge_values: Each variable's nearest visible observation beyond each end of the window, or 0
        if there is none.
      edge_times: The times of `edge_values` relative to the window's first row, or ``-FAR`` and
        ``FAR`` if there is none.
      lagged: The visible observations one calendar period before and after each step, or NaN.
      phases: Each step's position in each calendar period, from 0 to 1.
    """

    edge_values: Float[Array, "*batch 2 variables"]
    edge_times: Float[Array, "*batch 2 variables"]
    lagged: Float[Array, "*batch lags time variables"]
    phases: Float[Array, "*batch time cycles"]


class Batch(NamedTuple):
    """The windows that a series model takes as input. No field depends on a hidden value.

    Attributes:
      values: The standardised values, with 0 where `observed` is False.
      observed: The mask of the observations that are visible to the model.
      valid: False at the padding after a short series.
      times: The time since the window's first row, in typical steps.
      labels: The label of each window, for the loss only. It is 0 where `labelled` is False.
      labelled: The mask of the windows whose subject has a label.
      context: Information from outside each window.

    Example:
      >>> import jax, numpy as np
      >>> from jaximpute.panel import Panel
      >>> from jaximpute.training.hiding import Hiding
      >>> from jaximpute.training.store import Store
      >>> store = Store.of(Panel.from_samples(np.array([[[7.0], [np.nan]]])))
      >>> batch = jax.jit(Store.cut)(store, 0, Hiding.nothing(3, 1)).batch
      >>> batch.values.ravel().tolist(), batch.observed.ravel().tolist(), batch.valid.tolist()
      ([7.0, 0.0, 0.0], [True, False, False], [True, True, False])
    """

    values: Float[Array, "*batch time variables"]
    observed: Bool[Array, "*batch time variables"]
    valid: Bool[Array, "*batch time"]
    times: Float[Array, "*batch time"]
    labels: Float[Array, "*batch"]
    labelled: Bool[Array, "*batch"]
    context: Context

    @classmethod
    def of(
        cls,
        values: Float[ArrayLike, "batch time variables"],
        *,
        times: Float[ArrayLike, "#batch time"] | None = None,
        valid: Bool[ArrayLike, "#batch time"] | None = None,
        labels: Float[ArrayLike, "batch"] | None = None,
    ) -> Batch:
        """Create a batch of entire series, with an empty context. This works under `jax.jit`.

        Args:
          values: The standardised data, with NaN for missing values.
          times: The increasing time of each step, in typical steps. The default is 0, 1, 2, ...
          valid: False at the padding after a short series. The default is no padding.
          labels: A class index or a regression target for each series, or NaN if it has none.

        Returns:
          The input of a series model, in float32.

        Raises:
          OptionError: If `values` does not have three axes, or another argument's shape does not
            match it.

        Example:
          >>> batch = Batch.of(jnp.array([[[7.0], [jnp.nan]]]))
          >>> batch.values.ravel().tolist(), batch.observed.ravel().tolist(), batch.times.tolist()
          ([7.0, 0.0], [True, False], [[0.0, 1.0]])
        """
        values = jnp.asarray(values, jnp.float32)
        if values.ndim != 3:
            raise OptionError(
                f"values must have the axes (batch, time, variables), not the shape {values.shape}."
            )
        batch_size, length, _ = values.shape
        if valid is None:
            valid = True
        if labels is None:
            labels = jnp.nan
        if times is None:
            times = jnp.arange(length)

        valid = _broadcast_argument("valid", valid, (batch_size, length)).astype(bool)
        labels = _broadcast_argument("labels", labels, (batch_size,)).astype(jnp.float32)
        observed = valid[..., None] & ~jnp.isnan(values)
        context = _create_empty_context(*values.shape)
        elapsed_times = _compute_elapsed_times(times, valid)
        return cls(
            values=jnp.where(observed, values, 0),
            observed=observed,
            valid=valid,
            times=elapsed_times,
            labels=jnp.nan_to_num(labels),
            labelled=~jnp.isnan(labels),
            context=context,
        )


class Example(NamedTuple):
    """A batch together with the observations that were hidden from it.

    Attributes:
      batch: The model's input.
      targets: The hidden values, with 0 where `hidden` is False.
      hidden: The mask of the hidden observations.
    """

    batch: Batch
    targets: Float[Array, "*batch time variables"]
    hidden: Bool[Array, "*batch time variables"]

    @classmethod
    def of(
        cls,
        values: Float[ArrayLike, "batch time variables"],
        hide: Bool[ArrayLike, "..."],
        **options: ArrayLike,
    ) -> Example:
        """Hide observations, as targets for a model's `losses`. This works under `jax.jit`.

        Args:
          values: The standardised data, with NaN for missing values.
          hide: The mask of the cells to hide. It must broadcast to the shape of `values`.
          **options: `times`, `valid` and `labels`, as in `Batch.of`.

        Returns:
          The example. A cell that is missing in `values` never counts as hidden.

        Raises:
          OptionError: As for `Batch.of`, or if `hide` does not broadcast to `values`.

        Example:
          >>> values = jnp.array([[[7.0], [8.0], [jnp.nan]]])
          >>> example = Example.of(values, jnp.array([[False], [True], [True]]))
          >>> example.batch.values.ravel().tolist(), example.hidden.ravel().tolist()
          ([7.0, 0.0, 0.0], [False, True, False])
        """
        original = Batch.of(values, **options)
        hide = _broadcast_argument("hide", hide, original.values.shape).astype(bool)
        hidden = original.observed & hide
        batch = original._replace(
            values=jnp.where(hidden, 0, original.values),
            observed=original.observed & ~hidden,
        )
        return cls(batch, targets=jnp.where(hidden, original.values, 0), hidden=hidden)

    @property
    def original_values(self) -> Float[Array, "*batch time variables"]:
        """The values before hiding, with 0 where `original_observed` is False."""
        return self.batch.values + self.targets

    @property
    def original_observed(self) -> Bool[Array, "*batch time variables"]:
        """The mask of the observations before hiding."""
        return self.batch.observed | self.hidden


def _broadcast_argument(name: str, array: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Broadcast `array` to `shape`, or raise an `OptionError` that names the argument."""
    return jnp.broadcast_to(align_rank(jnp.asarray(array), shape, name), shape)


def _create_empty_context(batch_size: int, length: int, variable_count: int) -> Context:
    """Return the context of windows that have no observations outside them."""
    edge_shape = (batch_size, 2, variable_count)
    return Context(
        edge_values=jnp.zeros(edge_shape, jnp.float32),
        edge_times=jnp.broadcast_to(jnp.array([[-FAR], [FAR]], jnp.float32), edge_shape),
        lagged=jnp.zeros((batch_size, 0, length, variable_count), jnp.float32),
        phases=jnp.zeros((batch_size, length, 0), jnp.float32),
    )


def _compute_elapsed_times(
    times: Float[ArrayLike, "#batch time"], valid: Bool[Array, "batch time"]
) -> Float[Array, "batch time"]:
    """Return the time since the first step. Padding gets the time of the last valid step."""
    # The subtraction precedes the cast, since float32 cannot resolve steps of large timestamps.
    relative_times = times if isinstance(times, Array) else np.asarray(times)
    if relative_times.ndim:
        relative_times = relative_times - relative_times[..., :1]
    elapsed = _broadcast_argument("times", relative_times, valid.shape).astype(jnp.float32)
    last_times = elapsed.max(axis=1, where=valid, initial=0, keepdims=True)
    return jnp.where(valid, elapsed, last_times)
