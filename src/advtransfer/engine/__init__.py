"""The only package that calls a model. It owns micro-batching, precision and pass counting."""
