"""Plan a run: its graph, the target of each job, and the reasons to refuse it."""
