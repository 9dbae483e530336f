"""The continual byte-level learner."""
