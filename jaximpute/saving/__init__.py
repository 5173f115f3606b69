"""Saving a fitted estimator to a directory, and loading it from any earlier format."""
