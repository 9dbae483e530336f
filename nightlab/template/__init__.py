"""A new lab's files. In a checkout they are links to the files at its root; a wheel holds copies."""

from pathlib import Path

TEMPLATE = Path(__file__).parent
