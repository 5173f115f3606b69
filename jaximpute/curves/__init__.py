"""Sparse curves: their data type, axes, methods and fitting."""
