"""`relight doctor`: finds what would fail a job on its cluster, before hours are spent.

The `examination` runs in the command's process. It has the `node_checks` run on every node.
"""
