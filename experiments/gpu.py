"""Run every measurement that needs a GPU.

Usage: ``python experiments/gpu.py [JOB ...]``

Each job's output and wall time go to a log. A job that has a log is skipped, so a second run
resumes the first. The benchmarks and the studies also save partial results, so an interrupted job
loses little work.
"""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

SCRIPT_DIRECTORY = Path(__file__).parent
STUDIES = ("records", "activity", "simulation", "electricity", "physionet", "air_quality")


def list_jobs(output_directory: Path) -> dict[str, list[str | Path]]:
    """Return the interpreter's arguments for each job, in order of priority."""
    jobs: dict[str, list[str | Path]] = {"tune": ["-m", "jaximpute", "tune"]}
    for name, stem in [("speed", "speed"), ("time-to-error", "time_to_error")]:
        jobs[name] = [SCRIPT_DIRECTORY / f"{stem}.py", "--out", output_directory / f"{stem}.csv"]
    for name in STUDIES:
        module = f"jaximpute.experiments.{name}"
        jobs[name] = ["-m", module, "--preset", "paper", "--out", output_directory / name]
    return jobs


def run_job(name: str, arguments: list[str | Path], log_path: Path) -> str:
    """Run a job, and return its log, which is written to `log_path` only if the job succeeds."""
    start_time = time.perf_counter()
    result = subprocess.run(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    log = f"{result.stdout}\n{name} took {time.perf_counter() - start_time:.1f} s\n"
    if result.returncode != 0:
        log_path = log_path.with_suffix(".failed")
    log_path.write_text(log)
    return log


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, out: Path = Path("runs/gpu")
) -> None:
    """Run the named jobs, or all of them. A job that has already succeeded is skipped."""
    jobs = list_jobs(out)
    unknown_names = sorted(set(names or ()) - set(jobs))
    if unknown_names:
        raise typer.BadParameter(f"Unknown jobs {unknown_names}. Choose from {list(jobs)}.")
    out.mkdir(parents=True, exist_ok=True)
    for name in names or jobs:
        log_path = out / f"{name}.log"
        if log_path.exists():
            print(log_path.read_text())
        else:
            print(run_job(name, jobs[name], log_path))


if __name__ == "__main__":
    typer.run(main)
