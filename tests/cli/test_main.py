"""The modules that the commands import."""

import pytest
from helpers import run_python

CLASSICAL_COMMANDS_SCRIPT = """
import contextlib, sys
from jaximpute.cli import main
for command in (["fill", "--id", "id", "--time", "time"], ["curves", "--method", "pace"]):
    with contextlib.suppress(SystemExit):
        main([*command, "in.csv", "-o", f"{command[0]}.csv"])
assert "jax" not in sys.modules
"""


def test_cli_import_loads_no_numerical_library():
    script = "import sys, jaximpute.cli; print({'jax', 'numpy', 'pandas'} & set(sys.modules))"
    assert run_python("-c", script).stdout == "set()\n"


@pytest.mark.slow
def test_main_does_not_import_jax_without_a_network(tmp_path):
    rows = [f"{index // 4},{index % 4},{index % 7 or ''}\n" for index in range(40)]
    (tmp_path / "in.csv").write_text("id,time,value\n" + "".join(rows))

    run_python("-c", CLASSICAL_COMMANDS_SCRIPT, cwd=tmp_path)

    assert (tmp_path / "fill.csv").exists()
    assert (tmp_path / "curves.csv").exists()
