"""A digest of a model's computation, so that editing its code invalidates cached results."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from jaximpute.locations import resolve_checkpoint_root
from jaximpute.training.fingerprint import compute_fingerprint
from jaximpute.training.hyperparameters import Design
from jaximpute.training.task import GradientTask, PyTree, Terms


def compute_program_digest(design: Design) -> str:
    """Return a digest of the StableHLO of each stage's initialisation, loss and gradient.

    Unlike a digest of source files, it covers helpers in any module and classes that are defined
    in a notebook. The programs are lowered but not compiled.
    """
    programs = []
    for task, data in design.stages(design.model, design.recipe):
        if isinstance(task, GradientTask):
            program = jax.jit(functools.partial(_compute_initial_gradient, task))
            programs.append(program.lower(jax.random.key(0), data).as_text())
    return compute_fingerprint(programs)


def isolate_checkpoints(options: dict[str, Any], design: Design) -> dict[str, Any]:
    """Give each version of a custom model's code its own checkpoint subdirectory.

    The loop matches checkpoints by the model's `repr`, which does not depend on its methods.

    Args:
      options: Keyword arguments of `train_many`.
      design: The design to be trained.

    Returns:
      `options`, with `checkpoints` replaced if it is set and the model is not built in.
    """
    is_built_in = type(design.model).__module__.startswith("jaximpute.")
    if options.get("checkpoints") is None or is_built_in:
        return options
    root = resolve_checkpoint_root(options["checkpoints"])
    digest = compute_program_digest(design)
    return options | {"checkpoints": f"{root}/code-{digest[:20]}"}


def _compute_initial_gradient(
    task: GradientTask, key: PRNGKeyArray, data: PyTree
) -> tuple[PyTree, Terms]:
    """Return the gradient and the loss terms of one example, at the initial parameters."""
    batch = jax.vmap(task.sample, in_axes=(0, None))(key[None], data)

    def compute_loss(params: PyTree) -> tuple[ArrayLike, Terms]:
        terms = task.loss(params, batch, key)
        return sum(term.total for term in terms.values()), terms

    return jax.grad(compute_loss, has_aux=True)(task.init_params(key, data))
