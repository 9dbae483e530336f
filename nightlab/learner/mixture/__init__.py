"""A mixture of subjects for the learner to read, as DIR/<subject>/*.txt."""
