"""Image sets with stable ids and unparsed labels. Pixels are read on demand."""
