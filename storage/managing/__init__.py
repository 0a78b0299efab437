"""What users do with stored runs. It needs storage alone.

`runs` reads, lists, verifies, cancels and deletes them, the last through `deletion`. `fetching`
downloads their files, `forks` starts a new run from one, and `comparison` sets them side by side.
"""
