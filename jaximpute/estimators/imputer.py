"""`Imputer` and `impute`: fill the gaps in a table of time series."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from jaximpute.errors import OptionError, warn
from jaximpute.estimators import pipeline
from jaximpute.estimators.base import check_count, check_fitted, check_seed
from jaximpute.estimators.base_imputer import BaseImputer
from jaximpute.estimators.tasks import check_task, require_task
from jaximpute.series.attention import compute_attention_maps
from jaximpute.series.labels import LabelEncoder
from jaximpute.series.result import ImputationResult
from jaximpute.tables.adapters import is_dask_table
from jaximpute.tables.adapters.base import Container
from jaximpute.tables.adapters.frames import to_polars
from jaximpute.tables.summary import describe_unfilled_columns


# scikit-learn's output wrapper names columns by position, which mislabels a reordered table.
@dataclasses.dataclass(repr=False, eq=False)
class Imputer(BaseImputer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Fill the gaps (NaN) in a table, a series, an xarray, or a (T,), (T, F) or (N, T, F) array.

    Tables and series may be of pandas, Polars, Arrow or Dask, where a null is a gap too. The output
    has the type of the input. Observed values, text columns, the index, the row order and the
    dtypes are preserved.

    Args:
      method: ``"auto"`` weights several methods, for each column and kind of gap, by their error
        on held-out gaps. The others are ``"gaussian"``, ``"cellnet"``, ``"st-impute"``,
        ``"linear"`` and more baselines, which the manual lists. For your own network, pass its
        design function or that function's import path, ``"package.module:design"``.
      time: The time column or index level, or several that combine into one (a date and a time of
        day). By default it is inferred; without one, rows are equally spaced. False declares
        equally spaced rows, and ``"across"`` that the headers are the times. In an xarray it is a
        dimension or a coordinate, as `id` is.
      id: The columns or index levels that identify a subject. False declares a single series.
      variable: In long format, the column that names each row's variable.
      value: In long format, the column of observed values.
      columns: Fill only these, and use the others as predictors. Text, boolean and category
        columns are filled only if named.
      ignore: Columns that are neither filled nor used as predictors.
      kinds: By column: ``"amount"``, ``"count"``, ``"state"``, ``"angle"`` or ``"total"``. By
        default kinds are inferred from the values. A column that would be left unchanged is filled
        if it is given a kind.
      task: ``"classification"`` or ``"regression"``, to train on the labels ``y`` too.
      size: The size of the network: ``"small"`` (the default) or ``"large"``.
      steps, batch_size: The training budget. By default it depends on the size of the data.
      seed: The random seed for the held-out gaps and for training.
      patience: The number of validation rounds (of ten) without improvement after which training
        stops: 4 for ``"auto"``, and unlimited for None. The best weights are kept in any case.
      missing: Sentinel values that denote a gap. A dict gives them by column, and a list may hold
        both values and such a dict.
      not_missing: Observed values that resemble sentinels, in the same format as `missing`.
      bounds: ``(low, high)`` for all fills, or a dict of such pairs by column; None is no limit.
        By default fills stay within the limits at which observed values saturate, and are
        non-negative if all observed values are.
      max_gap: Leave gaps of more time steps than this unfilled.
      extrapolate: False leaves unfilled the gaps before a subject's first observation of a column,
        and after its last.
      unsupported: ``"leave"`` keeps a cell missing if the data gives no support for any fill, as
        for a subject without observations. ``"fill"`` fills those too, for a Pipeline whose next
        step rejects NaN. `diagnose` lists them.
      constraints: Whether to learn the orders and identities between columns that hold in every
        complete row, and enforce them on fills, intervals and draws. See `constraints_`.
      independent: True fills each subject from its own rows only. By default subjects are pooled
        if that lowers the error on held-out gaps.
      add_rows: True adds and fills absent timestamps. Long format adds a row for each variable at
        each of a subject's times, unless this is False.
      time_format: A `strptime` format such as ``"%b-%y"``, for times that are not recognized or
        are ambiguous. Several time columns are joined by spaces.
      time_zone: The zone of timestamps that have no UTC offset, such as ``"Europe/Berlin"``.
      decimal: ``"."`` or ``","``, for numbers stored as text whose separator is ambiguous.
      date_order: ``"dmy"``, ``"mdy"`` or ``"ymd"``, for ambiguous dates stored as text.
      checkpoints: A directory, local or ``gs://``, from which an interrupted fit resumes.
      progress: Whether to show a progress bar during training.
      hyperparameters: Any fields of the network or its recipe, by name:
        ``{"depth": 2, "learning_rate": 1e-3}``. A loss term's weight is ``"<term>_weight"``, and
        ``"optimizer"`` may be an optax transformation. With ``"auto"`` they apply to CellNet, which
        is then trained whatever the size of the table.
      warm_start: True makes `fit` fine-tune the fitted network, with a new learning-rate schedule.
        The fitted roles, kinds and scaling of the columns are kept. The other methods, the
        ensemble's weights and the intervals are refitted.
      callback: Called after each round of training with its row of `history_`, as a dict. It is
        not saved.

    Example:
      >>> table = pd.DataFrame({"t": [0, 1, 10], "x": [0, None, 10]})
      >>> Imputer(time="t").fit_transform(table).x.tolist()
      [0.0, 1.0, 10.0]
    """

    def fit(self, data: Any, y: Any = None) -> Self:
        """Fit the imputer to `data`, and estimate its error on held-out gaps.

        Args:
          data: A table or a series of pandas, Polars or Arrow, an xarray, or an array shaped (T,),
            (T, F) or (N, T, F). A Dask DataFrame is sampled. So is a memory-mapped array of over
            50 million cells, except that the network trains on the whole array.
          y: One label per subject, missing where unknown: a Series or dict by id, or a list in
            order of first appearance. It is ignored unless `task` is set.

        Returns:
          This estimator.

        Raises:
          DataError: If `data` cannot be parsed, is ambiguous, or has a type whose labels would be
            lost.
          OptionError: If a parameter is invalid, or would have no effect.

        Example:
          >>> Imputer().fit(np.zeros((10, 3))).n_features_in_
          3
        """
        pipeline.fit_imputer(self, pipeline.load_fit_data(self, data), y)
        return self

    def transform(self, data: Any) -> Any:
        """Fill the gaps in `data` with the fitted model.

        Args:
          data: The fitted table, or another with the same columns and any number of rows. It is
            not modified.

        Returns:
          A container of the same type, with the same observed values, text, dtypes, index and row
          order. A Dask DataFrame is read twice to build the task graph, and is filled when the
          result is computed.

        Raises:
          DataError: If a fitted column is missing, or the rows have another sampling interval.

        Example:
          >>> Imputer("last").fit(np.arange(5.0)).transform(np.array([7, np.nan, 9])).tolist()
          [7.0, 7.0, 9.0]
        """
        if is_dask_table(data):
            from jaximpute.distributed import dask_frames  # Deferred: Dask is optional.

            return dask_frames.fill_gaps(data, pipeline.create_block_filler(self))
        container = pipeline.wrap_data_as_fitted(self, data)
        result = pipeline.impute_table(self, container)
        _warn_about_unfilled_cells(container, result)
        return self._build_output(container, result, result.compute_values())

    def fit_transform(self, data: Any, y: Any = None) -> Any:
        """Call `fit` and then `transform`, parsing `data` only once.

        Args:
          data, y: As for `fit`.

        Returns:
          The filled table.

        Example:
          >>> Imputer().fit_transform(pd.Series([1, None, 3])).tolist()
          [1.0, 2.0, 3.0]
        """
        if is_dask_table(data):
            return self.fit(data, y).transform(data)
        container, table = pipeline.fit_imputer(self, pipeline.FitData(data), y)
        result = pipeline.impute_parsed_table(self, table)
        _warn_about_unfilled_cells(container, result)
        return self._build_output(container, result, result.compute_values())

    def interval(self, data: Any, level: float = 0.9) -> tuple[Any, Any]:
        """Return a prediction interval for each missing cell.

        Args:
          data: As for `transform`.
          level: The fraction of true values that the intervals should cover, up to 0.99.

        Returns:
          The lower and upper bounds, each shaped like the filled data. Both equal the value of an
          observed cell. They are NaN, with a warning, where too few gaps could be held out to
          calibrate them.

        Example:
          >>> walk = np.random.default_rng(0).normal(size=500).cumsum()
          >>> incomplete = np.where(np.arange(500) == 100, np.nan, walk)
          >>> lower, upper = Imputer().fit(incomplete).interval(incomplete, level=0.99)
          >>> bool(lower[100] < walk[100] < upper[100]), bool(lower[0] == walk[0] == upper[0])
          (True, True)
        """
        if is_dask_table(data):
            from jaximpute.distributed import dask_frames  # Deferred: Dask is optional.

            return dask_frames.compute_intervals(data, pipeline.create_block_filler(self), level)
        container = pipeline.wrap_data_as_fitted(self, data)
        result = pipeline.impute_table(self, container)
        lower_values, upper_values = result.compute_intervals(level)
        lower = self._build_output(container, result, lower_values)
        upper = self._build_output(container, result, upper_values)
        return lower, upper

    def sample(self, data: Any, draws: int = 20, seed: int = 0) -> list[Any]:
        """Draw several completed tables, for multiple imputation.

        A single filled table does not show the uncertainty of its fills. Compute a statistic from
        each draw: its spread over the draws is the uncertainty that the gaps cause.

        Args:
          data: As for `transform`.
          draws: The number of tables to draw.
          seed: The random seed. The same seed gives the same tables.

        Returns:
          Tables like the filled one. The drawn cells are correlated as observed values are, are
          centred on the fills, and have the spread of the intervals.

        Raises:
          DataError: If too few gaps could be held out to calibrate the spread.

        Example:
          >>> walk = np.random.default_rng(0).normal(size=500).cumsum()
          >>> incomplete = np.where(np.arange(500) // 10 == 10, np.nan, walk)
          >>> tables = Imputer().fit(incomplete).sample(incomplete, draws=50)
          >>> sums = [table.sum() for table in tables]
          >>> bool(min(sums) < walk.sum() < max(sums))
          True
        """
        check_count("draws", 0 if draws is None else draws)
        check_seed(seed)
        container = pipeline.wrap_data_as_fitted(self, data)
        result = pipeline.impute_table(self, container)
        drawn_values = result.sample_values(draws, seed)
        return [self._build_output(container, result, values) for values in drawn_values]

    def diagnose(self, data: Any) -> pd.DataFrame:
        """List the gaps that `transform` leaves missing, or that the model cannot explain.

        Args:
          data: As for `transform`.

        Returns:
          A pandas DataFrame with a row per gap: its subject's `id` (None without subjects), its
          `column`, the times of its first and last cell as `start` and `end`, and the `reason`.
          Without a time column, `start` and `end` count the subject's rows from 0. Gaps without
          support are listed even if ``unsupported="fill"`` fills them.

        Example:
          >>> table = pd.DataFrame({"shop": list("AABB"), "sales": [3.0, 4.0, None, None]})
          >>> Imputer(id="shop").fit(table).diagnose(table)
            id column  start  end                   reason
          0  B  sales      0    1  subject has no readings
        """
        return pipeline.impute_table(self, data).list_special_gaps()

    @require_task("classification", "regression")
    def predict(self, data: Any) -> Any:
        """Predict each subject's label, with a model that was fitted with a `task`.

        Args:
          data: As for `transform`.

        Returns:
          One label per subject, in order of first appearance: a Series by id for a pandas
          DataFrame, a DataArray by id for an xarray, and otherwise an array.

        Raises:
          OptionError: If the model has no `task`. It is also an `AttributeError`, so `hasattr`
            returns False.

        Example:
          >>> series = np.array([[[0.0], [0.1]], [[1.0], [1.1]]] * 8)
          >>> imputer = Imputer("gru-d", task="classification", steps=100)
          >>> imputer.fit(series, ["low", "high"] * 8).predict(series[:2]).tolist()
          ['low', 'high']
        """
        container = pipeline.wrap_data_as_fitted(self, data)
        label_encoder, outputs, subjects = self._compute_label_outputs(container)
        return container.label_by_subject(label_encoder.decode(outputs), subjects)

    @require_task("classification")
    def predict_proba(self, data: Any) -> Any:
        """Predict each subject's probability of each of `classes_`.

        Args:
          data: As for `transform`.

        Returns:
          A row per subject, as in `predict`, and a column per class.

        Raises:
          OptionError: If the model was not fitted with ``task="classification"``.

        Example:
          >>> series = np.array([[[0.0], [0.1]], [[1.0], [1.1]]] * 8)
          >>> imputer = Imputer("gru-d", task="classification", steps=100)
          >>> imputer = imputer.fit(series, ["low", "high"] * 8)
          >>> imputer.classes_.tolist(), imputer.predict_proba(series[:1]).round().tolist()
          (['high', 'low'], [[0.0, 1.0]])
        """
        container = pipeline.wrap_data_as_fitted(self, data)
        label_encoder, logits, subjects = self._compute_label_outputs(container)
        if not label_encoder.classes:
            raise OptionError(
                "predict_proba needs task='classification', but the model was fitted with "
                f"task={label_encoder.task!r}."
            )
        return container.label_by_subject(softmax(logits, axis=1), subjects, label_encoder.classes)

    def attention(self, data: Any) -> np.ndarray:
        """Return the attention weights between time steps, for every layer and head.

        Args:
          data: As for `transform`. Subjects are in order of first appearance, or form one series
            if they are pooled as stations. Each is split into consecutive windows, of which the
            last may overlap the previous one.

        Returns:
          An array shaped (windows, layers, heads, queries, keys), which sums to 1 over the keys.
          It is zero at the steps that pad a short subject's window.

        Raises:
          OptionError: If the model has no network with attention over time.

        Example:
          >>> hyperparameters = {"depth": 1, "heads": 2, "width": 8, "window": 5}
          >>> imputer = Imputer("transformer", steps=1, hyperparameters=hyperparameters)
          >>> imputer.fit(np.arange(20.0)).attention(np.arange(15.0)).shape
          (3, 1, 2, 5, 5)
        """
        table = pipeline.parse_table(self, data)
        panel = self.fitted_.standardise(table)
        subject_order = table.row_index.get_order_of_appearance()
        return compute_attention_maps(self.fitted_.ensemble, panel, subject_order)

    @property
    def report_(self) -> pd.DataFrame:
        """Each column's method and held-out error, beside that of linear interpolation.

        Returns:
          A row per filled column, with `method`, `gaps`, `held_out`, `mae`, its standard error
          `mae_error`, `linear_mae`, `spikes` and `note`. Errors are in the column's units.

        Example:
          >>> Imputer("linear").fit(pd.DataFrame({"x": [1, None, 3]})).report_.gaps.to_dict()
          {'x': 1}
        """
        check_fitted(self)
        return pd.DataFrame(self.fitted_.report).set_index("column")

    @property
    def constraints_(self) -> list[str]:
        """The relations that held in every complete row of the fit, and that fills satisfy.

        Returns:
          A formula for each identity, order and running total. In it, ``diff(x)`` is the change in
          `x` since the previous row. The list is empty after a fit with ``constraints=False``.

        Example:
          >>> low, spread = np.random.default_rng(0).random((2, 100))
          >>> Imputer("linear").fit(pd.DataFrame({"low": low, "high": low + spread})).constraints_
          ['low <= high']
        """
        check_fitted(self)
        return self.fitted_.constraints.describe(self.fitted_.schema.variables)

    @property
    def classes_(self) -> np.ndarray:
        """The sorted class labels of a classifier. See `predict_proba` for an example."""
        check_fitted(self)
        check_task(self, "classes_", ("classification",))
        label_encoder = self.fitted_.label_encoder
        return np.array(label_encoder.classes if label_encoder else ())

    def _build_output(
        self, container: Container, result: ImputationResult, values: np.ndarray
    ) -> Any:
        """Write `values` into the gaps, and convert to the input's type or that of `set_output`."""
        filled_table = result.write_values(values)
        output_library = self._get_output_library()
        if output_library == "pandas":
            return container.to_pandas(filled_table)
        if output_library == "polars":
            return to_polars(container, filled_table, result.table)
        return container.restore(filled_table, result.table)

    def _compute_label_outputs(
        self, container: Container
    ) -> tuple[LabelEncoder, np.ndarray, pd.Index]:
        """Return the label encoder, and the network's outputs with the id of each row's subject."""
        table = pipeline.parse_table(self, container)
        label_encoder = self.fitted_.label_encoder
        network = self.fitted_.ensemble.network
        if label_encoder is None or network is None:
            raise OptionError(
                "predict needs a model fitted with task='classification' or 'regression' and "
                "labels y, but this one was fitted with task=None."
            )
        subject_order = table.row_index.get_order_of_appearance()
        outputs = network.label_outputs(self.fitted_.standardise(table))
        return label_encoder, outputs[subject_order], table.row_index.subjects[subject_order]


def _warn_about_unfilled_cells(container: Container, result: ImputationResult) -> None:
    """Warn about spikes, jumps, and gaps that stay unfilled although no option asked so."""
    notes = [
        *result.describe_omissions(),
        *describe_unfilled_columns(result.table),
        *container.describe_unfilled_gaps(result.table),
    ]
    for note in notes:
        warn(note)


def impute(data: Any, **options: Any) -> Any:
    """Fill the gaps in `data` in one call: ``Imputer(**options).fit_transform(data)``.

    Args:
      data: As for `Imputer.fit`: a table, a series, an xarray or an array, with NaN or null at its
        gaps.
      options: Any parameters of `Imputer`.

    Returns:
      The filled data, in a container of the same type.

    Example:
      >>> impute(np.array([1000, np.nan, 1002])).tolist()
      [1000.0, 1001.0, 1002.0]
    """
    return Imputer(**options).fit_transform(data)
