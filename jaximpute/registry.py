"""The registry of imputation methods, and the options and types that they share.

Each method has a `MethodSpec`, which gives its import path and its capabilities. A method's module
is imported only by `load_method`, so listing methods does not import JAX.
"""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from jaximpute.custom_methods import DesignFunction, call_design, is_custom_method, resolve_design
from jaximpute.errors import OptionError

if TYPE_CHECKING:
    from jaximpute.panel import Panel

# A network's size. "large" needs an accelerator.
Size = Literal["small", "large"]
# One entry per validation round: the step, the loss, its terms and the validation score.
History = tuple[dict[str, float], ...]
Callback = Callable[[dict[str, float]], object]


@dataclasses.dataclass(frozen=True)
class MethodSpec:
    """The import path and the capabilities of a method.

    Attributes:
      import_path: ``module:attribute`` of a classical method's fit function, or of a network's
        design function, which returns the model and its training recipe.
      is_network: Whether the method is trained with JAX.
      is_gaussian: Whether the fitted model is a Gaussian process, which provides posterior
        standard deviations and joint samples. It is unreliable at extreme values.
      is_causal: Whether a fill depends only on earlier observations.
      is_short_range: Whether the error at short gaps is no guide to the error at long ones. An
        ensemble uses such a method only for gaps about as long as those that were held out.
      requires_periods: Whether the method equals linear interpolation unless the panel has
        calendar periods.
      requires_whole_subjects: Whether a fill depends on all rows of its subject, however distant.
    """

    import_path: str
    _: dataclasses.KW_ONLY
    is_network: bool = False
    is_gaussian: bool = False
    is_causal: bool = False
    is_short_range: bool = False
    requires_periods: bool = False
    requires_whole_subjects: bool = False


def _make_network_spec(import_path: str) -> MethodSpec:
    return MethodSpec(import_path, is_network=True)


def _select_import_paths(specs: Mapping[str, MethodSpec], is_network: bool) -> dict[str, str]:
    """Return the import paths of the networks in `specs`, or of the classical methods, by name."""
    return {name: spec.import_path for name, spec in specs.items() if spec.is_network == is_network}


SERIES_METHODS = {
    "cellnet": _make_network_spec("jaximpute.models.cellnet:design"),
    "st-impute": _make_network_spec("jaximpute.models.st_impute:design"),
    "st-impute-published": _make_network_spec("jaximpute.models.st_impute:design_published"),
    "transformer": _make_network_spec("jaximpute.models.st_impute:design_transformer"),
    "saits": _make_network_spec("jaximpute.models.saits:design"),
    "brits": _make_network_spec("jaximpute.models.brits:design"),
    "gru-d": _make_network_spec("jaximpute.models.gru_d:design"),
    "gp-vae": _make_network_spec("jaximpute.models.gp_vae:design"),
    "naomi": _make_network_spec("jaximpute.models.naomi:design"),
    "gaussian": MethodSpec("jaximpute.classical.gaussian.model:Gaussian.fit", is_gaussian=True),
    "kalman": MethodSpec("jaximpute.classical.kalman:Kalman.fit"),
    "seasonal": MethodSpec(
        "jaximpute.classical.simple:Seasonal.fit", is_short_range=True, requires_periods=True
    ),
    "linear": MethodSpec("jaximpute.classical.simple:Linear.fit", is_short_range=True),
    "last": MethodSpec("jaximpute.classical.simple:Last.fit", is_causal=True),
    "mean": MethodSpec("jaximpute.classical.simple:Mean.fit", requires_whole_subjects=True),
}
CURVE_METHODS = {
    "sand": _make_network_spec("jaximpute.curves.models.sand:design"),
    "sand-paper": _make_network_spec("jaximpute.curves.models.sand_paper:design"),
    "vt": _make_network_spec("jaximpute.curves.models.sand_paper:design_vt"),
    "vtp": _make_network_spec("jaximpute.curves.models.sand_paper:design_vtp"),
    "cnp": _make_network_spec("jaximpute.curves.models.cnp:design"),
    "gain": _make_network_spec("jaximpute.curves.models.gain:design"),
    "pace": MethodSpec("jaximpute.curves.classical.covariance:fit_pace", is_gaussian=True),
    "face": MethodSpec("jaximpute.curves.classical.covariance:fit_face", is_gaussian=True),
    "mfpca": MethodSpec("jaximpute.curves.classical.covariance:fit_mfpca", is_gaussian=True),
    "mice": MethodSpec("jaximpute.curves.classical.mice:fit_mice"),
    "kernel": MethodSpec("jaximpute.curves.classical.smoothing:fit_kernel"),
}

NETWORKS = _select_import_paths(SERIES_METHODS, is_network=True)
CLASSICAL_METHODS = _select_import_paths(SERIES_METHODS, is_network=False)
CURVE_NETWORKS = _select_import_paths(CURVE_METHODS, is_network=True)
CURVE_CLASSICAL_METHODS = _select_import_paths(CURVE_METHODS, is_network=False)
CURVE_GAUSSIAN_METHODS = tuple(name for name, spec in CURVE_METHODS.items() if spec.is_gaussian)

# The first candidate of every series ensemble, and the reference in reports and comparisons.
BASELINE_METHOD = "linear"
# The series method that selects the pooling, and that gives joint samples their correlations.
GAUSSIAN_METHOD = "gaussian"
# The ensemble of BASELINE_METHOD, AUTO_CLASSICAL_METHODS and, on a large table, AUTO_NETWORK.
AUTO_METHOD = "auto"
AUTO_CLASSICAL_METHODS = ("seasonal", GAUSSIAN_METHOD)
AUTO_NETWORK = "cellnet"


class FittedMethod[**Inputs, Result](Protocol):
    """A method that has been fitted to standardised data."""

    def estimate(self, *args: Inputs.args, **kwargs: Inputs.kwargs) -> Result:
        """Return quantiles of a panel's masked cells for series, or values on a grid for curves."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of one fit. See `Imputer` for those that it shares with the estimators.

    Attributes:
      custom_design: The design function of a custom method, whose name is `method`.
      steps, batch_size: None selects the value in the method's recipe.
      skips_times: Whether the table is a sample of a few time ranges of a larger table.
      extend_sample: If the table is a sample of a larger array, a function from the sample's panel
        to the whole array's, on which the network is trained.
    """

    method: str
    custom_design: DesignFunction | None = None
    size: Size | None = None
    steps: int | None = None
    batch_size: int | None = None
    patience: int | None = None
    seed: int = 0
    independent: bool = False
    skips_times: bool = False
    extend_sample: Callable[[Panel], Panel] | None = None
    checkpoints: str | Path | None = None
    progress: bool = False
    hyperparameters: Mapping[str, Any] | None = None
    callback: Callback | None = None


def get_series_spec(name: str) -> MethodSpec:
    """Return the spec of the series method `name`. An unregistered name is a custom network."""
    if name in SERIES_METHODS:
        return SERIES_METHODS[name]
    return _make_network_spec(name)


def is_series_network(name: str) -> bool:
    """Return whether `name` is a built-in series network or a custom method."""
    return name in NETWORKS or is_custom_method(name)


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    """Raise `OptionError`, naming `option`, unless `value` is one of `choices`."""
    # A list, because `value` may be unhashable.
    if value not in list(choices):
        formatted_choices = ", ".join(map(str, choices))
        raise OptionError(f"Unknown {option} {value!r}. Choose from: {formatted_choices}.")


def check_method(method: str | DesignFunction, built_in_names: Collection[str]) -> None:
    """Raise `OptionError` unless `method` is in `built_in_names` or is an importable design."""
    if is_custom_method(method):
        resolve_design(method)
    elif method not in list(built_in_names):
        raise OptionError(
            f"Unknown method {method!r}. Choose from: {', '.join(built_in_names)}. "
            "A custom method has the form 'package.module:function'."
        )


def load_method(
    method: str | DesignFunction, import_paths: Mapping[str, str]
) -> Callable[..., Any]:
    """Import a method's fit function or design function.

    Args:
      method: A key of `import_paths`, or a custom design function or its import path.
      import_paths: The built-in methods to choose from, such as `NETWORKS`.

    Returns:
      The function. A custom design function is wrapped, so that its result is validated.

    Raises:
      OptionError: If `method` is unknown or cannot be imported.
    """
    check_method(method, import_paths)
    if callable(method) or is_custom_method(method):
        return functools.partial(call_design, method)
    return pkgutil.resolve_name(import_paths[method])
