"""Benchmarks, and the targets that they are held to."""
