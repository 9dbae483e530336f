"""A mixture of subjects for the learner to read, as DIR/<subject>/*.txt."""

from nightlab.learner.mixture.build import DEFAULT_MEGABYTES, build_mixture

__all__ = ["DEFAULT_MEGABYTES", "build_mixture"]
