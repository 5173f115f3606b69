"""Parses cells as numbers, labels and times, and formats new cells in the same form."""
