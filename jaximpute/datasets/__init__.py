"""Loaders for public data sets, and simulators that generate data in the same form."""
