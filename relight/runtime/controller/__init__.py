"""The controller: the part of the flow's process that directs a run. It needs no Ray or Prefect.

`states` is one attempt as a state machine, which takes `events` and issues commands. The states
share an `attempt_context`, which has what is known of the ranks in `rank_states`. They have the
ranks agree on a step at the `step_barrier`, ask `diagnosis` which error caused the others, and ask
`rescue_plan` what to save after a failure. `evaluation` is a second machine, which scores the
checkpoints beside the attempts. None of these modules does I/O.

`loop` feeds the machine and carries out its commands: it starts the trainers through `launch`, and
has the `reporter` tell the user and the job's `callbacks`. `cancel` holds a request to stop, and
`best_metric` notices a metric that no save has. `verification` gives the verdict on a resume.

`checkpointing` is the controller's side of saves. `policies` states what the controller asks the
flow's policies, and what they answer.
"""
