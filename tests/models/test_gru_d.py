import jax
import numpy as np
from model_inputs import generate_example, generate_params

from jaximpute.models.gru_d import GRUD


def test_gru_d_is_causal():
    model = GRUD(width=4)
    batch = generate_example(1, 9, 3).batch
    variables = {"params": generate_params(model, batch)}
    changed_values = np.array(batch.values)
    changed_values[:, 5:] *= 9
    compute_fill = jax.jit(lambda batch: model.apply(variables, batch).fill)

    original = np.asarray(compute_fill(batch))
    changed = np.asarray(compute_fill(batch._replace(values=changed_values)))

    np.testing.assert_array_equal(changed[:, :5], original[:, :5])
    assert (changed[:, 5:] != original[:, 5:]).any()
