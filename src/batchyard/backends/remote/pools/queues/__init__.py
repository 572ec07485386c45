"""The driver's side of the queues that workers pull from. `runtime.pool.queues` is the workers' side."""
