"""Training, checkpointing and saving in two processes with two devices each."""

import json

import numpy as np
import pytest
from helpers import run_on_two_hosts
from toys import train_linear_model

pytestmark = pytest.mark.slow

HOST_SCRIPT = """
import json, sys
import jax
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices
import jaximpute.estimators.imputer, jaximpute.saving.records

directory, address, process_index = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(process_index),
    coordinator_bind_address=address, cluster_detection_method="deactivate",
)
from toys import train_linear_model

imputer = jaximpute.Imputer().fit(np.array([1, np.nan, 3]))
# Saving and loading on one host alone must not desynchronise the checkpoints that follow.
if jax.process_index() == 0:
    imputer.save(directory + "/single-host-model")
    jaximpute.load(directory + "/single-host-model")

steps = []
options = {"checkpoints": directory, "on_round": lambda step, _: steps.append(step)}
report = {"device_count": jax.device_count(), "steps": steps}
report["resident"] = train_linear_model(**options)
report["restored"] = train_linear_model(**options)
report["streamed"] = train_linear_model(is_streamed=True)

imputer.save(directory + "/model")
sync_global_devices("saved")
report["fills"] = jaximpute.load(directory + "/model").transform(np.array([2, np.nan, 4])).tolist()
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def host_reports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hosts")
    outputs = run_on_two_hosts(HOST_SCRIPT, directory, devices=2, timeout=240)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_train_on_two_hosts_matches_one_device(host_reports):
    expected = train_linear_model()
    for report in host_reports:
        assert report["device_count"] == 4
        np.testing.assert_allclose(report["resident"], expected, rtol=1e-4)
        np.testing.assert_allclose(report["streamed"], expected, rtol=1e-4)


def test_train_on_two_hosts_restores_checkpoint(host_reports):
    for report in host_reports:
        assert report["steps"] == [3, 6]
        assert report["restored"] == report["resident"]


def test_save_on_two_hosts_writes_loadable_model(host_reports):
    assert [report["fills"] for report in host_reports] == [[2, 3, 4]] * 2
