"""`relight doctor`: finds what would make a job fail on its cluster, before hours are spent.

The `examination` runs in the command's process, and starts the `node_checks` on each usable node.
"""
