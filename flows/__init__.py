"""Decide: the Prefect flows, and the `policies` that they follow.

`training`, `retraining`, `sweeping` and `recovery` are the flows, built on `base`, with `hooks` and
`pausing`. `console`, `proxies` and `server` set up their process, and `starting` starts them for
the command line. `pending` looks after a submitted run until it starts, and `runners` tells whether
anything is up to start it. The flows, which `__init__.pyi` lists, are imported on first use, so
that the servers can start while Prefect is imported.
"""

import os

import lazy_loader

from relight.flows.proxies import bypass_for_loopback

# Prefect's client reports its use to its makers, from the moment that it is imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
bypass_for_loopback()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
