"""Hardware-specific optimizations of surrogates. The entry point is `optimize.optimize_model`."""
