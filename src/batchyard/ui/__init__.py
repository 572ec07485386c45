"""What a person reads: progress, failures and tables."""
