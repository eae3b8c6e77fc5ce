"""Phase 3: carry out a plan, in this process or on Ray."""
