"""The method specs, against the interfaces of the methods that they describe."""

import numpy as np
import pytest

from jaximpute import registry
from jaximpute.errors import OptionError
from jaximpute.panel import Panel


@pytest.mark.parametrize("name", registry.CLASSICAL_METHODS)
def test_series_spec_matches_fitted_method(name):
    panel = Panel.from_samples(np.sin(np.arange(20.0))[None, :, None])
    method = registry.load_method(name, registry.CLASSICAL_METHODS)(panel)
    spec = registry.get_series_spec(name)
    assert not spec.is_network
    assert spec.is_gaussian == hasattr(method, "sample_normal_scores")
    assert spec.is_causal == hasattr(method, "causal")


def test_get_series_spec_treats_import_path_as_network():
    assert registry.get_series_spec("my_package.models:design").is_network


def test_load_method_rejects_method_of_other_table():
    with pytest.raises(OptionError, match=r"Unknown method 'cellnet'\. Choose from: gaussian, "):
        registry.load_method("cellnet", registry.CLASSICAL_METHODS)
