import jax
import numpy as np
import pytest

from jaximpute.training.sampling import draw_index


@pytest.mark.parametrize("count", [2**30, 3 * 2**33])
def test_draw_index_is_uniform_beyond_float32_resolution(count):
    with jax.enable_x64(count >= 2**31):
        keys = jax.random.split(jax.random.key(0), 16_000)
        draw_indices = jax.jit(jax.vmap(lambda key: draw_index(key, count, count)))
        indices = np.array(draw_indices(keys), np.int64)
    assert indices.min() >= 0
    assert indices.max() < count
    np.testing.assert_allclose(np.bincount(indices % 16), 1000, rtol=0.15)
    np.testing.assert_allclose(np.bincount(indices * 16 // count), 1000, rtol=0.15)
