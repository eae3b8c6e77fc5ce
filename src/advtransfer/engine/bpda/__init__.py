"""Backward pass differentiable approximation (BPDA) inside a model's `forward`."""

from advtransfer.engine.bpda.bpda_candidates import BpdaCandidate, list_bpda_candidates

__all__ = ["BpdaCandidate", "list_bpda_candidates"]
