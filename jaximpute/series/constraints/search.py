"""Learning the constraints of a table."""

from __future__ import annotations

import numpy as np

from jaximpute.series.constraints import relations
from jaximpute.series.constraints.identity_search import find_identities
from jaximpute.series.constraints.order_search import find_orders
from jaximpute.series.constraints.relations import Constraints
from jaximpute.tables.encoding import Encoding
from jaximpute.tables.kinds import Angle, Categorical, Continuous, Cumulative
from jaximpute.tables.parsed_table import ParsedTable

# Relations are proposed from a sample of at most this many rows and cells, and are then verified
# on all rows.
_MAX_SAMPLE_ROWS = 4096
_MAX_SAMPLE_CELLS = 2**21


def learn_constraints(table: ParsedTable, encoding: Encoding) -> Constraints:
    """Return the orders, identities and totals that hold in every complete row of `table`."""
    panel = table.panel
    kinds = encoding.kinds
    totals = tuple(index for index, kind in enumerate(kinds) if isinstance(kind, Cumulative))
    minimum, maximum = panel.value_range
    columns = np.flatnonzero((minimum < maximum) & [_is_quantity(kind) for kind in kinds])
    row_count = len(panel.values)
    if len(columns) < 2 or row_count < relations.MIN_COMPLETE_ROWS:
        return Constraints(totals=totals)

    sample_size = min(row_count, _MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // len(columns))
    sample_rows = np.random.default_rng(0).choice(row_count, sample_size, replace=False)
    constraints = Constraints(
        orders=tuple(find_orders(panel, columns, sample_rows)),
        identities=tuple(find_identities(panel, columns, sample_rows, totals)),
        totals=totals,
    )
    scales = np.ones(panel.variable_count)
    for column in {column for relation in constraints.relations for column in relation.columns}:
        _, changes = panel.compute_variable_changes(column)
        scales[column] = changes.mean() if changes.any() else maximum[column] - minimum[column]
    return constraints._replace(scales=tuple(scales.tolist()))


def _is_quantity(kind: Continuous) -> bool:
    """Return whether sums and comparisons of a column's values have a meaning."""
    return relations.is_integer(kind) or not isinstance(kind, Angle | Categorical)
