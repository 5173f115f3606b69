"""Figures for the commands and the studies."""
