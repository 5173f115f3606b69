"""Primitives that the layers and the models share. They are not part of the public API."""
