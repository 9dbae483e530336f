"""History in, one edit out."""
