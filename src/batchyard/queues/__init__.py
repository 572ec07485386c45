"""The driver's side of the queues that workers pull from. `runtime.queues` is the workers' side."""
