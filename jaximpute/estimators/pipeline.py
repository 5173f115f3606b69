"""The steps of fitting and imputing, which `Imputer`, `compare`, `inspect` and the commands share.

Each function takes the imputer whose parameters and fitted state it uses. `data` is anything that
`Imputer.fit` accepts, or a `Container` from `wrap_data`, which avoids a second conversion.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaximpute import registry
from jaximpute.errors import DataError
from jaximpute.estimators.base import check_count, check_fitted, get_warm_start_state
from jaximpute.estimators.base_imputer import BaseImputer
from jaximpute.estimators.options import build_fit_options, get_parse_options
from jaximpute.series.ensemble_fitting import get_network_name
from jaximpute.series.fitted_series import fit_table
from jaximpute.series.mapped_array import MappedSample, is_large_mapped_array
from jaximpute.series.result import ImputationResult, TransformOptions
from jaximpute.tables.adapters import is_dask_table, to_pandas_values, wrap
from jaximpute.tables.adapters.base import Container
from jaximpute.tables.columns import SAMPLE, Columns
from jaximpute.tables.encoding import Encoding
from jaximpute.tables.inference.keys import ColumnOptions, TableOptions
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.reading import read_table
from jaximpute.tables.reshape.base import CellMask
from jaximpute.tables.schema import Schema

if TYPE_CHECKING:
    from dask.delayed import Delayed

    from jaximpute.distributed.block_filling import BlockFiller


class FitData(NamedTuple):
    """The in-memory data of a fit: a whole table, or a sample of one that exceeds memory.

    Attributes:
      data: The table or its sample.
      omits_rows: Whether the source has rows between those of `data`. Their timestamps must be
        neither added nor reported as absent.
      skips_times: Whether `data` covers only some time ranges of the source.
      mapped_sample: The memory-mapped source of `data`, which a network streams during training.
      read_only_mask: The cells of `data` that must not be filled.
    """

    data: Any
    omits_rows: bool = False
    skips_times: bool = False
    mapped_sample: MappedSample | None = None
    read_only_mask: CellMask | None = None


def get_fit_options(imputer: BaseImputer) -> registry.FitOptions:
    """Return the validated parameters of `imputer` that affect fitting."""
    registry.check_choice("task", imputer.task, (None, "classification", "regression"))
    return build_fit_options(imputer, ["auto", *registry.NETWORKS], registry.CLASSICAL_METHODS)


def get_transform_options(imputer: BaseImputer) -> TransformOptions:
    """Return the parameters of `imputer` that apply after fitting."""
    return TransformOptions(
        bounds=imputer.bounds,
        max_gap=imputer.max_gap,
        extrapolate=imputer.extrapolate,
        unsupported=imputer.unsupported,
        constraints=imputer.constraints,
    )


def wrap_data(imputer: BaseImputer, data: Any) -> Container:
    """Convert `data` to a frame, using the column parameters of `imputer`."""
    return wrap(data, _get_table_options(imputer))


def wrap_data_as_fitted(imputer: BaseImputer, data: Any) -> Container:
    """Convert `data` to a frame, using the fitted schema and column names of `imputer`."""
    check_fitted(imputer)
    schema = imputer.fitted_.schema
    value_names = tuple(name for name in imputer.fitted_.columns if name not in schema.keys)
    table_options = _get_table_options(imputer)._replace(schema=schema, names=value_names)
    return wrap(data, table_options)


def infer_table(
    imputer: BaseImputer, data: Any, read_only_mask: CellMask | None = None
) -> tuple[ParsedTable, Encoding]:
    """Parse `data`, inferring its time and id columns and each other column's role and kind.

    Returns:
      The parsed table, and the encoding of its variables as channels.
    """
    container = wrap_data(imputer, data)
    key_schema, column_options = container.infer_keys(get_parse_options(imputer))
    table = _parse_container(imputer, container, key_schema, column_options, read_only_mask)
    return table, Encoding.fit(table.panel, table.schema, column_options.kinds)


def parse_table(
    imputer: BaseImputer, data: Any, read_only_mask: CellMask | None = None
) -> ParsedTable:
    """Parse `data` with the fitted schema of `imputer`.

    Raises:
      DataError: If `data` does not match that schema.
    """
    container = wrap_data_as_fitted(imputer, data)
    schema = imputer.fitted_.schema
    # The subjects of an (N, T, F) array are its first axis, whatever ids the fitted data had.
    if SAMPLE in container.frame.index.names:
        if schema.time:
            raise DataError(
                f"The model was fitted on a table with times in {schema.time[0]!r}, "
                "which an array does not have."
            )
        schema = dataclasses.replace(schema, id=(SAMPLE,))
    elif schema.id == (SAMPLE,):
        schema = dataclasses.replace(schema, id=())
    return _parse_container(imputer, container, schema, None, read_only_mask)


def load_fit_data(imputer: BaseImputer, data: Any) -> FitData:
    """Return `data`, or a sample of it if it is a Dask table or a large memory-mapped array."""
    if is_dask_table(data):
        from jaximpute.distributed import dask_frames  # Deferred: Dask is optional.

        return sample_partitions(imputer, dask_frames.get_partitions(data))
    if is_large_mapped_array(data):
        mapped_sample = MappedSample.from_array(data, get_parse_options(imputer), imputer.task)
        return FitData(mapped_sample.read_values(), mapped_sample=mapped_sample)
    return FitData(data)


def sample_partitions(imputer: BaseImputer, partitions: Sequence[Delayed]) -> FitData:
    """Load a sample of the table whose frames are computed by the Dask tasks `partitions`."""
    # Deferred: Dask is optional.
    from jaximpute.distributed import sampling
    from jaximpute.distributed.row_keys import PartitionParser

    get_fit_options(imputer)  # Reject invalid parameters before a pass over the table.
    parse_options = get_parse_options(imputer)
    first_rows = sampling.read_first_rows(partitions)
    key_schema, _ = wrap_data(imputer, first_rows).infer_keys(parse_options)
    parser = PartitionParser(key_schema, parse_options)
    sample = sampling.draw_sample(partitions, first_rows, parser, imputer.independent)
    return FitData(sample.frame, omits_rows=not sample.is_complete, skips_times=sample.skips_times)


def fit_imputer(
    imputer: BaseImputer, fit_data: FitData, y: Any = None
) -> tuple[Container, ParsedTable]:
    """Fit `imputer` in place, by setting its `fitted_`.

    Args:
      imputer: The estimator to fit.
      fit_data: The table, or a sample of it.
      y: As for `Imputer.fit`.

    Returns:
      The data as it was converted and parsed, so that it can be imputed without parsing it again.
    """
    options = dataclasses.replace(get_fit_options(imputer), skips_times=fit_data.skips_times)
    previous_state = get_warm_start_state(imputer, get_network_name(options.method))

    parsing_imputer = imputer
    if fit_data.omits_rows:
        parsing_imputer = copy.copy(imputer).set_params(add_rows=False)
    if previous_state is None:
        container = wrap_data(imputer, fit_data.data)
        table, encoding = infer_table(parsing_imputer, container, fit_data.read_only_mask)
    else:
        container = wrap_data_as_fitted(imputer, fit_data.data)
        table = parse_table(parsing_imputer, container, fit_data.read_only_mask)
        encoding = previous_state.encoding
    if fit_data.omits_rows:
        table = dataclasses.replace(table, absent_row_count=0)

    labels = to_pandas_values(y) if imputer.task else None
    state = fit_table(
        table,
        encoding,
        options,
        imputer.bounds,
        imputer.task,
        labels,
        previous_state,
        fit_data.mapped_sample,
        imputer.constraints,
    )
    if previous_state is None and not container.has_names:
        state = state._replace(has_column_names=False)
    imputer.fitted_ = state
    return container, table


def impute_parsed_table(imputer: BaseImputer, table: ParsedTable) -> ImputationResult:
    """Estimate the missing cells of `table`, once for its fills, intervals, draws and counts."""
    return imputer.fitted_.impute(table, get_transform_options(imputer))


def impute_table(
    imputer: BaseImputer, data: Any, read_only_mask: CellMask | None = None
) -> ImputationResult:
    """Parse `data` and estimate its missing cells, except those in `read_only_mask`."""
    return impute_parsed_table(imputer, parse_table(imputer, data, read_only_mask))


def fit_and_impute(
    imputer: BaseImputer, data: Any, read_only_mask: CellMask | None = None
) -> ImputationResult:
    """Fit `imputer` to `data` and return the result of `impute_table`, parsing `data` once."""
    _, table = fit_imputer(imputer, FitData(data, read_only_mask=read_only_mask))
    return impute_parsed_table(imputer, table)


def create_block_filler(imputer: BaseImputer) -> BlockFiller:
    """Bundle the fitted state and the options that a Dask worker needs to fill a block."""
    from jaximpute.distributed.block_filling import BlockFiller  # Deferred: Dask is optional.

    check_fitted(imputer)
    _check_table_parameters(imputer)
    return BlockFiller(
        imputer.fitted_,
        get_parse_options(imputer),
        imputer.add_rows,
        get_transform_options(imputer),
    )


def _get_table_options(imputer: BaseImputer) -> TableOptions:
    return TableOptions(
        time=imputer.time,
        id=imputer.id,
        variable=imputer.variable,
        value=imputer.value,
        columns=imputer.columns,
        ignore=imputer.ignore,
        kinds=imputer.kinds,
        independent=imputer.independent,
    )


def _parse_container(
    imputer: BaseImputer,
    container: Container,
    schema: Schema,
    column_options: ColumnOptions | None,
    read_only_mask: CellMask | None,
) -> ParsedTable:
    _check_table_parameters(imputer)
    options = get_parse_options(imputer)
    table = read_table(
        Columns(container.frame), schema, options, column_options, imputer.add_rows, read_only_mask
    )
    return dataclasses.replace(table, subject_variables=container.list_subject_variables())


def _check_table_parameters(imputer: BaseImputer) -> None:
    """Validate the parameters that `set_params` may change between `fit` and `transform`."""
    check_count("max_gap", imputer.max_gap)
    registry.check_choice("add_rows", imputer.add_rows, (None, True, False))
    registry.check_choice("extrapolate", imputer.extrapolate, (True, False))
    registry.check_choice("unsupported", imputer.unsupported, ("leave", "fill"))
    registry.check_choice("constraints", imputer.constraints, (True, False))
    registry.check_choice("independent", imputer.independent, (True, False))
