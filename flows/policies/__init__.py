"""The run's decisions, as pure functions of its history.

`failure` says whether to retry, `scaling` says how large the group is and which nodes it avoids,
and `saving` says how often to save. `flows/training.py` hands them to the tasks and the runtime.
"""
