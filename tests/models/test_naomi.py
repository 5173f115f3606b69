import jax
import numpy as np
from model_inputs import generate_example, generate_params

from jaximpute.models.naomi import NAOMI


def find_updated_modules(gradients):
    """Return the names of the top-level modules that have a nonzero gradient."""
    return {
        name
        for name, module_gradients in gradients.items()
        if any(np.any(leaf) for leaf in jax.tree.leaves(module_gradients))
    }


def test_compute_adversarial_losses_separates_critic_and_generator_gradients():
    model = NAOMI(width=4, hidden_width=4, strides=(1,))
    example = generate_example(1, 9, 3)

    def compute_losses(params):
        terms = model.apply({"params": params}, example, method="compute_adversarial_losses")
        return {name: term.total for name, term in terms.items()}

    params = generate_params(model, example.batch)
    gradients = jax.device_get(jax.jit(jax.jacrev(compute_losses))(params))

    assert find_updated_modules(gradients["critic"]) == {"critic"}
    assert find_updated_modules(gradients["generator"]) == set(params) - {"critic"}
