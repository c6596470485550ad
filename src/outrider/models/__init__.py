"""Models: reading checkpoints and running them."""
