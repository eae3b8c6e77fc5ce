"""The run directory: its manifest, its chunks and atomic writes. It does not import PyTorch."""
