"""The isolation of jobs in subprocesses."""

import faulty_kernels

from jaximpute.autotuning import subprocess_runner
from jaximpute.autotuning.subprocess_runner import Failure, Job, run_jobs

HANGING_JOB = Job("faulty_kernels:prepare_kernel_benchmark", (faulty_kernels.HANGS,))
WORKING_JOB = Job("faulty_kernels:prepare_throughput", ("training", "st-impute", 1))


def test_run_jobs_continues_after_a_timeout(monkeypatch):
    receive_message = subprocess_runner._Worker.receive_message

    # Only the hanging job gets the short timeout, which a loaded machine could make the other miss.
    def receive_with_short_timeout(worker, timeout, start_time):
        return receive_message(worker, 0.1 if worker.job == HANGING_JOB else timeout, start_time)

    monkeypatch.setattr(subprocess_runner._Worker, "receive_message", receive_with_short_timeout)
    failure, result = run_jobs([HANGING_JOB, WORKING_JOB], timeout=300, max_concurrency=2)
    assert failure == Failure("timed out after 0.1 s")
    assert result["seconds"] == 0.002
