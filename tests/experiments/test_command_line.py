import pytest
from helpers import run_python


@pytest.mark.slow
def test_main_reports_missing_data_in_one_line(tmp_path):
    arguments = ["-m", "jaximpute.experiments.activity", "--data-dir", tmp_path]

    result = run_python(*arguments, check=False, cwd=tmp_path)

    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "--simulated" in result.stderr
