"""Runs one script and returns one Outcome."""
