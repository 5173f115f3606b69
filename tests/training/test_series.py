import numpy as np
import pytest
from toys import SERIES_RECIPE, Constant

from jaximpute.panel import Panel
from jaximpute.training.series import SeriesTask, Validation
from jaximpute.training.task import TrainState


@pytest.mark.parametrize(
    ("label_outputs", "score_labels", "expected_label_loss"),
    [(1, False, 0), (1, True, 2.0), (2, False, 0), (2, True, np.log1p(np.exp(3.0)))],
)
def test_evaluate_adds_label_loss_of_labelled_subjects(
    label_outputs, score_labels, expected_label_loss
):
    panel = Panel.from_samples(np.full((2, 4, 1), 2.5), labels=np.array([np.nan, 1.0]))
    holdout_mask = np.arange(8)[:, None] == 1
    validation = Validation.from_panel(panel, holdout_mask, 4, score_labels)
    state = TrainState({"level": np.float32(3)}, moments=(), settings=None)
    score = SeriesTask(Constant(label_outputs), SERIES_RECIPE).evaluate(state, validation)
    assert score == pytest.approx(0.5 + expected_label_loss)
