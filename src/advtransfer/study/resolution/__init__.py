"""Phase 1: turn specs and paths into loaded models, built attacks and opened image sets."""
