"""Building blocks, each usable alone in other JAX code."""
