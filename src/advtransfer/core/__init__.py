"""Types and utilities shared by all layers: errors, parts, settings, image tensors and random streams."""
