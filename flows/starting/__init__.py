"""The ways in which the command line starts the flows. None of these is a flow itself.

`launch` runs a flow in this process. `check` launches several runs of one job, and `comparing`
finds what differs between them. `serving` serves deployments from this process, and `submitting`
hands a run to a work pool.
"""
