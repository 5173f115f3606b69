"""The tags that identify classes in a saved model.

A tag never changes, so its class may be moved or renamed. A change to a class's fields, or to what
it computes from them, needs a step in `migrations.STEPS`.
"""

from __future__ import annotations

import pkgutil

import flax.linen as nn

from jaximpute import registry
from jaximpute.errors import SavedModelError

# Each tag's class, as an import path relative to the `jaximpute` package.
CLASSES = {
    "imputer": "estimators.imputer:Imputer",
    "fitted-series": "series.fitted_series:FittedSeries",
    "schema": "tables.schema:Schema",
    "encoding": "tables.encoding:Encoding",
    "amount": "tables.kinds:Continuous",
    "count": "tables.kinds:Count",
    "state": "tables.kinds:Categorical",
    "angle": "tables.kinds:Angle",
    "total": "tables.kinds:Cumulative",
    "time-grid": "tables.grid:Grid",
    "scaling": "tables.scaling:Scaling",
    "gap-rules": "series.diagnostics.gap_rules:GapRules",
    "unobserved-levels": "series.diagnostics.absence:UnobservedLevels",
    "reset-schedule": "series.diagnostics.resets:ResetSchedule",
    "constraints": "series.constraints.relations:Constraints",
    "order": "series.constraints.relations:Order",
    "identity": "series.constraints.relations:Identity",
    "filler": "series.ensemble:Ensemble",
    "candidate": "series.candidates:Candidate",
    "widening": "series.variance_model:VarianceModel",
    "marginal-model": "series.marginals.model:MarginalModel",
    "marginal": "series.marginals.distribution:Marginal",
    "censored-regression": "calibration.censored_regression:CensoredRegression",
    "side-by-side": "series.pooling:SubjectsAsColumns",
    "common-course": "series.pooling:SharedTrend",
    "gaussian": "classical.gaussian.model:Gaussian",
    "gaussian-grid": "classical.gaussian.grid:Grid",
    "gaussian-rests": "classical.gaussian.periodic_floor:PeriodicFloor",
    "gaussian-scales": "classical.gaussian.scaler:Scaler",
    "gaussian-warp": "classical.gaussian.warp:Warp",
    "gaussian-prior": "classical.gaussian.prior:Prior",
    "gaussian-shapes": "classical.gaussian.spectra:SpectralDictionary",
    "label-code": "series.labels:LabelEncoder",
    "calibration": "calibration.conformal:Calibration",
    "mean": "classical.simple:Mean",
    "last": "classical.simple:Last",
    "linear": "classical.simple:Linear",
    "seasonal": "classical.simple:Seasonal",
    "kalman": "classical.kalman:Kalman",
    "network": "network:Network",
    "optimizer": "training.optimizers:Optimizer",
    "unsaved-optimizer": "training.optimizers:UnsavedOptimizer",
    "gap-mix": "training.hiding:GapMix",
    "cellnet": "models.cellnet:CellNet",
    "st-impute": "models.st_impute:STImpute",
    "saits": "models.saits:SAITS",
    "brits": "models.brits:BRITS",
    "gru-d": "models.gru_d:GRUD",
    "gp-vae": "models.gp_vae:GPVAE",
    "naomi": "models.naomi:NAOMI",
    "curve-imputer": "estimators.curve_imputer:CurveImputer",
    "fitted-curves": "curves.fitted_curves:FittedCurves",
    "axes": "curves.axes:Axes",
    "value-scale": "curves.scales:ValueScale",
    "time-scale": "curves.scales:TimeScale",
    "covariates": "curves.covariates:Covariates",
    "numeric-covariate": "curves.covariates:NumericCovariate",
    "categorical-covariate": "curves.covariates:CategoricalCovariate",
    "basis": "curves.components:ComponentBasis",
    "gaussian-curves": "curves.classical.gaussian:GaussianCurves",
    "kernel-smoother": "curves.classical.smoothing:KernelSmoother",
    "mice": "curves.classical.mice:ChainedEquations",
    "curve-network": "curves.network:CurveNetwork",
    "sand": "curves.models.sand:Sand",
    "sand-paper": "curves.models.sand_paper:PaperSand",
    "cnp": "curves.models.cnp:CNP",
    "gain": "curves.models.gain:GAIN",
}
_TAG_BY_IMPORT_PATH = {f"jaximpute.{path}": tag for tag, path in CLASSES.items()}


def get_tag(cls: type) -> str:
    """Return the tag under which instances of `cls` are saved.

    Args:
      cls: A dataclass, a named tuple or an estimator.

    Returns:
      Its tag in `CLASSES`. If it has none, its name if it is defined beside a built-in network, or
      otherwise its import path.
    """
    import_path = f"{cls.__module__}:{cls.__qualname__}"
    if import_path in _TAG_BY_IMPORT_PATH:
        return _TAG_BY_IMPORT_PATH[import_path]
    if cls.__module__ in _list_network_modules():
        return cls.__name__
    return import_path


def resolve_tag(tag: str) -> type:
    """Import the built-in class with this `tag`.

    Args:
      tag: A key of `CLASSES`, or the name of a Flax module that is defined beside a built-in
        network.

    Returns:
      The class.

    Raises:
      SavedModelError: If no built-in class has the tag.
    """
    if tag in CLASSES:
        return pkgutil.resolve_name(f"jaximpute.{CLASSES[tag]}")
    for module_name in _list_network_modules():
        cls = getattr(pkgutil.resolve_name(module_name), tag, None)
        if isinstance(cls, type) and issubclass(cls, nn.Module):
            return cls
    raise SavedModelError(
        f"The model contains a {tag!r}, which this jaximpute does not know. Upgrade jaximpute."
    )


def _list_network_modules() -> list[str]:
    """Return the names of the Python modules that define the built-in networks."""
    import_paths = (registry.NETWORKS | registry.CURVE_NETWORKS).values()
    return [import_path.partition(":")[0] for import_path in import_paths]
