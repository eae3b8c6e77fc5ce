"""The MNIST and CIFAR-10 architectures of the variance-reduced attack and MGAA papers, which no model hub provides.

Submodule attribute names are state dict keys in users' weights, and must not change.
"""
