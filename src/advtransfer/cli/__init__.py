"""Arguments, terminal output and process tuning. Commands import what they need when they run, so `--help` is fast."""
