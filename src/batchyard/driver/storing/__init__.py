"""A run's use of the store. A batch with no `store=True` never imports this."""
