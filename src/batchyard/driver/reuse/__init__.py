"""The reuse check, which decides whether a job must run, and says why."""
