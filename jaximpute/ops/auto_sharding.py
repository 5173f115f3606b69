"""Decorators that run a layer under Auto mesh axes when its caller's axes are Explicit.

With Explicit axes, JAX rejects every operation whose output sharding is ambiguous, such as a scan
or a gather along a sharded axis. Under Auto axes the compiler inserts the collectives instead, so
one implementation supports any sharding of the inputs and the parameters. Without Explicit axes,
the decorators do not change the traced program.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding

type PyTree = Any


def auto_shard[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` accept explicitly sharded arrays.

    Its outputs are sharded like its first array argument.
    """

    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> PyTree:
        mesh = _find_explicit_mesh((args, kwargs))
        if mesh is None:
            return function(*args, **kwargs)
        return _call_with_auto_axes(function, mesh, args, kwargs)

    return cast(Function, call_function)


def auto_shard_method[Method: Callable[..., Any]](method: Method) -> Method:
    """Apply `auto_shard` to a method of a Linen module, and to the module's variables.

    New variables are replicated.
    """
    import flax.linen as nn  # The functional layers must be importable without Flax.

    @functools.wraps(method)
    def call_method(module: nn.Module, *args: Any, **kwargs: Any) -> PyTree:
        mesh = _find_explicit_mesh((args, kwargs))
        if mesh is None or module.scope is None:
            return method(module, *args, **kwargs)

        def replicate_variables(variables: PyTree) -> PyTree:
            replicated = NamedSharding(mesh, jax.P())
            with jax.sharding.use_abstract_mesh(mesh):
                return _map_arrays(lambda array: jax.reshard(array, replicated), variables)

        def call_lifted(*args: Any, **kwargs: Any) -> PyTree:
            lifted_method = nn.map_variables(
                method, True, _cast_to_current_mesh, replicate_variables, mutable=True
            )
            with _cast_rngs(module.scope):
                return lifted_method(module, *args, **kwargs)

        return _call_with_auto_axes(call_lifted, mesh, args, kwargs)

    return cast(Method, call_method)


def _find_explicit_mesh(arguments: PyTree) -> AbstractMesh | None:
    """Return the context's mesh, or else that of `arguments`, if it has Explicit axes."""
    context_mesh = jax.sharding.get_abstract_mesh()
    if not context_mesh.empty:
        return context_mesh if context_mesh.explicit_axes else None
    meshes = (jax.typeof(array).sharding.mesh for array in _list_arrays(arguments))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _call_with_auto_axes(
    function: Callable[..., PyTree], mesh: AbstractMesh, args: PyTree, kwargs: PyTree
) -> PyTree:
    """Call `function` with the Explicit axes of `mesh` made Auto, and reshard its outputs."""
    auto_mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto_mesh):
        outputs = function(*_cast_to_current_mesh(args), **_cast_to_current_mesh(kwargs))
    inputs = _list_arrays((args, kwargs))

    def shard_output(output: Array) -> Array:
        spec = _match_spec(output.shape, inputs[0]) if inputs else jax.P()
        return jax.reshard(output, NamedSharding(mesh, spec))

    return _map_arrays(shard_output, outputs)


def _match_spec(shape: tuple[int, ...], reference: Array) -> jax.P:
    """Return a spec for `shape` that copies the sharding of `reference`.

    It covers the leading axes that have equal sizes, or all axes after the first if `shape` is that
    of a stack of arrays like `reference`.
    """
    spec = jax.typeof(reference).sharding.spec
    if shape[1:] == reference.shape:
        return jax.P(None, *spec)
    common_rank = 0
    for size, reference_size in zip(shape, reference.shape, strict=False):
        if size != reference_size:
            break
        common_rank += 1
    return jax.P(*spec[:common_rank])


def _cast_to_current_mesh(tree: PyTree) -> PyTree:
    """Retype each array for the context's Auto mesh, where the compiler chooses the sharding."""
    return _map_arrays(lambda array: jax.reshard(array, jax.P()), tree)


@contextlib.contextmanager
def _cast_rngs(scope: Any) -> Iterator[None]:
    """Retype the keys of a Flax scope for the current mesh. No lifted transformation maps them."""
    rngs = scope.rngs
    scope.rngs = _cast_to_current_mesh(rngs)
    try:
        yield
    finally:
        scope.rngs = rngs


def _map_arrays(function: Callable[[Array], Array], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf) if isinstance(leaf, Array) else leaf, tree)


def _list_arrays(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)]
