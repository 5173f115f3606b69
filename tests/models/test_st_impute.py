import jax
import numpy as np
import pytest
from helpers import bisect_sparsegen
from model_inputs import apply_dense, generate_example, generate_params

from jaximpute.models.st_impute import STImpute

BATCH_SIZE = 3
LENGTH = 12
MODEL = STImpute(depth=2, heads=2, width=8, hidden_width=8, dropout_rate=0.5, lam=-1.0)


@pytest.fixture(scope="module")
def batch():
    return jax.device_get(generate_example(BATCH_SIZE, LENGTH, 3).batch)


def compute_fill(model, params, batch, key=None):
    return np.asarray(jax.jit(model.apply)({"params": params}, batch, key).quantiles)[..., 0]


def apply_layer_norm(params, x):
    standardised = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return standardised * params["scale"] + params["bias"]


def apply_reference_attention(model, params, x):
    """Apply multi-head self-attention with sparsegen or softmax."""
    query, key, value = (
        apply_dense(params[name], x).reshape(BATCH_SIZE, LENGTH, model.heads, -1).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = query @ key.mT / np.sqrt(query.shape[-1])
    mask = np.ones((LENGTH, LENGTH), bool)
    if model.mask_diagonal:
        np.fill_diagonal(mask, False)
    if model.sparse:
        weights = bisect_sparsegen(scores, model.lam, mask)
    else:
        weights = np.exp(scores) * mask
        weights /= weights.sum(-1, keepdims=True)
    return apply_dense(params["out"], (weights @ value).swapaxes(1, 2).reshape(x.shape))


def compute_reference_fill(model, params, batch):
    """Compute the paper's equations in NumPy, without dropout."""
    inputs = batch.values
    if model.mask_input:
        inputs = np.concatenate([inputs, batch.observed], -1)
    x = np.maximum(apply_dense(params["embed"], inputs), 0)
    if model.positions:
        angles = np.arange(LENGTH)[:, None] / 10_000 ** (np.arange(0, model.width, 2) / model.width)
        x = x + np.stack([np.sin(angles), np.cos(angles)], -1).reshape(LENGTH, model.width)
    for index in range(model.depth):
        layer = jax.tree.map(lambda leaf, index=index: leaf[index], params["layers"])
        attended = apply_reference_attention(model, layer["attention"], x)
        x = apply_layer_norm(layer["attention_norm"], x + attended)
        hidden = np.maximum(apply_dense(layer["expand"], x), 0)
        x = apply_layer_norm(layer["output_norm"], x + apply_dense(layer["contract"], hidden))
    return apply_dense(params["output"], x)


def test_st_impute_without_key_matches_reference_equations(batch):
    params = generate_params(MODEL, batch)
    expected = compute_reference_fill(MODEL, params, batch)
    np.testing.assert_allclose(compute_fill(MODEL, params, batch), expected, atol=1e-4)


@pytest.mark.parametrize("flag", ["sparse", "mask_diagonal", "mask_input", "positions"])
def test_st_impute_with_flag_disabled_matches_reference_equations(batch, flag):
    model = MODEL.clone(depth=1, **{flag: False})
    params = generate_params(model, batch)
    expected = compute_reference_fill(model, params, batch)
    np.testing.assert_allclose(compute_fill(model, params, batch), expected, atol=1e-4)


def test_st_impute_with_key_applies_dropout(batch):
    model = MODEL.clone(depth=1)
    params = generate_params(model, batch)
    without_dropout = compute_reference_fill(model, params, batch)

    fill = compute_fill(model, params, batch, jax.random.key(0))

    assert not np.allclose(fill, without_dropout, atol=1e-2)
