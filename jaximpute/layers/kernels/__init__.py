"""Mosaic GPU kernels. Each has an XLA counterpart, which is its reference implementation."""
