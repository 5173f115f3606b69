"""``jaximpute tune`` on a simulated GPU."""

import faulty_kernels
import pytest
from helpers import requires_mosaic, run_command

from jaximpute.cli import tune
from jaximpute.layers.kernels import autotune_cache, support
from jaximpute.layers.kernels.autotune_cache import Choices

CONCURRENT_OPTIONS = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}


@pytest.fixture(autouse=True)
def _simulate_gpu(monkeypatch):
    monkeypatch.setattr(tune, "DESCRIPTION_JOB", "faulty_kernels:prepare_description")
    monkeypatch.setattr(tune, "KERNEL_JOB", "faulty_kernels:prepare_kernel_benchmark")
    monkeypatch.setattr(tune, "THROUGHPUT_JOB", "faulty_kernels:prepare_throughput")


def parse_table_rows(output):
    """Return the cells of each row of the Markdown tables in `output`."""
    rows = []
    for line in output.splitlines():
        if "|" in line:
            rows.append([cell.strip() for cell in line.split("|")[1:-1]])
    return rows


@pytest.mark.slow
@requires_mosaic
@pytest.mark.usefixtures("empty_cache")
def test_tune_chooses_only_correct_and_faster_kernels(capsys):
    run_command("tune")

    rows = parse_table_rows(capsys.readouterr().out)
    decisions = {(row[0], row[1]): row[-1] for row in rows}
    for config, reason in [
        (faulty_kernels.INCORRECT, "incorrect result, "),
        (faulty_kernels.NONDETERMINISTIC, "between runs"),
        (faulty_kernels.ABORTS, "crashed (Abort"),
        (faulty_kernels.ABORTS, "illegal instruction"),
        (faulty_kernels.RAISES, "NotImplementedError: no such layout"),
        (faulty_kernels.UNSUPPORTED, "needs a Hopper GPU"),
    ]:
        decision = decisions[config.kernel, str(config.width)]
        assert decision.startswith("XLA: ")
        assert reason in decision
    assert autotune_cache.load_choices(support.get_platform()) == {
        32: Choices({faulty_kernels.CORRECT}, CONCURRENT_OPTIONS),
        1024: Choices({faulty_kernels.CORRECT, faulty_kernels.FAST_WHEN_LARGE}, {}),
    }


def test_choose_compiler_options_rejects_options_that_change_the_loss():
    choices = tune.choose_compiler_options({32: Choices()}, timeout=300)
    assert choices == {32: Choices(compiler_options=CONCURRENT_OPTIONS)}


def test_print_throughput_reports_a_failed_job_beside_the_others(capsys):
    tune.print_throughput("cpu", timeout=300)
    rows = parse_table_rows(capsys.readouterr().out)
    assert ["training", "st-impute", "32", "2.000", "16,000", "plain XLA, float32"] in rows
    assert [
        "filling",
        "cellnet",
        "1,024",
        "",
        "",
        "failed: MemoryError: the device is full",
    ] in rows
