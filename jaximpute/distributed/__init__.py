"""Imputation of tables that exceed memory, as a Dask task graph.

The input comes in *partitions*, whose rows may be in any order. The rows are shuffled into
*blocks*, which are contiguous in subject and time. Each block is filled as a table of its own, with
two kinds of context from other blocks: its *halo*, the rows just beyond its boundaries; and its
*anchors*, the nearest observations beyond the halo. The filled rows then return to their
partitions.
"""

from jaximpute.errors import OptionError

try:
    import dask.dataframe  # noqa: F401
except ImportError:
    raise OptionError(
        "Filling a partitioned table needs Dask: pip install 'jaximpute[dask]'."
    ) from None
