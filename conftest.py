"""Configuration and fixtures for all tests and doctests, which are deterministic and CPU-only."""

import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
# The tests' programs are small, and take far longer to optimize than to run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Each xdist worker has one core, on which idle BLAS threads would busy-wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The size of XLA's thread pool, which defaults to the core count. Pallas's interpreter blocks one
# thread per kernel and one per warpgroup at a barrier, and deadlocks if the pool is exhausted.
os.environ["PJRT_NPROC"] = "8"

# The modules in tests/devices build eight-device meshes on import. JAX fixes its device count at
# start-up, so they run in a separate pytest process.
collect_ignore_glob = []
if os.environ.get("JAX_NUM_CPU_DEVICES") != "8":
    collect_ignore_glob.append("tests/devices/*")

# The variable is removed so that only tests that request `real_data` can read the data sets.
_DEFAULT_DATA_DIRECTORY = Path(__file__).parent.parent / "shared" / "data"
_DATA_DIRECTORY = Path(os.environ.pop("JAXIMPUTE_DATA", _DEFAULT_DATA_DIRECTORY))

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    """Create one JAX compilation cache, which xdist workers and subprocesses inherit."""
    cache_directory = tempfile.TemporaryDirectory(prefix="jaximpute-tests-")
    config.add_cleanup(cache_directory.cleanup)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache_directory.name)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    # Tracing allocates millions of long-lived objects, which each garbage collection traverses.
    gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    """Mark the doctests that train a network as slow, since a doctest has no decorator."""
    for item in items:
        is_estimator_doctest = item.name.startswith("jaximpute.estimators.")
        if is_estimator_doctest and "steps=" in item.dtest.docstring:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_cache(tmp_path_factory):
    """Keep the tests out of the user's cache directory."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Use an empty jaximpute cache, then clear JAX's traces, which embed the kernel choices."""
    import jax

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    jax.clear_caches()


@pytest.fixture
def no_shared_compilation_cache(monkeypatch):
    """Keep subprocesses from inheriting the test run's compilation cache.

    JAX does not write entries atomically, so a subprocess that is killed, or whose disk is full,
    could leave a truncated entry for other tests to read.
    """
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")


@pytest.fixture
def optimized_training(monkeypatch):
    """Compile the training step at XLA's default optimization level, for long training runs."""
    from jaximpute.training import mesh, step

    def get_optimized_options(devices):
        return mesh.get_compiler_options(devices) | {"xla_backend_optimization_level": 3}

    monkeypatch.setattr(step, "get_compiler_options", get_optimized_options)


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of the public data sets, or skip the test if there is none."""
    if not _DATA_DIRECTORY.is_dir():
        pytest.skip("set JAXIMPUTE_DATA to a directory of the public data sets")
    return _DATA_DIRECTORY


@pytest.fixture
def small_networks(monkeypatch):
    """Make the registry return a miniature of every built-in network."""
    from jaximpute import registry
    from jaximpute.models.base import miniature

    load_method = registry.load_method

    def load_miniature_method(name, table):
        method = load_method(name, table)
        if name not in registry.NETWORKS | registry.CURVE_NETWORKS:
            return method

        def design_miniature(*problem):
            model, recipe = method(*problem)
            return miniature(model), recipe

        return design_miniature

    monkeypatch.setattr(registry, "load_method", load_miniature_method)
