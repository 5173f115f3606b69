import jax
import numpy as np
import pytest
from model_inputs import create_example, generate_params, generate_values

from jaximpute.models.cellnet import CellNet
from jaximpute.training.batch import Batch

LENGTH = 9
PADDED_LENGTH = 12


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((1, 0), id="one-variable"),
        pytest.param((1, 2), id="one-variable-attention", marks=pytest.mark.slow),
        pytest.param((7, 2), id="low-rank-grouped-attention", marks=pytest.mark.slow),
    ],
)
def padded_and_unpadded_outputs(request):
    """Apply one model to a window with padding, and to the same window without it."""
    variable_count, heads = request.param
    model = CellNet(label_outputs=2, depth=2, width=8, heads=heads, most_paired=4, rank=3)
    values = generate_values(1, PADDED_LENGTH, variable_count)
    padded_batch = create_example(values, False, valid=np.arange(PADDED_LENGTH) < LENGTH).batch
    unpadded_batch = create_example(values[:, :LENGTH], False).batch
    padded_params = generate_params(model, padded_batch, stddev=0.2)
    unpadded_params = padded_params | {"position": padded_params["position"][:LENGTH]}

    apply_model = jax.jit(model.apply)
    padded = apply_model({"params": padded_params}, padded_batch)
    unpadded = apply_model({"params": unpadded_params}, unpadded_batch)
    return jax.device_get((padded, unpadded))


def test_cellnet_quantiles_are_ordered(padded_and_unpadded_outputs):
    padded, _ = padded_and_unpadded_outputs
    assert (np.diff(padded.quantiles) >= 0).all()


def test_cellnet_ignores_padding(padded_and_unpadded_outputs):
    padded, unpadded = padded_and_unpadded_outputs
    np.testing.assert_allclose(
        padded.quantiles[:, :LENGTH], unpadded.quantiles, rtol=1e-3, atol=1e-3
    )
    np.testing.assert_allclose(padded.label, unpadded.label, atol=1e-4)


@pytest.mark.parametrize("heads", [0, 2])
def test_cellnet_cost_is_linear_in_variable_count(heads):
    model = CellNet(depth=1, width=8, heads=heads)

    def count_flops(variable_count):
        batch = jax.eval_shape(Batch.of, generate_values(1, LENGTH, variable_count))
        variables = jax.eval_shape(model.init, jax.random.key(0), batch)
        return jax.jit(model.apply).lower(variables, batch).cost_analysis()["flops"]

    assert count_flops(512) < 4.1 * count_flops(128)
