"""Optimiser configurations, which unlike optax transformations can be compared and saved."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import ArrayLike

from jaximpute.errors import OptionError
from jaximpute.training.muon import scale_by_muon
from jaximpute.training.packing import PackedTree, apply_packed

_WARMUP_FRACTION = 0.05
_DECAY_FRACTION = 0.8


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The configuration of Adam, or of Muon for the hidden layers' kernels and Adam elsewhere.

    Attributes:
      kind: ``"adam"`` or ``"muon"``.
      learning_rate: The peak learning rate.
      weight_decay: The decoupled weight decay, which turns ``"adam"`` into AdamW.
      anneal_steps: The length of the schedule. The learning rate rises linearly over its first 5%,
        and falls linearly to zero over its last 80%. None gives a constant rate.
      clip: The maximum global norm of the gradient, or None for no clipping.

    Raises:
      OptionError: If `kind` is neither ``"adam"`` nor ``"muon"``.

    Example:
      >>> adam = Optimizer("adam", learning_rate=0.5).build()
      >>> updates, _ = adam.update(jnp.array(3.0), adam.init(jnp.zeros(())), jnp.zeros(()))
      >>> round(float(updates), 3)
      -0.5
    """

    kind: Literal["adam", "muon"] = "adam"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    anneal_steps: int | None = None
    clip: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in ("adam", "muon"):
            raise OptionError(
                f"Unknown optimizer {self.kind!r}. Choose from: adam (with weight_decay it is "
                "AdamW), muon. In Python, optimizer may also be any optax transformation."
            )

    def build(self, learning_rate: float | Array | None = None) -> optax.GradientTransformation:
        """Build the optax transformation.

        Args:
          learning_rate: A peak learning rate that overrides the field. It may be traced.

        Returns:
          The transformation, including clipping, weight decay and the schedule.
        """
        peak_rate = self.learning_rate if learning_rate is None else learning_rate

        def get_learning_rate(step: Any) -> ArrayLike:
            if self.anneal_steps is None:
                return peak_rate
            progress = (step + 0.5) / self.anneal_steps
            warmup_factor = progress / _WARMUP_FRACTION
            decay_factor = (1 - progress) / _DECAY_FRACTION
            return peak_rate * jnp.clip(jnp.minimum(warmup_factor, decay_factor), 0, 1)

        if self.kind == "adam":
            preconditioner = optax.scale_by_adam()
        else:
            transformations = {
                "muon": scale_by_muon(momentum=0.9),
                "adam": optax.scale_by_adam(b2=0.99, nesterov=True),
            }
            preconditioner = optax.partition(transformations, PackedTree._make(["muon", "adam"]))
        return optax.chain(
            apply_packed(preconditioner, keep_matrices=self.kind != "adam", max_norm=self.clip),
            optax.add_decayed_weights(self.weight_decay),
            optax.scale_by_learning_rate(get_learning_rate),
        )

    def reset_schedule(self, optimizer_state: Any) -> optax.OptState:
        """Return `optimizer_state`, a state of the result of `build`, at step 0 of the schedule."""
        return (*optimizer_state[:-1], optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)))


@dataclasses.dataclass(frozen=True)
class UnsavedOptimizer:
    """The placeholder for an optax transformation in a saved model, which never contains code."""
