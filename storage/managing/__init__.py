"""The operations that users perform on stored runs. They need only access to the storage.

`runs` reads, lists, verifies and cancels runs, and deletes them through `deletion`. `fetching`
downloads their files, `forks` starts a run from another checkpoint, and `comparison` compares runs.
"""
