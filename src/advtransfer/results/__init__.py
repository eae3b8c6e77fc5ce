"""Rates, summaries and audit findings, derived from a run directory. It does not import PyTorch."""
