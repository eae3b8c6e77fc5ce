"""The audit of one model: transfer, noise and white-box attacks."""
