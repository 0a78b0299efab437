"""Do: the Prefect tasks, and the worker group that they drive."""
