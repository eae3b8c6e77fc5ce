"""The `Model` wrapper, which adds preprocessing to a classifier, and the model loaders."""
