"""Phase 2: check a resolved study against its models and its run directory, and build a plan."""
