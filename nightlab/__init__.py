"""Overnight research on a small GPT."""
