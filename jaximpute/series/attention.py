"""The attention maps of a fitted ensemble's network."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jaximpute.errors import OptionError
from jaximpute.panel import Panel
from jaximpute.series.ensemble import Ensemble


def compute_attention_maps(
    ensemble: Ensemble, panel: Panel, order: Int[np.ndarray, "subjects"]
) -> Float[np.ndarray, "windows layers heads queries keys"]:
    """Return the attention weights of the ensemble's network on consecutive windows of `panel`.

    Args:
      ensemble: The fitted ensemble.
      panel: The standardised data, before pooling.
      order: The subject indices, in the order in which their windows are returned. It is ignored if
        the pooling merges the subjects into one series.

    Returns:
      Weights that sum to 1 over the keys.

    Raises:
      OptionError: If the ensemble has no network, or the network has no attention.
    """
    network = ensemble.network
    if network is None:
        raise OptionError(
            "attention needs a network with attention, such as method='st-impute'. "
            "This model has no network."
        )
    pooling = ensemble.pooling
    if pooling is not None:
        panel = pooling.apply(panel).panel
    if pooling is None or not pooling.has_subject_columns:
        panel = panel.take(order)
    return network.attention(panel)
