import chex
import jax
import jax.numpy as jnp

from jaximpute.training.step import _scan_flattened
from jaximpute.training.task import Losses, Settings, TrainState


def test_scan_flattened_matches_lax_scan():
    params = {"kernel": jnp.arange(6.0).reshape(2, 3), "bias": jnp.ones(3)}
    state = TrainState(params, moments=jnp.int32(0), settings=Settings(jnp.float32(0.5), {}))

    def run_step(state, factor):
        params = {
            "kernel": state.params["kernel"] * factor,
            "bias": state.params["bias"] + state.params["kernel"][1],
        }
        losses = Losses(params["bias"].sum(), {"first": factor, "second": params["kernel"][0, 1]})
        return state._replace(params=params, moments=state.moments + 1), losses

    factors = jnp.array([2.0, -1.0, 0.5])
    expected = jax.lax.scan(run_step, state, factors)
    chex.assert_trees_all_equal(_scan_flattened(run_step, state, factors), expected)
