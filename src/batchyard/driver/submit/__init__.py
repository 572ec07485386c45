"""Writing attempts, sending them to back ends, and taking in what they report."""
