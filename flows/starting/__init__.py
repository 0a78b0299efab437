"""The ways in which the command line starts the flows. None of these is a flow itself.

`launch` runs one in this process. `check` launches several, and `comparing` finds what differs.
`serving` serves deployments from this process, and `submitting` hands a run to a work pool.
"""
