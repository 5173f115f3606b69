"""The sparse layers under `jax.export` and `checkify`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bisect_entmax, bisect_sparsegen, set_default_kernel
from jax.experimental import checkify

from jaximpute.layers.attention import sparse_attention
from jaximpute.layers.sparsegen import entmax, sparsemax, sparsemax_loss

SCORES = np.random.default_rng(0).standard_normal((3, 9), np.float32)
ALPHAS = (1.5, 1.2, 3)


def apply_layers(scores):
    """Return the output of every sparse layer, with each of the entmax solvers."""
    # Derived from `scores`, the labels and the lengths are mapped under `jax.vmap` too.
    labels = jnp.int32(0) * scores.argmax(-1)
    x = scores[..., None, None]
    attended = sparse_attention(
        x, x, x, is_causal=True, local_window_size=3, key_value_seq_lengths=labels + 4
    )
    entmax_weights = [entmax(scores, alpha) for alpha in ALPHAS]
    return sparsemax(scores), *entmax_weights, sparsemax_loss(scores, labels), attended[..., 0, 0]


def compute_references(scores):
    """Return the outputs of `apply_layers` in float64."""
    indices = np.arange(scores.shape[-1])
    diagonals = indices - indices[:, None]
    mask = (diagonals <= 0) & (diagonals >= -3) & (indices < 4)
    attention_weights = bisect_sparsegen(scores[..., None] * scores[:, None], where=mask)
    attended = (attention_weights * scores[:, None]).sum(-1)

    weights = bisect_sparsegen(scores)
    targets = np.float64(indices == 0)
    losses = ((targets - scores) ** 2 - (weights - scores) ** 2).sum(-1) / 2
    entmax_weights = [bisect_entmax(scores, alpha) for alpha in ALPHAS]
    return weights, *entmax_weights, losses, attended


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_export_with_a_symbolic_shape_bypasses_a_tuned_kernel():
    set_default_kernel("sparsemax", 64)
    scores_type = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), "float32")
    export = jax.export.export(jax.jit(apply_layers), platforms=("cpu", "cuda", "tpu"))
    outputs = export(scores_type).call(SCORES)
    for actual, expected in zip(outputs, compute_references(np.float64(SCORES)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_checkify_accepts_every_loop_under_vmap():
    _, outputs = jax.eval_shape(checkify.checkify(jax.vmap(apply_layers)), SCORES)
    assert outputs[0].shape == (3, 9)


@pytest.mark.slow
def test_checkify_finds_no_nan_in_masked_rows():
    mask = np.arange(9) < np.array([[9], [4], [0]])

    @jax.vmap
    def project_rows(scores, mask):
        return sparsemax(scores, where=mask), entmax(scores, where=mask)

    error, outputs = jax.jit(checkify.checkify(project_rows, checkify.all_checks))(SCORES, mask)
    assert error.get() is None
    expected = [bisect_sparsegen(SCORES, 0, mask), bisect_entmax(SCORES, 1.5, mask)]
    np.testing.assert_allclose(outputs, expected, atol=1e-6)
