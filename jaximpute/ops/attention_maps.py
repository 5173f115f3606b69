"""The Flax collection in which ``apply(..., mutable="attention")`` returns attention weights."""

import flax.linen as nn
from jax import Array
from jaxtyping import Float

COLLECTION = "attention"


def is_attention_map_requested(module: nn.Module) -> bool:
    """Return whether the caller of `apply` made `COLLECTION` mutable."""
    # `init` makes every collection mutable, but must return only the parameters.
    return module.is_mutable_collection(COLLECTION) and not module.is_initializing()


def store_attention_map(
    module: nn.Module, weights: Float[Array, "*batch heads queries keys"]
) -> None:
    """Store `weights` in the `COLLECTION` of `module`, if they are requested."""
    if is_attention_map_requested(module):
        module.put_variable(COLLECTION, "weights", weights)
