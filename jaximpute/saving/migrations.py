"""Upgrades of saved records from the version that any release wrote to the current one.

A step maps the fields of one version to those of the next. It operates on plain data, and states
the field names and constants of its version as literals. It must not import them: the current code
may have changed them since.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from jaximpute.errors import SavedModelError

Fields = dict[str, Any]
Step = Callable[[Fields], Fields]


class Record(NamedTuple):
    """A saved object before it is instantiated.

    Attributes:
      tag: Identifies the class. See `tags.CLASSES`.
      version: The version of the tag's fields, from 1.
      fields: Plain data and other records, by field name.
    """

    tag: str
    version: int
    fields: Fields


def upgrade_record(record: Record) -> Record:
    """Apply the steps from the record's version to the current one.

    Args:
      record: A record as it was saved. The records in its fields are not upgraded.

    Returns:
      The record at its tag's current version.

    Raises:
      SavedModelError: If the record's version is newer than the current one.
    """
    current_version = get_current_version(record.tag)
    if record.version > current_version:
        raise SavedModelError(
            f"The model's {record.tag!r} has the newer version {record.version}, and this "
            f"jaximpute reads up to version {current_version}. Upgrade jaximpute."
        )
    fields = record.fields
    for step in STEPS.get(record.tag, ())[record.version - 1 :]:
        fields = step(dict(fields))
    return Record(record.tag, current_version, fields)


def get_current_version(tag: str) -> int:
    """Return the version at which records with this `tag` are saved."""
    return 1 + len(STEPS.get(tag, ()))


def get_format_1_tag(class_name: str, tags: Collection[str]) -> str:
    """Return the tag of a record in format 1, which identified records by their class names.

    Args:
      class_name: The name that format 1 saved.
      tags: The built-in tags.

    Returns:
      One of `tags`, or `class_name` itself if the class was the user's own.
    """
    if class_name in _FORMAT_1_TAGS:
        return _FORMAT_1_TAGS[class_name]
    if class_name.lower() in tags:
        return class_name.lower()
    return class_name


def _add_fields(**values: Any) -> Step:
    """Return a step that adds fields with constant values."""
    return lambda fields: fields | values


def _rename_fields(**new_names: str) -> Step:
    """Return a step that renames fields. Each argument is ``old_name="new_name"``."""
    return lambda fields: {new_names.get(name, name): value for name, value in fields.items()}


def _remove_budget(fields: Fields) -> Fields:
    """Drop the `budget` field."""
    return {name: value for name, value in fields.items() if name != "budget"}


def _convert_state_to_method(fields: Fields) -> Fields:
    """Replace a candidate's `state`, a bare array for a classical method, with a record."""
    state = fields.pop("state")
    if isinstance(state, Record):
        return fields | {"method": state}
    fields_by_method = {
        "kalman": {"ratios": state, "least_readings": 3},
        "seasonal": {"cycles": 3},
    }
    method_name = fields["name"]
    return fields | {"method": Record(method_name, 1, fields_by_method.get(method_name, {}))}


def _reshape_factors(fields: Fields) -> Fields:
    """Give a calibration's `factors` the axes (gap kind, gap length, level)."""
    return {"levels": np.arange(100) / 100, "factors": fields["factors"].reshape(3, 5, 100)}


def _convert_factors_to_calibration(fields: Fields) -> Fields:
    """Replace the `factors` of fitted curves with a calibration record."""
    factors = fields.pop("factors")
    if factors is None:
        return fields | {"calibration": None}
    calibration_fields = {"levels": np.arange(100) / 100, "factors": factors.reshape(1, 1, 100)}
    return fields | {"calibration": Record("calibration", 2, calibration_fields)}


def _convert_choice_to_weights(fields: Fields) -> Fields:
    """Replace `choice`, one method index per variable and gap kind, with one-hot weights."""
    weights = np.eye(len(fields["candidates"]))[fields.pop("choice")]
    variable_count = len(weights)
    return fields | {
        "longest": fields["longest"][:, None].repeat(variable_count, 1),
        "weights": weights,
        "widening": None,
        "horizon": np.full(variable_count, np.inf),
    }


def _add_standard_errors(fields: Fields) -> Fields:
    """Add a `mae_error` column of NaN to the report."""
    report = fields["report"]
    standard_errors = [np.nan] * len(report["mae"])
    return fields | {"report": report | {"mae_error": standard_errors}}


def _add_encoding(fields: Fields) -> Fields:
    """Encode every column as continuous, with a lower bound of 0 if its minimum is not negative."""
    minimums = fields["scaling"].fields["least"]
    quantities = []
    for minimum in minimums:
        lower_bound = 0.0 if minimum >= 0 else -np.inf
        quantities.append(Record("amount", 1, {"low": lower_bound, "high": np.inf}))
    encoding_fields = {"quantities": tuple(quantities), "first": np.arange(len(minimums))}
    return fields | {"encoding": Record("encoding", 1, encoding_fields)}


def _add_is_named(fields: Fields) -> Fields:
    """Infer `is_named`: the columns of an array were saved under their indices."""
    columns = tuple(fields["columns"])
    indices = tuple(str(index) for index in range(len(columns)))
    return fields | {"is_named": columns != indices}


def _add_constraints(fields: Fields) -> Fields:
    """Add an empty set of constraints."""
    constraint_fields = dict.fromkeys(("orders", "identities", "totals", "scales"), ())
    return fields | {"constraints": Record("constraints", 1, constraint_fields)}


def _add_extremes(fields: Fields) -> Fields:
    """Use `high` as the maximum, and detect outliers whether or not they are isolated."""
    del fields["spike_share"]
    return fields | {"most": fields["high"], "calmest": np.full(len(fields["high"]), np.inf)}


def _add_grid(fields: Fields) -> Fields:
    """Derive the size of the curves' grid from the number of output times."""
    output_size = fields["shown"]
    grid_size = 1 + (output_size - 1) * math.ceil(48 / output_size)
    return fields | {"grid": grid_size, "margin": 0.05, "most_readings": 128}


def _add_linear_scales(fields: Fields) -> Fields:
    """Add a value scale that only standardises, and linear interpolation between grid points."""
    scaling = fields["scaling"].fields
    identity_warp = {"low": np.zeros(1), "high": np.ones(1), "bend": np.zeros(1)}
    value_scale = {
        "warp": Record("gaussian-warp", 1, identity_warp),
        "centre": float(scaling["centre"][0]),
        "spread": 0.0 if scaling["constant"][0] else float(scaling["scale"][0]),
        "floor": 0.0,
    }
    return fields | {
        "value_scale": Record("value-scale", 1, value_scale),
        "time_scale": None,
        "covariates": None,
        "degree": 1,
    }


def _add_time_format(fields: Fields) -> Fields:
    """State how version 1 parsed times.

    The parts of a date had a fixed order, two-digit years came last, and a step of more than 27
    days counted in months.
    """
    step_days = fields["step"] / 86_400
    is_monthly = fields["clock"] == "date" and step_days > 27
    part_count = len(fields["time"])
    part_names = ("year", "month", "day", "hour", "minute", "second")
    return fields | {
        "across": False,
        "check_subjects": fields["variable"] is None,
        "look_for_time": False,
        "layout": part_names[:part_count] if part_count > 1 else (),
        "year_first": False,
        "rolls_over": False,
        "months": round(step_days / 30.44) if is_monthly else 0,
        "closed": (),
    }


def _convert_to_format_table(fields: Fields) -> Fields:
    """Express a schema's date layout as formats, and collect its calendar in a grid."""
    letters = {"year": "Y", "quarter": "q", "month": "m", "week": "V", "weekday": "u", "day": "d"}
    letters |= {"day of year": "j", "hour": "H", "hhmm": "HM", "minute": "M", "second": "S"}
    layout = fields.pop("layout")
    year_first = fields.pop("year_first")
    time_formats: tuple[str, ...] = ()
    if fields["clock"] == "number":
        time_formats = ("number",)
    elif layout and layout[0] == "year":
        separator = " " if len(fields["time"]) > 1 else ""
        time_formats = (separator.join(letters[name] for name in layout),)
    elif year_first is not None:
        time_formats = ("y m d",) if year_first else ("d m y", "m d y")
    closed_intervals = fields.pop("closed")
    grid = {
        "step": min(fields["step"], 86_400.0) if closed_intervals else fields["step"],
        "months": fields.pop("months"),
        "closed_intervals": closed_intervals,
        "calendar_field": None,
        "calendar_days": (),
    }
    fields["look_for_time"] &= not fields["time"]
    rename = _rename_fields(
        look_for_time="check_time",
        clock="time_kind",
        rolls_over="wraps_at_midnight",
        regular="is_regular",
        left="excluded_columns",
    )
    fields["named_variables"] = ()
    return rename(fields) | {"time_formats": time_formats, "grid": Record("time-grid", 1, grid)}


def _add_seasonal_feature(fields: Fields) -> Fields:
    """Append a feature with a coefficient of 0 to a variance model."""
    return {name: np.pad(array, ((0, 0), (0, 1))) for name, array in fields.items()}


# A tag's first step upgrades version 1 to 2, and so on. Add a new step at the end of its list.
STEPS: dict[str, list[Step]] = {
    # Series.
    "imputer": [
        _add_fields(time_zone=None, extrapolate=True, independent=True),
        _add_fields(columns=None, ignore=None, kinds=None, hyperparameters=None, warm_start=False),
        _add_fields(time_format=None),
        _add_fields(unsupported="leave"),
        _add_fields(constraints=True),
    ],
    "fitted-series": [
        _remove_budget,
        _add_standard_errors,
        _add_encoding,
        _add_is_named,
        _rename_fields(filler="ensemble", labels="label_encoder", is_named="has_column_names"),
        _add_fields(gap_rules=None),
        _add_constraints,
    ],
    "schema": [
        _add_time_format,
        _add_fields(predictors=(), labels=(), left=()),
        _convert_to_format_table,
    ],
    "encoding": [_rename_fields(quantities="kinds", first="first_channels")],
    "angle": [_rename_fields(turn="period")],
    "total": [_rename_fields(whole="is_integer")],
    "scaling": [
        _add_fields(spike_share=0.02),
        _add_extremes,
        _rename_fields(
            centre="center",
            reach="outlier_threshold",
            least="minimum",
            constant="is_constant",
            most="maximum",
            calmest="min_window_range",
        ),
    ],
    "filler": [
        _add_fields(length_edges=(1.5, 4.5, 12.5, 36.5)),
        _convert_choice_to_weights,
        _rename_fields(longest="max_gap_lengths", widening="variance_model"),
        _add_fields(marginal_models=()),
        # Only a gross error changes the output of an older model.
        _add_fields(excess_error_range=(2.0, 4.0)),
    ],
    "candidate": [
        _convert_state_to_method,
        _add_fields(view=None),
        _rename_fields(view="pooling", stretch="spread_scale"),
    ],
    "widening": [_rename_fields(centre="feature_means"), _add_seasonal_feature],
    "common-course": [_rename_fields(changes="mean_changes")],
    "label-code": [_rename_fields(deviation="std")],
    "calibration": [_reshape_factors],
    # Classical series methods.
    "gaussian": [
        _rename_fields(rests="periodic_floors", scales="scaler", draws="spread_draw_count"),
        _add_fields(local_error_exponent=0.0),
    ],
    "gaussian-grid": [
        _rename_fields(
            unit="spacing",
            longest_absence="max_interval",
            cycle="period",
            piece="max_segment_length",
        ),
    ],
    "gaussian-scales": [_rename_fields(deviation="std", change="mean_change")],
    "gaussian-warp": [_rename_fields(bend="curvature")],
    "gaussian-prior": [_rename_fields(shapes="dictionary", remainder="residual_variance")],
    "kalman": [_rename_fields(ratios="variance_ratios", least_readings="min_observations")],
    "seasonal": [_rename_fields(cycles="cycle_count")],
    "last": [_add_fields(causal=False)],
    # Series networks.
    "network": [_add_fields(history=())],
    "cellnet": [
        _add_fields(
            levels=(0.05, 0.25, 0.5, 0.75, 0.95),
            most_paired=64,
            rank=32,
            powers=(3.0, 1.0),
            gain=2.0,
            fading_steps=12.0,
        ),
    ],
    "naomi": [_add_fields(strides=(8, 4, 2, 1))],
    # Curves.
    "curve-imputer": [_add_fields(hyperparameters=None, warm_start=False, covariates=None)],
    "fitted-curves": [
        _convert_factors_to_calibration,
        _add_fields(beaten=None, prior=None, basis=None),
        _rename_fields(beaten="rejected_network"),
    ],
    "axes": [
        _add_grid,
        _add_linear_scales,
        _rename_fields(
            clock="time_kind",
            shown="output_size",
            grid="grid_size",
            most_readings="max_observations",
            degree="spline_degree",
        ),
    ],
    "value-scale": [_rename_fields(centre="mean", spread="std")],
    "categorical-covariate": [_rename_fields(shares="proportions")],
    "gaussian-curves": [_add_fields(effects=None, noise_shape=None, noise_growth=0.0)],
    "kernel-smoother": [_rename_fields(grid="grid_size")],
    "mice": [_rename_fields(grid="grid_size")],
    "curve-network": [_add_fields(history=()), _rename_fields(centre="output_mean")],
    "sand": [_add_fields(slope_scales=(0.006, 0.015, 0.04))],
    "sand-paper": [
        _add_fields(
            code_width=120, value_gain=1.0, slope_width=64, slope_gain=1.0, coded_head=True
        ),
    ],
}

# The class names of format 1 that differ from their tags by more than letter case.
_FORMAT_1_TAGS = {
    "Fitted": "fitted-series",
    "FittedCurves": "fitted-curves",
    "CurveImputer": "curve-imputer",
    "LabelCode": "label-code",
    "CurveNetwork": "curve-network",
    "GaussianCurves": "gaussian-curves",
    "KernelSmoother": "kernel-smoother",
    "Chain": "mice",
    "STImpute": "st-impute",
    "GRUD": "gru-d",
    "GPVAE": "gp-vae",
    "PaperSand": "sand-paper",
}
