"""The controller: the part of the flow's process that directs a run. It needs no Ray or Prefect.

`attempt_state` is one attempt as a machine of `states`, which takes `events` and gives commands.
It keeps what it knows of the ranks in `rank_states`, has them agree on a step at the
`step_barrier`, and asks `diagnosis` which error caused the others, and `rescue` what to save after
a failure. None of these does I/O.

`loop` feeds the machine and carries out its commands: it starts the trainers through `launch`, and
has the `reporter` tell the user and the job's `callbacks`. `cancel` holds a request to stop, and
`best_metric` notices a metric that no save has. `verification` gives the verdict on a resume.
"""
