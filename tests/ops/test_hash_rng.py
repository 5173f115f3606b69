"""The statistics of the counter-based random number generator."""

import jax
import numpy as np

from jaximpute.ops import hash_rng

SAMPLE_COUNT = 100_000


@jax.jit
def sample_stream(seed, stream):
    return hash_rng.sample_uniform(jax.random.key(seed), (SAMPLE_COUNT + 1,), stream)


def test_sample_uniform_is_uncorrelated_across_keys_streams_and_indices():
    streams = [sample_stream(0, 0), sample_stream(0, 1), sample_stream(1, 0), sample_stream(1, 1)]
    streams = np.array(streams)
    lagged_stream = streams[0, :-1]
    correlation = np.corrcoef([*streams[:, 1:], lagged_stream])
    assert np.abs(correlation - np.eye(5)).max() < 4 / np.sqrt(SAMPLE_COUNT)


def test_sample_uniform_has_a_flat_histogram():
    counts, _ = np.histogram(sample_stream(0, 0), bins=10, range=(0, 1))
    np.testing.assert_allclose(counts / SAMPLE_COUNT, 0.1, atol=0.004)


def test_apply_dropout_preserves_the_mean_at_the_requested_rate():
    apply_dropout = jax.jit(hash_rng.apply_dropout, static_argnames="rate")
    output = np.asarray(apply_dropout(jax.random.key(0), np.ones(SAMPLE_COUNT), rate=0.15))
    np.testing.assert_allclose(np.mean(output == 0), 0.15, atol=0.005)
    np.testing.assert_allclose(output.mean(), 1, atol=0.005)
