import jax
import numpy as np
import pytest
from helpers import bisect_sparsegen
from model_inputs import apply_dense, create_example, generate_params, generate_values

from jaximpute.errors import OptionError
from jaximpute.layers.reverse import reverse_only
from jaximpute.models.base import compute_label_terms, miniature
from jaximpute.models.cellnet import CellNet
from jaximpute.models.saits import SAITS
from jaximpute.models.st_impute import STImpute
from jaximpute.training.task import loss_and_gradient

# The second window has three steps and two of padding.
VALID = np.arange(5) < np.array([[5], [3]])


@pytest.fixture(scope="module")
def batch():
    return jax.device_get(create_example(generate_values(2, 5, 3), False, valid=VALID).batch)


def test_attention_maps_of_first_layer_match_reference(batch):
    model = miniature(STImpute(lam=-1.0, positions=False)).clone(depth=2)
    params = generate_params(model, batch)
    inputs = np.concatenate([batch.values, batch.observed], -1)
    tokens = np.maximum(apply_dense(params["embed"], inputs), 0)
    first_attention = jax.tree.map(lambda leaf: leaf[0], params["layers"]["attention"])
    query = apply_dense(first_attention["query"], tokens).reshape(2, 5, 2, 4)
    key = apply_dense(first_attention["key"], tokens).reshape(2, 5, 2, 4)
    mask = VALID[:, None, None] & VALID[:, None, :, None] & ~np.eye(5, dtype=bool)
    expected = bisect_sparsegen(np.einsum("bqhd,bkhd->bhqk", query, key) / 2, -1.0, mask)

    with reverse_only():
        maps = np.asarray(jax.jit(model.attention_maps)(params, batch))

    assert maps.shape == (2, 2, 2, 5, 5)
    np.testing.assert_allclose(maps[:, 0], expected, atol=1e-5)
    assert not np.allclose(maps[:, 1], expected, atol=0.01)


@pytest.mark.parametrize(
    ("model", "layer_count"), [(SAITS(), 2), (CellNet(heads=2), 1)], ids=["saits", "cellnet"]
)
def test_attention_maps_sum_to_one_over_other_valid_steps(batch, model, layer_count):
    model = miniature(model)

    maps = np.asarray(jax.jit(model.attention_maps)(generate_params(model, batch), batch))

    assert maps.shape == (2, layer_count, 2, 5, 5)
    expected_sums = np.broadcast_to(VALID[:, None, None], maps.shape[:-1])
    np.testing.assert_allclose(maps.sum(-1), expected_sums, atol=1e-5)
    assert not maps[1, ..., 3:].any()
    assert not maps.diagonal(axis1=-2, axis2=-1).any()


def test_attention_maps_reject_model_without_attention(batch):
    model = miniature(CellNet())
    with pytest.raises(OptionError, match="no attention over time"):
        jax.eval_shape(model.attention_maps, generate_params(model, batch), batch)


@pytest.mark.parametrize(
    ("outputs", "labelled", "expected_loss"),
    [
        pytest.param([[0, 0], [50, -50], [0, 0]], [True, False, True], np.log(2), id="classes"),
        pytest.param([[3], [50], [0]], [True, False, True], 1.0, id="regression"),
        pytest.param([[0, 0], [50, -50], [0, 0]], [False, False, False], 0.0, id="no-labels"),
    ],
)
def test_compute_label_terms_ignores_unlabelled_windows(batch, outputs, labelled, expected_loss):
    batch = batch._replace(labels=np.array([1.0, 1.0, 0.0]), labelled=np.array(labelled))

    @jax.jit
    def compute_loss_and_gradient(outputs):
        return loss_and_gradient(lambda x: compute_label_terms(x, batch), outputs)

    loss, gradient = jax.device_get(compute_loss_and_gradient(np.array(outputs, np.float32)))

    assert loss == pytest.approx(expected_loss)
    assert not gradient[1].any()
