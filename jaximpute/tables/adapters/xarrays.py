"""The adapter for xarray's DataArray and Dataset."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaximpute.errors import DataError, OptionError
from jaximpute.messages import format_truncated_list
from jaximpute.tables.adapters.arrays import is_half_precision
from jaximpute.tables.adapters.base import Container
from jaximpute.tables.adapters.dimensions import (
    ARRAY_NAME,
    get_labels,
    has_cftime_dates,
    has_gaps,
    infer_layout,
)
from jaximpute.tables.adapters.validation import check_unlabelled
from jaximpute.tables.columns import Columns
from jaximpute.tables.inference.keys import ColumnOptions, resolve_column_options
from jaximpute.tables.limits import MAX_VARIABLES, check_size
from jaximpute.tables.parse_options import ParseOptions, as_tuple
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.reshape.base import FilledTable
from jaximpute.tables.schema import Schema

if TYPE_CHECKING:
    import xarray as xr


class XArray(Container):
    """A DataArray or a Dataset, as a frame that is indexed by the keys.

    A variable has one column for each combination of labels of its other dimensions.
    """

    def infer_keys(self, parse_options: ParseOptions) -> tuple[Schema, ColumnOptions]:
        options = self.options
        layout = self._layout
        keys = Schema(
            time=tuple(map(str, layout.time)),
            id=tuple(map(str, layout.id)),
            check_subjects=options.id is not False,
            check_time=False,
        )
        targets = None if options.columns is None else self._expand_names(options.columns)
        kinds = options.kinds
        if isinstance(kinds, Mapping):
            kinds = {
                column: kind
                for name, kind in kinds.items()
                for column in self._expand_names([name])
            }
        omitted_names = set(self._dataset.variables) - set(layout.variables)
        ignored_names = [name for name in as_tuple(options.ignore) if name not in omitted_names]
        ignored_columns = self._expand_names(ignored_names)
        options = options._replace(columns=targets, ignore=ignored_columns or None, kinds=kinds)
        return resolve_column_options(Columns(self.frame), keys, options)

    def restore(self, result: FilledTable, table: ParsedTable) -> xr.DataArray | xr.Dataset:
        has_new_rows = len(result.frame) > len(self.frame)
        dataset = self._add_times(result) if has_new_rows else self._dataset.copy()
        start = 0
        for name, columns in self._columns.items():
            cells = result.frame.iloc[:, start : start + len(columns)]
            start += len(columns)
            if has_new_rows or not set(table.output_names).isdisjoint(map(str, columns)):
                dataset[name] = self._restore_variable(dataset, name, cells)
        return dataset[ARRAY_NAME].rename(self.data.name) if ARRAY_NAME in dataset else dataset

    def list_subject_variables(self) -> tuple[str, ...] | None:
        subject_dims = set(self._layout.subjects)
        if not subject_dims:
            return None
        names = [name for name in self._columns if subject_dims <= set(self._dataset[name].dims)]
        return tuple(map(str, self._expand_names(names)))

    def describe_unfilled_gaps(self, table: ParsedTable) -> Iterator[str]:
        time_dim = self._layout.time_dim
        ignored = as_tuple(self.options.ignore)
        variables = self._dataset.data_vars.variables
        static_names = [
            name
            for name in variables
            if time_dim not in variables[name].dims and name not in ignored
        ]
        unfilled_names = [str(name) for name in static_names if has_gaps(variables[name])]
        if unfilled_names:
            yield (
                "Left alone, with their gaps, since they do not lie along the time: "
                f"{format_truncated_list(unfilled_names)}."
            )
        is_observed = pd.DataFrame(
            np.logical_or.reduceat(table.panel.observed, table.panel.offsets[:-1]),
            columns=table.schema.variables,
        ).filter(table.subject_variables or ())
        # A subject without any observation is left missing, and has its own message.
        is_observed = is_observed[is_observed.any(axis=1)]
        absent = is_observed.columns[~is_observed.all()].intersection(table.output_names)
        if len(absent):
            yield (
                f"Some subjects have no reading of {format_truncated_list(absent)}. Any fills of "
                "theirs rest on the other subjects; extrapolate=False leaves them."
            )

    def label_by_subject(
        self, results: np.ndarray, subjects: pd.Index, classes: Sequence[Any] = ()
    ) -> Any:
        import xarray as xr

        if not self._layout.id:
            return results
        if not classes:
            series = pd.DataFrame(results, subjects)[0].rename(None)
        else:
            table = pd.DataFrame(results, subjects, pd.Index(classes, name="class"))
            if subjects.nlevels == 1:
                return xr.DataArray(table)
            series = table.stack().rename(None)
        return xr.DataArray(series) if subjects.nlevels == 1 else xr.DataArray.from_series(series)

    def _to_frame(self) -> pd.DataFrame:
        is_dataset = isinstance(self.data, Mapping)
        self._dataset = self.data if is_dataset else self.data.to_dataset(name=ARRAY_NAME)
        self._layout = infer_layout(self._dataset, self.options)
        self._sizes = {dim: self._dataset.sizes[dim] for dim in self._layout.rows}
        self._check_size()
        self._columns = {name: self._build_column_names(name) for name in self._layout.variables}
        blocks = [
            pd.DataFrame(self._get_cells(name), columns=names, copy=False)
            for name, names in self._columns.items()
        ]
        frame = pd.concat(blocks, axis=1) if len(blocks) > 1 else blocks[0]
        frame.index = self._build_index()
        return frame

    def _check_size(self) -> None:
        """Check the size before any values are loaded."""
        dataset = self._dataset
        layout = self._layout
        column_dims = [layout.get_column_dims(dataset.variables[name]) for name in layout.variables]
        column_count = sum(math.prod(dataset.sizes[dim] for dim in dims) for dims in column_dims)
        if column_count > MAX_VARIABLES and any(column_dims):
            id_dims = [*layout.id, *dict.fromkeys(itertools.chain(*column_dims))]
            raise DataError(
                f"The data has {column_count:,} series side by side, beyond the limit of "
                f"{MAX_VARIABLES:,}. Name the dimensions that identify subjects: "
                f"`id={id_dims!r}`, without any that lists different quantities."
            )
        check_size(math.prod(self._sizes.values()), column_count)

    def _build_column_names(self, name: Hashable) -> list[Any]:
        """Return the names of the frame's columns for the variable `name`."""
        column_dims = self._layout.get_column_dims(self._dataset.variables[name])
        if not column_dims:
            return [self.options.get_series_name(self.data.name) if name == ARRAY_NAME else name]
        indexes = [self._dataset.get_index(dim) for dim in column_dims]
        labels = [
            ", ".join(map(str, combination)) if len(combination) > 1 else combination[0]
            for combination in itertools.product(*indexes)
        ]
        return labels if name == ARRAY_NAME else [f"{name}[{label}]" for label in labels]

    def _expand_names(self, names: Any) -> list[Any]:
        """Replace the name of a variable, in an option, by those of all its columns."""
        return [column for name in as_tuple(names) for column in self._columns.get(name, [name])]

    def _get_cells(self, name: Hashable) -> np.ndarray:
        """Return the variable `name` as a matrix, broadcast to all the frame's rows."""
        variable = self._dataset.variables[name]
        if variable.chunks is None:
            check_unlabelled(variable.data)
        column_sizes = {dim: variable.sizes[dim] for dim in self._layout.get_column_dims(variable)}
        loaded = variable.to_base_variable().copy(data=variable.values)
        values = loaded.set_dims(self._sizes | column_sizes).values
        values = values.reshape(-1, math.prod(column_sizes.values()))
        return values.astype(np.float32) if is_half_precision(values.dtype) else values

    def _build_index(self) -> pd.Index:
        """Index by the keys, and by other coordinates of the time, which may reveal subjects."""
        dataset = self._dataset
        layout = self._layout
        schema = self.options.schema
        names = [*layout.id, *layout.time]
        if not layout.id:
            coordinates = [
                name
                for name, coordinate in dataset.coords.variables.items()
                if coordinate.dims == (layout.time_dim,)
            ]
            names += [name for name in coordinates if name not in (*names, layout.time_dim)]
        if not names:
            return pd.RangeIndex(dataset.sizes[layout.time_dim])
        codes, levels = zip(*map(self._factorize_level, names), strict=True)
        labels = [str(name) for name in names]
        if schema:
            labels[len(layout.id) : len(layout.id) + len(layout.time)] = schema.time
        index = pd.MultiIndex(levels, codes, names=labels, verify_integrity=False)
        self._check_ids_are_unique(codes[: len(layout.id)])
        return index if len(names) > 1 else index.get_level_values(0)

    def _factorize_level(self, name: Hashable) -> tuple[Int[np.ndarray, "rows"], pd.Index]:
        """Return the code of each row's label in the coordinate `name`, and the distinct labels."""
        import xarray as xr

        codes, labels = get_labels(self._dataset, name).factorize()
        key = self._dataset[name]
        broadcast_codes = xr.Variable(key.dims, codes.reshape(key.shape)).set_dims(self._sizes)
        return broadcast_codes.values.ravel(), labels

    def _check_ids_are_unique(self, id_codes: tuple[Int[np.ndarray, "rows"], ...]) -> None:
        """Raise `DataError` if two subjects have the same codes in every id."""
        layout = self._layout
        subject_codes = np.array([codes[:: self._sizes[layout.time_dim]] for codes in id_codes])
        if layout.subjects and np.unique(subject_codes, axis=1).shape != subject_codes.shape:
            ids = ", ".join(map(repr, layout.id))
            dims = ", ".join(map(repr, layout.subjects))
            raise DataError(
                f"Some labels in {ids} are repeated, so they do not identify the subjects along "
                f"{dims}."
            )

    def _restore_variable(
        self, dataset: xr.Dataset, name: Hashable, cells: pd.DataFrame
    ) -> xr.Variable:
        import xarray as xr

        original = dataset.variables[name]
        layout = self._layout
        dims = [*layout.rows, *layout.get_column_dims(original)]
        filled = xr.Variable(
            dims, cells.to_numpy(copy=True).reshape([dataset.sizes[dim] for dim in dims])
        )
        absent = [dim for dim in dims if dim not in original.dims]
        if absent:
            filled = filled.isel(dict.fromkeys(absent, 0))  # It was repeated for each subject.
        values = _cast_values(filled.transpose(*original.dims).values, self._dataset[name].dtype)
        return xr.Variable(original.dims, values, original.attrs, original.encoding)

    def _add_times(self, result: FilledTable) -> xr.Dataset:
        """Return the dataset with the added times, at which every variable has a gap."""
        dataset = self._dataset
        layout = self._layout
        time_dim = layout.time_dim
        time_keys = [dataset[name] for name in layout.time]
        has_shared_times = all(key.ndim == 1 for key in time_keys)
        has_static_ids = all(time_dim not in dataset[name].dims for name in layout.id)
        if not has_shared_times or not has_static_ids or has_cftime_dates(time_keys[0].variable):
            raise OptionError(
                "`add_rows=True` needs times that all subjects share, in the standard calendar. "
                "Add the absent ones with xarray's reindex."
            )
        subject_count = len(self.frame) // dataset.sizes[time_dim]
        step_count = len(result.frame) // subject_count
        source = result.source[:step_count]
        # `reindex` needs unique labels, so each added time gets its own negative position.
        positions = np.where(source < 0, -1 - np.arange(step_count), source)
        numbered = dataset.assign_coords({time_dim: np.arange(dataset.sizes[time_dim])})
        extended = numbered.reindex({time_dim: positions}).drop_vars([time_dim])
        if time_dim in dataset.coords and time_dim not in layout.time:
            original = dataset.variables[time_dim]
            labels = pd.Series(dataset.get_index(time_dim)).reindex(positions).to_numpy()
            coordinate = (time_dim, labels, original.attrs, original.encoding)
            extended = extended.assign_coords({time_dim: coordinate})
        for level, name in enumerate(layout.time, len(layout.id)):
            if name in dataset.variables:
                original = dataset.variables[name]
                times = result.frame.index.get_level_values(level)[:step_count]
                extended[name] = (time_dim, times, original.attrs, original.encoding)
        return extended


def _cast_values(values: np.ndarray, dtype: Any) -> Any:
    """Cast `values` to `dtype`, unless they have a gap that it cannot represent."""
    if not isinstance(dtype, np.dtype):
        return pd.array(values, dtype=dtype)
    if dtype.kind in "iubU" and pd.isna(values).any():
        return values
    return np.ascontiguousarray(values, dtype)
