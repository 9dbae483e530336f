"""The loop: verdict and git."""
