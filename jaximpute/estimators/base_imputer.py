"""The parameters of `Imputer`, and scikit-learn's protocols for feature names, output and tags."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

from jaximpute.custom_methods import DesignFunction
from jaximpute.estimators.base import Estimator, check_fitted
from jaximpute.registry import Size, check_choice
from jaximpute.series.fitted_series import FittedSeries


@dataclasses.dataclass(repr=False, eq=False)
class BaseImputer(TransformerMixin, Estimator[FittedSeries]):
    """The state on which the functions of `pipeline` operate. `Imputer` documents the fields."""

    method: str | DesignFunction = "auto"
    time: Any = None
    id: Any = None
    variable: Any = None
    value: Any = None
    task: str | None = None
    size: Size | None = None
    steps: int | None = None
    batch_size: int | None = None
    patience: int | str | None = "auto"
    seed: int = 0
    _: dataclasses.KW_ONLY
    columns: Any = None
    ignore: Any = None
    kinds: Mapping[Any, str] | None = None
    max_gap: int | None = None
    extrapolate: bool = True
    independent: bool = False
    add_rows: bool | None = None
    time_zone: str | None = None
    time_format: str | None = None
    unsupported: str = "leave"
    constraints: bool = True

    @property
    def n_features_in_(self) -> int:
        """The number of columns passed to `fit`, including time and id columns."""
        check_fitted(self)
        return len(self.fitted_.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of those columns. As in scikit-learn, it exists only if all are strings."""
        check_fitted(self)
        if not self.fitted_.has_column_names:
            raise AttributeError(
                "This Imputer has no feature_names_in_: the data passed to fit had no string "
                "column names."
            )
        return np.array(self.fitted_.columns, object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the type that `transform` returns, as for any scikit-learn transformer.

        Args:
          transform: ``"pandas"`` or ``"polars"`` returns any data as a DataFrame of that library;
            Polars drops the index. By default the output has the type of the input.

        Returns:
          This estimator.

        Example:
          >>> from jaximpute import Imputer
          >>> Imputer().set_output(transform="pandas").fit_transform(np.array([1, np.nan, 3])).shape
          (3, 1)
        """
        check_choice("output", transform, (None, "default", "pandas", "polars"))
        if transform:
            # `sklearn.clone` copies the attribute with this name.
            self._sklearn_output_config = {"transform": transform}
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the names of the columns that `transform` returns.

        Args:
          input_features: Names to use instead of the fitted ones.

        Returns:
          The input's names, followed in long format by ``"filled"``.

        Example:
          >>> import pandas as pd
          >>> from jaximpute import Imputer
          >>> Imputer().fit(pd.DataFrame({"x": [1, None, 3]})).get_feature_names_out().tolist()
          ['x']
        """
        check_fitted(self)
        if input_features is None:
            input_features = self.fitted_.columns
        names = np.array(input_features, object)
        if self.fitted_.schema.variable:
            return np.array([*names, "filled"], object)
        return names

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # 1-D input is valid too, but to scikit-learn `one_d_array=True` means "only 1-D input".
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.three_d_array = True
        tags.target_tags.required = self.task is not None
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _get_output_library(self) -> str:
        """Return the value passed to `set_output`, or else scikit-learn's global setting."""
        output_config = getattr(self, "_sklearn_output_config", {})
        return output_config.get("transform", get_config()["transform_output"])
