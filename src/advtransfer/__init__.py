"""Measure how adversarial examples transfer between image classifiers."""

from importlib import import_module

import lazy_loader

# The first import of a subpackage binds its name here, which would hide the function `audit` for good.
import_module("advtransfer.audit")
del globals()["audit"]

# The names in __init__.pyi are imported on first use, so that `--help` and `report` do not load PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
