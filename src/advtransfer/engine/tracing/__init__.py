"""Recording and intercepting the operations of a forward pass."""
