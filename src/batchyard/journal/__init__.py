"""The driver's durable record, and the lock that says whose it is."""
