"""The task that trains a series model to reconstruct randomly hidden cells."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray
from scipy.special import log_softmax

from jaximpute import metrics
from jaximpute.errors import OptionError
from jaximpute.lazy_arrays import is_out_of_core
from jaximpute.panel import Panel
from jaximpute.panel_sampling import select_segments
from jaximpute.training.batch import Example
from jaximpute.training.hiding import GapMix
from jaximpute.training.inference import predict_windows
from jaximpute.training.recipe import Recipe, RecipeTask
from jaximpute.training.sampling import draw_index, get_window_start
from jaximpute.training.store import Store
from jaximpute.training.task import PyTree, TrainState
from jaximpute.training.window_record import WindowRecord
from jaximpute.training.windows import Windows

# Validation runs after every round, so a large panel is subsampled to about this many cells.
MAX_VALIDATION_CELLS = 80_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeriesRecipe(Recipe):
    """The training settings of a series model.

    Attributes:
      window: The number of rows in a training window.
      gaps: The distribution of the cells to hide in each window.
    """

    window: int
    gaps: GapMix


class Validation(NamedTuple):
    """The validation data of a `SeriesTask`.

    Attributes:
      windows: The windows that cover the held-out cells, in which those cells are missing.
      targets: The values of the held-out cells, in row-major order.
      labelled_windows: A sample of the windows whose subject has a label, if labels are scored.
      labels: The label of each of `labelled_windows`.
    """

    windows: Windows
    targets: Float[np.ndarray, "targets"]
    labelled_windows: Windows | None = None
    labels: Float[np.ndarray, "windows"] | None = None

    @classmethod
    def from_panel(
        cls,
        panel: Panel,
        holdout_mask: Bool[np.ndarray, "rows variables"],
        window: int,
        score_labels: bool = False,
    ) -> Validation:
        """Hold out cells of `panel` for validation.

        Args:
          panel: The standardised data. If it is out of core, a bounded sample of it is loaded.
          holdout_mask: The mask of the observations to hide and score.
          window: The number of rows in a window.
          score_labels: Whether to score the panel's labels too, if it has any.

        Returns:
          The validation data.

        Raises:
          OptionError: If `panel` is out of core, and `holdout_mask` is empty or has another shape.
        """
        if is_out_of_core(panel.values):
            panel, holdout_mask = _sample_holdout_segments(panel, holdout_mask)
        masked_panel = panel.hide(holdout_mask)
        windows = Windows.from_panel(masked_panel, window, holdout_mask, overlap=1)
        targets = panel.values[holdout_mask]
        if not score_labels or panel.labels is None or np.isnan(panel.labels).all():
            return cls(windows, targets)

        row_labels = panel.labels[panel.subject_of_row]
        has_label = ~np.isnan(row_labels)[:, None]
        labelled_windows = Windows.from_panel(masked_panel, window, has_label, overlap=1)
        cell_count = len(labelled_windows.starts) * window * panel.variable_count
        stride = math.ceil(cell_count / MAX_VALIDATION_CELLS)
        labelled_windows = labelled_windows._replace(
            starts=labelled_windows.starts[::stride],
            sizes=labelled_windows.sizes[::stride],
            target_mask=np.zeros_like(holdout_mask),
        )
        return cls(windows, targets, labelled_windows, row_labels[labelled_windows.starts])


class SeriesTask(RecipeTask[Any, SeriesRecipe]):
    """Trains a `SeriesModel` on windows of a `Store`, or on the records of a stream."""

    def init_params(self, key: PRNGKeyArray, data: PyTree) -> PyTree:
        """Initialise the model on a batch of zeros with the shapes of one example."""
        shapes = jax.eval_shape(self.sample, key, data).batch
        batch = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape), leaf.dtype), shapes)
        return self.model.init(key, batch)["params"]

    def sample(self, key: PRNGKeyArray, data: PyTree) -> Example:
        """Draw a window from a `Store`, or take a stream's record, and hide random cells in it."""
        window = self.recipe.window
        if not isinstance(data, Store):
            record = WindowRecord.from_record(data, window)
            hiding = self.recipe.gaps.draw(key, *record.values.shape)
            return record.hide(hiding.cells)
        padded_row_count, variable_count = data.values.shape
        centre = draw_index(key, data.row_count, padded_row_count)
        subject_start, subject_end = data.subject_bounds[:, centre]
        start = get_window_start(centre, subject_start, subject_end, window)
        return data.cut(start, self.recipe.gaps.draw(key, window, variable_count))

    def evaluate(self, state: TrainState, validation: Validation) -> float:
        """Return the MAE on the held-out cells, plus the label loss if labels are scored."""
        prediction = predict_windows(self.model, state.params, validation.windows)
        error = metrics.mae(validation.targets, prediction.fill)
        if validation.labelled_windows is None or validation.labels is None:
            return error
        outputs = predict_windows(self.model, state.params, validation.labelled_windows).labels
        if outputs is None:
            return error
        return error + _compute_label_loss(outputs, validation.labels)


def _sample_holdout_segments(
    panel: Panel, holdout_mask: Bool[np.ndarray, "rows variables"]
) -> tuple[Panel, Bool[np.ndarray, "sampled_rows variables"]]:
    """Load a bounded sample of the segments with held-out cells, and their rows of the mask."""
    if holdout_mask.shape != panel.values.shape:
        raise OptionError(
            f"The validation mask has shape {holdout_mask.shape}, but its panel has shape "
            f"{panel.values.shape}."
        )
    segments = select_segments(panel, holdout_mask)
    if len(segments.starts) == 0:
        raise OptionError("The validation mask selects no cell.")
    return panel.spans(*segments), holdout_mask[segments.rows]


def _compute_label_loss(
    outputs: Float[np.ndarray, "windows outputs"], labels: Float[np.ndarray, "windows"]
) -> float:
    """Return the MAE for one regression output, or the mean cross-entropy for class logits."""
    if outputs.shape[1] == 1:
        return metrics.mae(labels, outputs[:, 0])
    log_probabilities = log_softmax(outputs, axis=1)
    return float(-log_probabilities[np.arange(len(labels)), labels.astype(int)].mean())
