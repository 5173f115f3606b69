"""One window of a series as a stream delivers it, before any cell is hidden."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaximpute.errors import OptionError
from jaximpute.training.batch import Context, Example
from jaximpute.training.hiding import is_hidden_in_window
from jaximpute.training.task import PyTree

_OPTIONAL_FIELDS = ("times", "valid", "labels")


class WindowRecord(NamedTuple):
    """The arguments of `Batch.of` for one window, and its context within a longer series.

    Attributes:
      values: The standardised data, with NaN for missing values.
      times, valid, labels: As in `Batch.of`, without the batch axis.
      context: The context, without the observations in hidden gaps that overhang the window.
        `hide` removes those inside the window.
      lag_steps: For each entry of ``context.lagged``, its row minus the window's first row.
    """

    values: Float[Array, "time variables"]
    times: Float[Array, "time"] | None = None
    valid: Bool[Array, "time"] | None = None
    labels: Float[Array, ""] | None = None
    context: Context | None = None
    lag_steps: Int[Array, "lags time"] | None = None

    @classmethod
    def from_record(cls, record: PyTree, window: int) -> WindowRecord:
        """Convert one example of a stream.

        Args:
          record: A `WindowRecord`, an array of values, or a dict of the arguments of `Batch.of`.
          window: The expected number of rows.

        Returns:
          `record` as a `WindowRecord`.

        Raises:
          OptionError: If `record` has other keys, or its values are not of shape
            ``(window, variables)``.
        """
        if isinstance(record, cls):
            return record
        fields = record if isinstance(record, Mapping) else {"values": record}
        if set(fields) - set(_OPTIONAL_FIELDS) != {"values"}:
            raise OptionError(
                f"A batch of series needs the key 'values' and may have {_OPTIONAL_FIELDS}, "
                f"not {sorted(fields)}."
            )
        shape = jax.tree.map(jnp.shape, fields["values"])
        if getattr(fields["values"], "ndim", None) != 2 or shape[0] != window:
            raise OptionError(
                "Each series in a batch must be an array of shape (window, variables) with "
                f"window={window}, not {shape}. Pass labels or times in a dict with the key "
                "'values'."
            )
        return cls(**fields)

    def hide(self, cells: Bool[Array, "time variables"]) -> Example:
        """Hide `cells` in the window and its context, and return an unbatched example."""
        options = {name: getattr(self, name) for name in _OPTIONAL_FIELDS}
        # Without the barriers, XLA recomputes the hash that generates `cells`, and the masking, in
        # every fusion that reads them.
        cells = lax.optimization_barrier(cells)
        batched_example = Example.of(self.values[None], cells, **options)
        example = lax.optimization_barrier(jax.tree.map(lambda field: field[0], batched_example))
        if self.context is None or self.lag_steps is None:
            return example
        is_hidden = is_hidden_in_window(self.lag_steps, cells)
        context = self.context._replace(lagged=jnp.where(is_hidden, jnp.nan, self.context.lagged))
        return example._replace(batch=example.batch._replace(context=context))
