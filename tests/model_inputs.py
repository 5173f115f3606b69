"""Small inputs and random parameters for the tests of the series models."""

import jax
import numpy as np

from jaximpute.training.batch import Example

# Under `jit` this is one program, not one for each operation.
create_example = jax.jit(Example.of)


def generate_values(batch_size, length, variable_count):
    """Return standard normal values, about a sixth of which are NaN."""
    values = np.random.default_rng(0).normal(size=(batch_size, length, variable_count))
    return np.where(values < 1, values, np.nan).astype(np.float32)


def generate_example(batch_size, length, variable_count):
    """Return an example of `generate_values` in which every fourth cell is hidden."""
    values = generate_values(batch_size, length, variable_count)
    hidden_mask = np.arange(values.size).reshape(values.shape) % 4 == 0
    return create_example(values, hidden_mask)


def generate_params(model, batch, stddev=0.4):
    """Return normal parameters, so that no layer is disabled by a zero initializer."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
    assert list(shapes) == ["params"]
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: rng.normal(0, stddev, leaf.shape).astype(np.float32), shapes["params"]
    )


def apply_dense(params, x):
    """Apply a Flax dense layer's parameters in NumPy."""
    return x @ params["kernel"] + params["bias"]
