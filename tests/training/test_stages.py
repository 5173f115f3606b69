import dataclasses
import itertools

import numpy as np
import pytest
from toys import SERIES_RECIPE, Constant, Interruption, MeanTask, make_interrupting_callback

from jaximpute.errors import OptionError
from jaximpute.models.base import masked_error
from jaximpute.network import fit_networks
from jaximpute.panel import Panel
from jaximpute.training.precision import PrecisionPolicy
from jaximpute.training.series import SeriesTask
from jaximpute.training.stages import train_stages

PANEL = Panel.from_samples(np.full((1, 12, 1), 9.0))
RECIPE = dataclasses.replace(
    SERIES_RECIPE, anneal=False, loss_weights=(("refinement", 2.0), ("label", 0.5))
)


class TwoStageConstant(Constant):
    """A model whose second stage has a loss term that the first does not."""

    def stages(self, recipe):
        return [(SeriesTask(self, recipe), 10), (RefinementTask(self, recipe), 10)]


class RefinementTask(SeriesTask):
    def loss(self, params, batch, key):
        return {"refinement": masked_error(params["level"], batch.targets, batch.hidden)}


@dataclasses.dataclass(frozen=True)
class StreamedMeanTask(MeanTask):
    def sample(self, key, data):
        return data


@pytest.fixture(scope="module")
def network():
    return fit_networks(TwoStageConstant(), RECIPE, PANEL, None)[0]


def test_train_stages_accumulates_steps_in_history(network):
    assert [entry["step"] for entry in network.history] == list(range(1, 21))


def test_train_stages_applies_one_recipes_weights_to_each_stage(network):
    first_entry, *_, last_entry = network.history
    assert first_entry["loss"] == first_entry["imputation"] == 9
    assert last_entry["loss"] == pytest.approx(2 * last_entry["refinement"])


def test_train_stages_starts_from_trained_network(network):
    (fine_tuned,) = fit_networks(TwoStageConstant(), RECIPE, PANEL, None, states=[network])
    assert fine_tuned.history[0]["imputation"] == pytest.approx(9 - network.params["level"])


def test_train_stages_rejects_weight_for_term_of_no_stage():
    recipe = dataclasses.replace(RECIPE, loss_weights=(("refined", 2.0),))
    with pytest.raises(OptionError, match="Unknown loss term 'refined'"):
        fit_networks(TwoStageConstant(), recipe, PANEL, None)


def test_train_stages_resumes_iterator_after_early_stopping(tmp_path):
    def train_two_stages(**options):
        stages = [(StreamedMeanTask(0.1), 20), (StreamedMeanTask(0.2), 20)]
        batches = (np.sin(np.arange(4) + start) + 3 for start in itertools.count(step=4))
        policy = PrecisionPolicy("float32")
        return train_stages(
            stages, batches, -5.0, policy, batch_size=4, seeds=[0], patience=1, **options
        )

    with pytest.raises(Interruption):
        train_two_stages(checkpoints=tmp_path, callback=make_interrupting_callback(6))
    assert train_two_stages(checkpoints=tmp_path) == train_two_stages()
