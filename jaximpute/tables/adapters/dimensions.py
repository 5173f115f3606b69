"""Decides which dimensions of an xarray are its time, its subjects and its columns."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from jaximpute.errors import DataError, OptionError
from jaximpute.messages import format_options
from jaximpute.tables.columns import SAMPLE
from jaximpute.tables.inference.keys import TableOptions
from jaximpute.tables.parse_options import as_tuple, normalize_name
from jaximpute.tables.parsing.datetimes import looks_like_dates
from jaximpute.tables.parsing.text import is_text

if TYPE_CHECKING:
    import xarray as xr

# The name of a DataArray while it is in a Dataset.
ARRAY_NAME = "<values>"
_TIME_NAMES = ("time", "year")
# xarray's name for the dimension of a one-dimensional array that was given none.
_DEFAULT_DIM = "dim_0"
_QUANTITY_NAMES = ("variable", "variables", "feature", "features", "channel", "channels")


class DimensionLayout(NamedTuple):
    """An xarray as a table with a row for each subject and time, subject by subject.

    Attributes:
      time, id: The dimensions, coordinates or variables that are the table's keys.
      time_dim: The dimension over which gaps are filled.
      subjects: The other dimensions of the rows.
      variables: The variables in the table. The others have no time, or no usable dtype.
    """

    time: tuple[Hashable, ...]
    id: tuple[Hashable, ...]
    time_dim: Hashable
    subjects: tuple[Hashable, ...]
    variables: tuple[Hashable, ...]

    @property
    def rows(self) -> tuple[Hashable, ...]:
        """The dimensions that are flattened to the table's rows."""
        return (*self.subjects, self.time_dim)

    def get_column_dims(self, variable: xr.Variable) -> list[Hashable]:
        """Return the dimensions of a variable's columns, in a canonical order."""
        return sorted((dim for dim in variable.dims if dim not in self.rows), key=str)


def infer_layout(data: xr.Dataset, options: TableOptions) -> DimensionLayout:
    """Return the layout that `options` specify, with the unspecified parts inferred.

    Raises:
      DataError: If `data` has no variable to fill, or its time dimension is ambiguous.
      OptionError: If `options` do not apply to an xarray.
    """
    if not data.sizes or not all(data.sizes.values()):
        raise DataError(
            f"The data is empty, or has no dimension: its sizes are {dict(data.sizes)}."
        )
    time_option, id_option = _get_key_options(data, options)
    ids = _resolve_names(data, id_option)
    times = _resolve_names(data, time_option) or (_find_time(data, time_option is False),)
    time_dim = _find_time_dim(data, times, ids)
    # In the CF conventions, a coordinate can name a variable that holds the bounds of its cells.
    bounds_names = [
        data[name].attrs.get("bounds") or data[name].encoding.get("bounds") for name in data.coords
    ]
    variables = tuple(
        name
        for name, variable in data.data_vars.variables.items()
        if time_dim in variable.dims
        and name not in (*times, *ids, *bounds_names)
        and variable.dtype.kind not in "MmcS"
    )
    if not variables:
        raise DataError(f"The data has no numbers along {time_dim!r}, so there is nothing to fill.")
    if id_option is None:
        ids = _find_subject_dims(data, variables, time_dim, options.independent)
    ids = _select_shared_ids(data, variables, ids, options)
    subject_dims = tuple(dim for dim in _collect_dims(data, ids) if dim != time_dim)
    if time_option is False:
        times = ()
    return DimensionLayout(times, ids, time_dim, subject_dims, variables)


def get_labels(data: xr.Dataset, name: Hashable) -> pd.Index:
    """Return the flattened labels of `name`. A `cftime` date becomes the time since 1970."""
    import xarray as xr

    variable = data[name].variable
    if variable.ndim == 1:
        labels = variable.to_index().to_flat_index()
    else:
        labels = pd.Index(variable.values.ravel())
    if has_cftime_dates(variable):
        return pd.to_timedelta(xr.CFTimeIndex(labels).asi8, "us")
    return labels


def has_cftime_dates(variable: xr.Variable) -> bool:
    """Return whether `variable` holds `cftime` dates, which may have a non-standard calendar."""
    if variable.dtype != object or not variable.size:
        return False
    return hasattr(variable.values.flat[0], "calendar")


def has_gaps(variable: xr.Variable) -> bool:
    """Return whether `variable` has a null."""
    return bool(variable.isnull().any())


def _get_key_options(data: xr.Dataset, options: TableOptions) -> tuple[Any, Any]:
    """Return the options `time` and `id`, from the fitted schema if there is one."""
    schema = options.schema
    long_keys = schema or options
    if long_keys.variable or long_keys.value or (schema and schema.across):
        raise OptionError(
            "An xarray cannot be read in long format, or with its times as headers. Omit "
            "variable and value, since its dimensions give its variables, or convert it with "
            ".to_dataframe()."
        )
    if schema is None:
        return options.time, options.id
    id_option = [name for name in schema.id if name != SAMPLE] or False
    if not schema.time:
        return False, id_option
    # The fitted table's time may have had another name or, as an index, none.
    if len(schema.time) == 1 and schema.time[0] not in map(str, [*data.dims, *data.variables]):
        return None, id_option
    return schema.time, id_option


def _resolve_names(data: xr.Dataset, option: Any) -> tuple[Hashable, ...]:
    """Return the dimensions or variables that `option` names."""
    names = {str(name): name for name in (*data.dims, *data.variables) if name != ARRAY_NAME}
    labels = [] if option is False else [str(label) for label in as_tuple(option)]
    absent = [label for label in labels if label not in names]
    if absent:
        raise DataError(
            f"The data has no dimension or coordinate {absent[0]!r}. It has: {', '.join(names)}."
        )
    return tuple(names[label] for label in labels)


def _collect_dims(data: xr.Dataset, names: Sequence[Hashable]) -> list[Hashable]:
    """Return the distinct dimensions of `names`, in order."""
    return list(dict.fromkeys(dim for name in names for dim in data[name].dims))


def _find_time(data: xr.Dataset, is_equally_spaced: bool) -> Hashable:
    """Find a dimension of times, a coordinate named as the time, or one of sorted dates."""
    dims = list(data.dims)
    other_names = [
        name
        for name, variable in data.variables.items()
        if variable.ndim and name not in (*dims, ARRAY_NAME)
    ]
    candidates = (
        [dim for dim in dims if _is_declared_time(data, dim) or _has_times(data, dim)]
        or [name for name in other_names if _is_declared_time(data, name)]
        or [name for name in other_names if _is_sorted_time_coordinate(data, name)]
    )
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        cause = "Several dimensions or coordinates hold times"
    elif len(dims) == 1 and (is_equally_spaced or dims == [_DEFAULT_DIM]):
        return dims[0]
    else:
        cause = "No dimension can be identified as the time"
    choices = " or ".join(format_options(time=name) for name in candidates or dims)
    raise DataError(f"{cause}. Pass {choices}.")


def _is_declared_time(data: xr.Dataset, name: Hashable) -> bool:
    """Return whether `name`, or an attribute of the CF conventions, denotes the time."""
    attrs = data[name].attrs
    return (
        normalize_name(name) in _TIME_NAMES
        or attrs.get("axis") == "T"
        or attrs.get("standard_name") == "time"
    )


def _has_times(data: xr.Dataset, name: Hashable) -> bool:
    labels = get_labels(data, name)
    return labels.dtype.kind == "m" or looks_like_dates(pd.Series(labels))


def _is_sorted_time_coordinate(data: xr.Dataset, name: Hashable) -> bool:
    """Return whether `name` orders its dimension, unlike the dates when stations were built."""
    dims = data[name].dims
    if len(dims) > 1 or not _has_times(data, name):
        return False
    if is_text(pd.Series(data.get_index(dims[0]).to_flat_index())):
        return False
    labels = get_labels(data, name)
    return labels.is_unique and (labels.is_monotonic_increasing or labels.is_monotonic_decreasing)


def _find_time_dim(
    data: xr.Dataset, times: Sequence[Hashable], ids: Sequence[Hashable]
) -> Hashable:
    """Return the dimension of `times`, other than those of subjects with their own times."""
    repeated_names = set(times) & set(ids)
    if repeated_names:
        raise OptionError(
            f"{repeated_names.pop()!r} is given two roles: it cannot be both the time and the id."
        )
    dims = _collect_dims(data, times)
    if len(dims) > 1:
        id_dims = _collect_dims(data, ids)
        dims = [dim for dim in dims if dim not in id_dims]
    if len(dims) == 1:
        return dims[0]
    if dims:
        advice = f"Name all but one of {', '.join(map(repr, dims))} with `id=`."
    else:
        advice = "Name another with `time=`."
    raise DataError(f"The time {times[0]!r} does not lie along one dimension. {advice}")


def _find_subject_dims(
    data: xr.Dataset, variables: Sequence[Hashable], time_dim: Hashable, independent: bool
) -> tuple[Hashable, ...]:
    """Select the dimensions that cannot list different quantities: subjects share a model."""
    other_dims = sorted(set(_collect_dims(data, variables)) - {time_dim}, key=str)
    subject_dims = [dim for dim in other_dims if normalize_name(dim) not in _QUANTITY_NAMES]
    if independent or ARRAY_NAME not in data:
        return tuple(subject_dims)
    if len(other_dims) == 1:
        return ()
    if subject_dims != other_dims:
        return tuple(subject_dims)
    return tuple(dim for dim in other_dims if dim in data.coords and data[dim].dtype.kind in "iuf")


def _select_shared_ids(
    data: xr.Dataset,
    variables: Sequence[Hashable],
    ids: tuple[Hashable, ...],
    options: TableOptions,
) -> tuple[Hashable, ...]:
    """Omit the ids whose dimension a variable with gaps lacks, so that they give columns.

    If that variable were repeated for each subject, its held-out gaps would be filled from its
    copies, and its intervals would be too narrow.
    """
    targets = variables if options.columns is None else as_tuple(options.columns)
    for name in variables:
        variable = data.variables[name]
        absent_ids = [key for key in ids if not set(data[key].dims) <= set(variable.dims)]
        is_target = name in targets and name not in as_tuple(options.ignore)
        if not absent_ids or not is_target or not has_gaps(variable):
            continue
        if options.schema or options.independent:
            raise DataError(
                f"{name!r} has gaps, but is not given for each {absent_ids[0]!r}. Fill it by "
                "itself first, or fit a model with `id=False`, which gives each series a column."
            )
        ids = tuple(key for key in ids if key not in absent_ids)
    return ids
