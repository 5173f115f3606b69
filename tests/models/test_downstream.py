import jax
import numpy as np
from model_inputs import generate_example, generate_params

from jaximpute.models.downstream import LabelPredictor


def test_label_predictor_reads_only_valid_steps():
    model = LabelPredictor(label_outputs=2, width=4)
    batch = generate_example(1, 9, 3).batch._replace(valid=np.arange(9)[None] < 6)
    variables = {"params": generate_params(model, batch)}
    apply_model = jax.jit(model.apply)

    def predict_with_offset(steps):
        values = np.array(batch.values)
        values[:, steps] += 1
        return np.asarray(apply_model(variables, batch._replace(values=values)).label)

    expected = predict_with_offset([])

    np.testing.assert_array_equal(predict_with_offset([6, 7, 8]), expected)
    assert not np.allclose(predict_with_offset([5]), expected)
