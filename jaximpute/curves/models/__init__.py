"""Curve networks. Each file defines one Flax module, its losses and its recipe."""
