"""Infers the keys, frequency, roles and kinds of a table from its cells."""
