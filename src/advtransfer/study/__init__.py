"""Studies, in four phases with plain data between them: resolve, plan, execute and report. `api` calls each."""
