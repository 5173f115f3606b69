import jax
import numpy as np
from model_inputs import apply_dense, generate_example, generate_params
from scipy.special import expit

from jaximpute.models.brits import BRITS

WIDTH = 4
VARIABLE_COUNT = 3


def compute_decay(rates):
    return np.exp(-np.maximum(rates, 0))


def run_reference_rits(params, values, observed):
    """Compute one direction's estimates by the paper's recurrence, one step at a time."""
    history_kernel, state_gate_kernel = np.split(params["from_state"], [VARIABLE_COUNT], axis=1)
    feature_kernel = params["across"] - np.diag(params["across"].diagonal())
    history_bias, feature_bias = params["biases"]
    hidden = np.zeros(WIDTH)
    cell = np.zeros(WIDTH)
    time_gaps = np.zeros(VARIABLE_COUNT)
    estimates = []
    for value, mask in zip(values, observed, strict=True):
        hidden = hidden * compute_decay(apply_dense(params["state_decay"], time_gaps))
        history_estimate = hidden @ history_kernel + history_bias
        feature_estimate = np.where(mask, value, history_estimate) @ feature_kernel + feature_bias
        variable_decay = compute_decay(time_gaps * params["decay_rate"] + params["decay_bias"])
        weight = expit(apply_dense(params["blend"], np.append(variable_decay, mask)))
        estimate = weight * feature_estimate + (1 - weight) * history_estimate
        estimates.append(estimate)

        gates = np.where(mask, value, estimate) @ params["to_gates"] + hidden @ state_gate_kernel
        gates += apply_dense(params["mask_gates"], mask)
        input_gate, forget_gate, candidate, output_gate = np.split(gates, 4)
        cell = expit(forget_gate) * cell + expit(input_gate) * np.tanh(candidate)
        hidden = expit(output_gate) * np.tanh(cell)
        time_gaps = np.where(mask, 1, time_gaps + 1)
    return np.array(estimates)


def test_brits_matches_reference_recurrence():
    model = BRITS(width=WIDTH)
    batch = generate_example(1, 9, VARIABLE_COUNT).batch
    params = generate_params(model, batch)
    values = np.asarray(batch.values)[0]
    observed = np.asarray(batch.observed)[0]
    forward = run_reference_rits(params["forward"], values, observed)
    backward = run_reference_rits(params["backward"], values[::-1], observed[::-1])[::-1]

    output = jax.jit(model.apply)({"params": params}, batch)

    np.testing.assert_allclose(output.fill[0], (forward + backward) / 2, atol=1e-5)
