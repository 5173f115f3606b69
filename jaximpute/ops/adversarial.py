"""A critic network, arranged so that one gradient step trains both it and the generator."""

from __future__ import annotations

from typing import Any, cast

import flax.linen as nn
from jax import Array, lax


def add_critic(owner: nn.Module, critic: nn.Module, *inputs: Array) -> None:
    """Create the parameters of `critic` in `owner`, under the name ``critic``.

    Call this in the forward pass of `owner`, because initialization runs no other method.

    Args:
      owner: The generator.
      critic: A module built with ``parent=None``.
      *inputs: Example arguments of `critic`.
    """
    if owner.is_initializing():
        owner.param("critic", lambda key: critic.init(key, *inputs)["params"])


def compute_critic_outputs(
    owner: nn.Module, critic: nn.Module, samples: Array, *conditions: Array
) -> tuple[Array, Array]:
    """Apply `critic` to `samples` twice, with equal values but different gradients.

    Args:
      owner: The module in which `add_critic` created the parameters.
      critic: A module built with ``parent=None``.
      samples: The first argument of `critic`.
      *conditions: Its other arguments.

    Returns:
      The output for the critic's loss, whose gradient stops at `samples`, and the output for the
      generator's loss, whose gradient stops at the critic's parameters.
    """
    variables: dict[str, Any] = {"params": owner.get_variable("params", "critic")}
    critic_output = critic.apply(variables, lax.stop_gradient(samples), *conditions)
    generator_output = critic.apply(lax.stop_gradient(variables), samples, *conditions)
    return cast(Array, critic_output), cast(Array, generator_output)
