"""What runs in the user's process, for one rank and one attempt. It needs no Ray or Prefect.

`main` joins the `rendezvous`, runs the `user_code` from a snapshot of its `sources`, describes its
`exceptions`, and ends through `exiting`. The `session` turns relight's calls into messages to the
worker; `checked_session` is the one for `relight check`. The `profiler` samples the user's code
and lists the `libraries` that it imports, `cache` keeps the results of `relight.cached`, and
`rescue_thread` saves the state after a failure.
"""
