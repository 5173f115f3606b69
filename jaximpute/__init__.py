"""Fill the gaps in time series and sparse curves, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaximpute.estimators.comparison import compare
    from jaximpute.estimators.curve_imputer import CurveImputer
    from jaximpute.estimators.imputer import Imputer, impute
    from jaximpute.estimators.inspection import inspect
    from jaximpute.saving.records import load

__all__ = ["CurveImputer", "Imputer", "compare", "impute", "inspect", "load"]

# The build reads the distribution's version from this line.
__version__ = "0.2.0"

# The public names are imported lazily, so that `jaximpute.layers` does not require pandas and
# `jaximpute --help` starts quickly.
_MODULE_BY_NAME = {
    "CurveImputer": "estimators.curve_imputer",
    "Imputer": "estimators.imputer",
    "compare": "estimators.comparison",
    "impute": "estimators.imputer",
    "inspect": "estimators.inspection",
    "load": "saving.records",
}


def __getattr__(name: str) -> Any:
    """Import a public name from the module that defines it."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'jaximpute' has no attribute {name!r}")
    module = importlib.import_module(f"jaximpute.{_MODULE_BY_NAME[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    """List the module's attributes, including those not yet imported."""
    return sorted({*globals(), *__all__})
