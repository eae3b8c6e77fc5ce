"""CPU kernels for frozen models, in which only the input requires a gradient."""
