"""The studies. Each runs as ``python -m jaximpute.experiments.NAME``.

A study's module defines a `study.Study`, which `command_line` configures and `runner` executes.
"""
