"""Parsing and validation that `CurveImputer` and ``jaximpute curves`` share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaximpute import registry
from jaximpute.calibration.conformal import check_level
from jaximpute.errors import DataError, OptionError
from jaximpute.estimators.base import (
    is_fitted,
)
from jaximpute.estimators.options import get_parse_options
from jaximpute.registry import check_choice
from jaximpute.tables.adapters import wrap_table
from jaximpute.tables.parse_options import as_tuple
from jaximpute.tables.points import Points

if TYPE_CHECKING:
    from jaximpute.estimators.curve_imputer import CurveImputer

# The methods that take covariates, and give curve bands, derivatives, draws and components.
_METHODS_WITH_PRIOR = ("sand", *registry.CURVE_GAUSSIAN_METHODS)


def read_points(imputer: CurveImputer, data: Any) -> Points:
    """Parse the id, time, value and covariate columns of `data`. This needs no fit."""
    # Decides the kind of time if no row of `data` has one.
    time_kind = imputer.fitted_.axes.time_kind if is_fitted(imputer) else "number"
    columns = (imputer.id, imputer.time, imputer.value, *as_tuple(imputer.covariates))
    column_names = [str(column) for column in columns]
    return Points.read(wrap_table(data).frame, column_names, get_parse_options(imputer), time_kind)


def check_request(
    imputer: CurveImputer,
    level: float = 0.9,
    band: str = "reading",
    derivative: int = 0,
    draws: bool = False,
    components: bool = False,
) -> None:
    """Check that `imputer` supports some outputs. A caller can do so before a slow fit.

    Args:
      level, band, derivative: As for `predict`.
      draws: Whether `sample` is needed.
      components: Whether `components` is needed.

    Raises:
      DataError: If `draws` is set and an input column is named ``draw``.
      OptionError: If an argument is invalid, or the method or the fitted model lacks an output.
    """
    check_level(level)
    check_choice("band", band, ("reading", "curve"))
    check_choice("derivative", derivative, (0, 1))
    if draws:
        check_column_names(imputer, "draw")
    if band == "curve":
        _check_has_posterior(imputer, "band for the curve")
    if derivative:
        _check_has_posterior(imputer, "derivative")
    if draws:
        _check_has_posterior(imputer, "draws")
    if components:
        _check_has_posterior(imputer, "components")


def check_method_has_prior(imputer: CurveImputer, feature: str) -> None:
    """Raise `OptionError` about `feature` unless the method has a Gaussian prior."""
    if imputer.method not in _METHODS_WITH_PRIOR:
        raise OptionError(
            f"The method {imputer.method!r} has no {feature}. "
            f"Choose from: {', '.join(_METHODS_WITH_PRIOR)}."
        )


def _check_has_posterior(imputer: CurveImputer, feature: str) -> None:
    """Raise `OptionError` about `feature` unless the method, and any fit, give a posterior."""
    check_method_has_prior(imputer, feature)
    if is_fitted(imputer) and imputer.fitted_.basis is None:
        raise OptionError(
            f"This model has no {feature}: release 0.2.0 saved it, or no subject had two "
            "readings. Fit it again."
        )


def check_column_names(imputer: CurveImputer, *output_names: str) -> None:
    """Raise `DataError` if an input column has the name of a column that the output adds."""
    for name in output_names:
        if name in (imputer.id, imputer.time, imputer.value):
            raise DataError(
                f"The output has a column named {name}, so the id, time or value column "
                "cannot have that name. Rename it."
            )
