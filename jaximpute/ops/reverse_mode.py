"""The flag that enables custom VJPs, which are faster but have no forward-mode derivative."""

import jax

# The value is part of `jax.jit`'s cache key, so changing it retraces a function.
# `jaximpute.layers.reverse` is its public interface.
REVERSE_ONLY = jax.make_user_context(default_value=False)
