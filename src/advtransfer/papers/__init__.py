"""The experiments of the two papers as study files, with their published values."""
