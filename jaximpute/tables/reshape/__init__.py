"""Reshapes a table to one row per subject and time on entry, and restores its layout on exit."""
