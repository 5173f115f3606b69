"""Fixtures for the tests of the Dask task graph."""

import pytest

dask = pytest.importorskip("dask")


@pytest.fixture(autouse=True)
def _use_small_blocks_in_process(monkeypatch):
    """Split a few thousand cells into many blocks, and run their tasks in this thread."""
    from jaximpute.distributed import blocks

    monkeypatch.setattr(blocks, "BLOCK_CELLS", 1500)
    with dask.config.set(scheduler="synchronous"):
        yield
