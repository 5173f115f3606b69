"""The base class of `Imputer` and `CurveImputer`: shared parameters, history and saving."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from jaximpute.errors import JaximputeError, OptionError, warn
from jaximpute.locations import check_local_output
from jaximpute.registry import Callback, History


class UnfittedError(JaximputeError, NotFittedError):
    """An estimator was used before `fit`."""


class TrainedNetwork(Protocol):
    """The part of a series or curve network that `Estimator` reads."""

    @property
    def history(self) -> History:
        """The metrics of each round of training."""


class FittedState(Protocol):
    """The result of a fit: a tree of the records that `jaximpute.saving` can serialise."""

    @property
    def network(self) -> TrainedNetwork | None:
        """The trained network, or None if the fit trained none."""

    @property
    def network_name(self) -> str:
        """The method name of `network`."""


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Estimator[State: FittedState](BaseEstimator):
    """An estimator that keeps all of its fitted state in `fitted_`.

    Subclasses document these parameters, and add `method`, `seed`, `size`, `steps`, `batch_size`
    and `patience`, whose positions in the signature differ between them.
    """

    missing: Any = None
    not_missing: Any = None
    bounds: Any = None
    decimal: str | None = None
    date_order: str | None = None
    checkpoints: str | Path | None = None
    progress: bool = False
    hyperparameters: Mapping[str, Any] | None = None
    warm_start: bool = False
    callback: Callback | None = None
    fitted_: State = dataclasses.field(init=False)

    @property
    def history_(self) -> pd.DataFrame:
        """The training log of the last fit. It is saved with the model.

        Returns:
          A row for each of about ten rounds: the `step` at its end, the mean `loss` that was
          minimised, each term of that loss unweighted, and the `validation` score. It has no rows
          if no network was trained.

        Example:
          >>> import jaximpute
          >>> history = jaximpute.Imputer("linear").fit(np.arange(4.0)).history_
          >>> list(history), len(history)
          (['step', 'loss', 'validation'], 0)
        """
        check_fitted(self)
        network = self.fitted_.network
        entries = list(network.history) if network else []
        columns = ["step", "loss"]
        for entry in entries:
            columns += [name for name in entry if name not in (*columns, "validation")]
        return pd.DataFrame(entries, columns=[*columns, "validation"])

    def save(self, path: str | Path) -> None:
        """Write a model directory atomically, for `jaximpute.load` to read.

        The code of a custom method is not saved.

        Args:
          path: A new or empty directory, or a saved model to replace, on a local or mounted disk.

        Raises:
          OptionError: If `path` is a URL, such as ``gs://bucket/model``.
          SavedModelError: If `path` holds anything other than a saved model.

        Example:
          >>> import os, tempfile, jaximpute
          >>> with tempfile.TemporaryDirectory() as directory:
          ...     jaximpute.Imputer().fit(np.arange(4.0)).save(directory)
          ...     "model.json" in os.listdir(directory)
          True
        """
        from jaximpute.saving.records import save_estimator  # Deferred: it imports JAX.

        check_fitted(self)
        save_estimator(self, check_local_output("The model directory", path))


def is_fitted(estimator: Estimator) -> bool:
    """Return whether `estimator` has been fitted or loaded."""
    return hasattr(estimator, "fitted_")


def check_fitted(estimator: Estimator) -> None:
    """Raise `UnfittedError` unless `estimator` has been fitted or loaded."""
    if not is_fitted(estimator):
        raise UnfittedError(f"This {type(estimator).__name__} is not fitted yet: call fit first.")


def get_warm_start_state[State: FittedState](
    estimator: Estimator[State], network_name: str
) -> State | None:
    """Return the fitted state whose network the next fit fine-tunes.

    Args:
      estimator: The estimator that is about to be fitted.
      network_name: The network that the next fit trains.

    Returns:
      `estimator.fitted_`, or None if the next fit starts from scratch.

    Raises:
      OptionError: If `warm_start` is set, and the fitted network is not `network_name`.
    """
    if not estimator.warm_start or not is_fitted(estimator):
        return None
    state = estimator.fitted_
    if state.network is None:
        warn(
            "warm_start=True, but the fitted model has no network to fine-tune, "
            "so this fit starts from scratch."
        )
        return None
    if state.network_name != network_name:
        raise OptionError(
            f"warm_start cannot change the network from {state.network_name!r} to "
            f"{network_name!r}. Set warm_start=False."
        )
    return state


def check_seed(seed: object) -> None:
    """Raise `OptionError` unless `seed` is an integer."""
    if not isinstance(seed, int | np.integer):
        raise OptionError(f"seed must be an integer, not {seed!r}.")


def check_count(name: str, value: object) -> None:
    """Raise `OptionError` for the parameter `name` unless `value` is None or a positive integer."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise OptionError(f"{name} must be a positive integer or None, not {value!r}.")
