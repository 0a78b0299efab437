"""The data that every other layer shares. It needs no Ray, Prefect or storage.

A `job` says what to train. A `run` is what became of it, `attempt` by attempt, as plain `data`:
`history` builds that by replaying the `records` of its log, and `timing` says where its time went.
`events` are what callbacks and the terminal get while it goes on, and `trend` sums those up.
`policies` states what the flow asks its policies, and `bounds` holds the limit on every wait.

`errors` has the exceptions, and `wording` the phrases that messages share. `credentials` tells
secrets from other settings, and the `gate` conceals them in all text that is stored or shown.
`metrics` gives each metric its one name.
"""
