"""The interpreters that make Python calls: warm, forked or new."""
