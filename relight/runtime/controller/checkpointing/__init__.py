"""The controller's side of checkpoints.

The `save_timer` says when a save is due. `pending` joins the ranks' parts into one save, has its
files uploaded, and tracks its state until the `committer` has written it to the run's log, which
may be in a later attempt. `restore_point` chooses the save that an attempt starts from. `copies`
has snapshots and saves copied to the workers on other nodes that `holders` chooses.
"""
