"""IPython start-up script that imitates Colab's preloaded packages and its upload dialog."""

import importlib
import os
import shutil
import sys
import types
from pathlib import Path


def upload_wheel() -> dict[str, bytes]:
    """Copy the wheel into the working directory, as `google.colab.files.upload` would."""
    wheel = Path(os.environ["UPLOADED_WHEEL"])
    shutil.copy(wheel, wheel.name)
    return {wheel.name: wheel.read_bytes()}


for module_name in ("numpy", "pandas", "matplotlib.pyplot"):
    importlib.import_module(module_name)

colab = types.ModuleType("google.colab")
colab.files = types.SimpleNamespace(upload=upload_wheel)
colab.output = types.SimpleNamespace()  # JAX imports this if `google.colab` is loaded.
sys.modules["google.colab"] = colab
