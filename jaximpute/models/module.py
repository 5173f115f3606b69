"""The base class of the series and curve networks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaximpute.ops.auto_sharding import auto_shard_method


class NetworkModule(nn.Module):
    """A Flax module that wraps the `__call__` and `losses` methods of its subclasses.

    The wrapped methods accept explicitly sharded arrays, and run under `matmul_precision`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for method_name in ("__call__", "losses"):
            if method_name in vars(cls):
                method = _use_module_precision(vars(cls)[method_name])
                setattr(cls, method_name, auto_shard_method(method))

    @property
    def matmul_precision(self) -> str | None:
        """The `jax.default_matmul_precision` of the module, unless the caller has set one.

        JAX's default rounds float32 operands to TF32 on recent GPUs, and to bfloat16 on TPUs.
        """
        return "float32"


def _use_module_precision(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` to run under the caller's matmul precision, or else under its module's."""

    @functools.wraps(method)
    def call_method(module: NetworkModule, *args: Any, **kwargs: Any) -> Any:
        precision = jax.config.values["jax_default_matmul_precision"] or module.matmul_precision
        with jax.default_matmul_precision(precision):
            return method(module, *args, **kwargs)

    return call_method
