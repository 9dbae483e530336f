"""A matplotlib figure as a PNG, whatever the user's own style and whatever its labels hold."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from matplotlib import style
from matplotlib.figure import Figure

LOOKS = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


@contextmanager
def drawing(image: io.BytesIO, inches: tuple[float, float], dpi: int, signature: str) -> Iterator[Figure]:
    """The signature stands near the start of the file, to tell it from a user's."""
    with style.context(["default", LOOKS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # a script that the font lacks
        yield (figure := Figure(figsize=inches, dpi=dpi, layout="constrained"))
        figure.savefig(image, format="png", metadata={"Software": signature})
