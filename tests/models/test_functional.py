"""The models as pure functions: `init`, `apply` and their derivatives."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from model_inputs import create_example, generate_params, generate_values

from jaximpute.errors import OptionError
from jaximpute.layers.reverse import reverse_only
from jaximpute.layers.stack import apply_stack
from jaximpute.models.base import miniature
from jaximpute.models.cellnet import CellNet
from jaximpute.models.saits import SAITS
from jaximpute.models.st_impute import STImpute
from jaximpute.training.task import Term, loss_and_gradient

MODEL = miniature(STImpute(lam=-1.0)).clone(depth=2)


@pytest.fixture(scope="module")
def batch():
    valid = np.arange(5) < np.array([[5], [3]])
    return create_example(generate_values(2, 5, 3), False, valid=valid).batch


def create_fill_function(model, batch):
    """Return the model's fills of `batch` as a function of the batch's values."""
    variables = {"params": generate_params(model, batch)}
    return lambda values: model.apply(variables, batch._replace(values=values)).fill


def test_init_with_output_applies_stacked_layers():
    class Affine(nn.Module):
        @nn.compact
        def __call__(self, x, layer_index):
            return x * self.param("factor", lambda key: jnp.array(2.0)) + layer_index

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            return apply_stack(self, "layers", Affine(parent=None), 3, x)

    output, _ = jax.jit(Stack().init_with_output)(jax.random.key(0), 1.0)

    assert output == ((1 * 2 + 0) * 2 + 1) * 2 + 2


def test_jitted_init_contains_no_matmul(batch):
    key = jax.random.key(0)
    assert "dot_general" not in jax.jit(MODEL.init).lower(key, batch).as_text()
    assert "dot_general" in jax.jit(MODEL.init_with_output).lower(key, batch).as_text()


def test_apply_rejects_params_of_other_depth(batch):
    variables = {"params": generate_params(MODEL, batch)}
    with pytest.raises(OptionError, match=r"has depth=4.* for depth=2"):
        jax.eval_shape(MODEL.clone(depth=4).apply, variables, batch)


@pytest.mark.slow
def test_fused_backward_pass_matches_forward_mode(batch):
    # Both modes share one jitted function, so its cached trace must depend on `reverse_only`.
    compute_fill = jax.jit(create_fill_function(MODEL, batch))
    with reverse_only():
        reverse_jacobian = jax.jit(jax.jacrev(compute_fill))(batch.values)
    forward_jacobian = jax.jit(jax.jacfwd(compute_fill))(batch.values)

    assert np.abs(reverse_jacobian).max() > 0.01
    np.testing.assert_allclose(forward_jacobian, reverse_jacobian, atol=1e-5)


def test_reverse_only_rejects_forward_mode(batch):
    compute_fill = create_fill_function(MODEL, batch)
    with reverse_only(), pytest.raises(TypeError, match="forward-mode"):
        jax.jit(jax.jacfwd(compute_fill)).lower(batch.values)


@pytest.mark.parametrize(
    "model", [STImpute(), SAITS(), CellNet(heads=2)], ids=["st-impute", "saits", "cellnet"]
)
def test_apply_uses_custom_vjp_only_in_training(batch, model):
    compute_fill = create_fill_function(miniature(model), batch)
    training_jaxprs = []

    def compute_terms(values):
        training_jaxprs.append(jax.make_jaxpr(compute_fill)(values))
        return {"total": Term.of(jnp.square(values))}

    inference_jaxpr = jax.make_jaxpr(compute_fill)(batch.values)
    jax.eval_shape(lambda values: loss_and_gradient(compute_terms, values), batch.values)

    assert "custom_vjp" not in str(inference_jaxpr)
    assert "custom_vjp" in str(training_jaxprs[0])
