"""Fixtures for the tests of figures."""

import pytest
from matplotlib.figure import Figure


@pytest.fixture
def saved_figures(monkeypatch):
    """Return a list that collects each figure in place of saving it."""
    figures = []

    def record_figure(figure, path, **options):
        figures.append(figure)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return figures
