"""What a supervisor gathers before a job starts: requirements, mounts and secrets."""
