"""`Network`, a trained series model, and `fit_networks`, which trains one on a panel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaximpute.errors import OptionError
from jaximpute.models.base import SeriesModel
from jaximpute.panel import Panel
from jaximpute.registry import History, Size
from jaximpute.training import precision
from jaximpute.training.code_digest import isolate_checkpoints
from jaximpute.training.feeds import is_batch_iterable
from jaximpute.training.hiding import Hiding
from jaximpute.training.hyperparameters import Design
from jaximpute.training.inference import Prediction, compute_attention_maps, predict_windows
from jaximpute.training.iterator_stream import IteratorStream
from jaximpute.training.panel_stream import fits_on_device
from jaximpute.training.series import SeriesRecipe, Validation
from jaximpute.training.stages import train_stages
from jaximpute.training.store import Store
from jaximpute.training.task import PyTree, Task
from jaximpute.training.windows import Windows


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A series model with trained parameters. Its inputs and outputs are in standardised units.

    Attributes:
      model: The architecture.
      params: Its parameters, in float32.
      window: The number of rows in each of its input windows.
      history: A dict for each training round: `step`, `loss`, each loss term and `validation`.

    Example:
      >>> from jaximpute.training.inference import Output
      >>> class WindowMean(SeriesModel):
      ...     def __call__(self, batch, key=None):
      ...         mean = batch.values.sum(1, keepdims=True) / batch.observed.sum(1, keepdims=True)
      ...         return Output(mean.repeat(batch.values.shape[1], 1)[..., None], label=mean[:, 0])
      >>> network = Network(WindowMean(), params={}, window=3)
      >>> panel = Panel.from_samples(np.array([[[1.0], [np.nan], [4.0]]]))
      >>> network.fill(panel).tolist()
      [[1.0], [2.5], [4.0]]
      >>> network.predict(panel, ~panel.observed).fill.tolist()
      [2.5]
      >>> network.estimate(panel, ~panel.observed).tolist()
      [[2.5]]
      >>> network.label_outputs(panel).tolist()
      [[2.5]]
    """

    model: SeriesModel
    params: PyTree
    window: int
    history: History = ()

    def predict(
        self, panel: Panel, wanted: Bool[np.ndarray, "rows variables"], overlap: int = 2
    ) -> Prediction:
        """Apply the model to overlapping windows, and blend them with weights that peak centrally.

        Args:
          panel: Series of any lengths.
          wanted: The mask of the cells to estimate. Windows without such a cell are skipped.
          overlap: The approximate number of windows that contain each row of a long series.

        Returns:
          The quantiles of those cells in row-major order, and each window's label outputs.
        """
        windows = Windows.from_panel(panel, self.window, wanted, overlap)
        return predict_windows(self.model, self.params, windows)

    def estimate(
        self, panel: Panel, cells: Bool[np.ndarray, "rows variables"]
    ) -> Float[np.ndarray, "cells levels"]:
        """Estimate missing cells. All series methods have this interface.

        Args:
          panel: Series of any lengths.
          cells: The mask of the cells to estimate.

        Returns:
          Their quantiles, in row-major order. Most models return only the median.
        """
        return self.predict(panel, cells).quantiles

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        """Impute every missing cell.

        Args:
          panel: Series of any lengths.

        Returns:
          A copy of `panel.values`, with the median estimate in each missing cell.
        """
        missing = ~panel.observed
        estimates = self.predict(panel, missing).dense_fill
        return np.where(missing, estimates, np.asarray(panel.values, np.float64))

    def attention(self, panel: Panel) -> Float[np.ndarray, "windows layers heads queries keys"]:
        """Compute the model's `attention_maps` for all of `panel`.

        Args:
          panel: Series of any lengths. Each is split into consecutive windows, of which the last
            may overlap the previous one.

        Returns:
          The attention weights of each window, ordered by subject and then by time.

        Raises:
          OptionError: If the model has no attention over time.
        """
        all_cells = np.ones(panel.values.shape, bool)
        windows = Windows.from_panel(panel, self.window, all_cells, overlap=1)
        return compute_attention_maps(self.model, self.params, windows)

    def expected_params(self, variables: int, periods: tuple[float, ...]) -> PyTree:
        """Return the shapes and dtypes of the model's parameters, without initialising them.

        Args:
          variables: The number of variables in the data.
          periods: The calendar periods of the data.

        Returns:
          A pytree of `jax.ShapeDtypeStruct` with the structure of `params`.

        Example:
          >>> from jaximpute.models.gru_d import GRUD
          >>> network = Network(GRUD(width=5), params=None, window=4)
          >>> network.expected_params(3, ())["output"]["kernel"].shape
          (5, 3)
        """

        def init_params(store: Store) -> PyTree:
            hiding = Hiding.nothing(self.window, variables)
            examples = jax.vmap(store.cut, in_axes=(0, None))(jnp.zeros(1, int), hiding)
            return self.model.init(jax.random.key(0), examples.batch)["params"]

        return jax.eval_shape(init_params, _create_dummy_store(variables, periods))

    def label_outputs(self, panel: Panel) -> Float[np.ndarray, "subjects outputs"]:
        """Predict each subject's label.

        Args:
          panel: Series of any lengths.

        Returns:
          The class logits or the regression value, averaged over each subject's windows.

        Raises:
          OptionError: If the model was trained without labels.
        """
        all_cells = np.ones(panel.values.shape, bool)
        windows = Windows.from_panel(panel, self.window, all_cells)
        labels = predict_windows(self.model, self.params, windows).labels
        if labels is None:
            raise OptionError("This model was trained without labels.")
        window_offsets = np.searchsorted(windows.starts, panel.offsets)
        return np.add.reduceat(labels, window_offsets[:-1]) / np.diff(window_offsets)[:, None]


def default_size() -> Size:
    """Return the default network size.

    Returns:
      The same size on every device, since the large networks are more accurate only on some data.

    Example:
      >>> default_size()
      'small'
    """
    return "small"


def build_series_design(model: SeriesModel, recipe: SeriesRecipe, panel: Panel) -> Design:
    """Return the `Design` of `model` and `recipe` for data with the shape of `panel`."""
    store = _create_dummy_store(panel.variable_count, panel.periods)

    def list_stages(model: SeriesModel, recipe: SeriesRecipe) -> list[tuple[Task, Store]]:
        return [(task, store) for task, _ in model.stages(recipe)]

    return Design(model, recipe, list_stages)


def apply_precision_policy(
    model: SeriesModel, recipe: SeriesRecipe
) -> tuple[SeriesModel, SeriesRecipe, precision.PrecisionPolicy]:
    """Set `model.dtype` and `recipe.precision`, where they are None, to the fastest for the device.

    Args:
      model: The architecture. If it has a `dtype`, that also determines the default precision.
      recipe: Its training settings.

    Returns:
      The updated model and recipe, and the policy that they now follow.
    """
    if model.dtype:
        policy = precision.PrecisionPolicy(model.dtype, model.matmul_precision)
    else:
        policy = precision.select_precision_policy()
    if recipe.precision:
        policy = policy._replace(precision=recipe.precision)
    model = model.clone(dtype=policy.dtype)
    recipe = dataclasses.replace(recipe, precision=policy.precision)
    return model, recipe, policy


def fit_networks(
    model: SeriesModel,
    recipe: SeriesRecipe,
    panel: Panel | Iterable[PyTree],
    validation: tuple[Panel, Bool[np.ndarray, "rows variables"]] | None,
    *,
    seeds: Sequence[int] = (0,),
    patience: int | None = None,
    score_labels: bool = False,
    **options: Any,
) -> list[Network]:
    """Train one network per seed, in one program and in the fastest precision for the device.

    Args:
      model: The architecture.
      recipe: Its training settings. A method's `design` function returns both.
      panel: The standardised training data. It is streamed from the host if it is a large
        memory-mapped array, or would take more than half of a device's memory. It may also be an
        iterator with a batch for each step: an array of shape (batch_size, window, variables) with
        NaN for missing values, or a dict of the arguments of `Batch.of`.
      validation: A panel, and the mask of its observations to hide and score. With None, the last
        parameters are returned.
      seeds: One seed for each network.
      patience: Stop after this many rounds without a lower validation score. None disables early
        stopping.
      score_labels: Whether to add the loss on the validation panel's labels to the score, which is
        otherwise the mean absolute error of the fills.
      **options: Other keyword arguments of `train_many`, such as `checkpoints` and `callback`. To
        fine-tune with this recipe, `states` may hold a `Network` for each seed.

    Returns:
      A network for each seed, with the parameters of its best round and its `history`.

    Raises:
      OptionError: If the recipe has a weight for a term that the model's loss does not return.
      TrainingError: If the loss is not finite.

    Example:
      >>> import flax.linen as nn
      >>> from jaximpute.models.base import Problem, baseline_recipe
      >>> from jaximpute.training.inference import Output
      >>> class Linear(SeriesModel):
      ...     @nn.compact
      ...     def __call__(self, batch, key=None):
      ...         return Output(nn.Dense(2)(batch.values)[..., None])
      >>> panel = Panel.from_samples(np.linspace(-2, 2, 8).repeat(2).reshape(1, 8, 2))
      >>> recipe = baseline_recipe(Problem(panel), rate=0.05)
      >>> (network,) = fit_networks(Linear(), recipe, panel, None)
      >>> network.fill(Panel.from_samples(np.array([[[1.0, np.nan]]]))).round(1).tolist()
      [[1.0, 1.0]]
    """
    model, recipe, policy = apply_precision_policy(model, recipe)
    precision.suggest_tuning()
    data, design = _prepare_data(model, recipe, panel)
    options = isolate_checkpoints(options, design)
    validation_data = None
    if validation is not None:
        validation_data = Validation.from_panel(*validation, recipe.window, score_labels)
    options |= {"batch_size": recipe.batch_size, "seeds": seeds, "patience": patience}
    results = train_stages(model.stages(recipe), data, validation_data, policy, **options)
    inference_model = model.clone(dtype="float32")
    return [Network(inference_model, params, recipe.window, history) for params, history in results]


def _prepare_data(
    model: SeriesModel, recipe: SeriesRecipe, panel: Panel | Iterable[PyTree]
) -> tuple[Store | Panel | IteratorStream, Design]:
    """Return the `data` for the training loop, and the design for data of that shape."""
    if isinstance(panel, Panel):
        data = Store.of(panel) if fits_on_device(panel) else panel
        return data, build_series_design(model, recipe, panel)
    if not is_batch_iterable(panel):
        raise OptionError(
            f"panel must be a Panel or an iterator of batches, not a {type(panel).__name__}. "
            "Wrap an array with Panel.from_samples, or a list of batches with iter."
        )
    stream = IteratorStream(panel, recipe.batch_size)
    stages = [(task, stream.get_example(task)) for task, _ in model.stages(recipe)]
    return stream, Design(model, recipe, lambda *_: stages)


def _create_dummy_store(variable_count: int, periods: tuple[float, ...]) -> Store:
    """Return a store of one row of zeros, for tracing."""
    panel = Panel.from_samples(np.zeros((1, 1, variable_count)))
    return Store.of(dataclasses.replace(panel, periods=periods))
