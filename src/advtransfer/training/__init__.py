"""Training of the small architectures."""
