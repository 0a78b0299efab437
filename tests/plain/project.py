"""A project whose runs have the real flow, controller, workers and trainers, on one node.

Neither Ray nor Prefect runs, and the processes start warm, so a run takes a fraction of a second.
A test that is about Ray, Prefect, several nodes or a cold start needs the real `Project`.
"""

import json
import os

from tests.plain import warm
from tests.project import RELIGHT, Project


class PlainProject(Project):
    def __init__(self, folder, head, node_env):
        super().__init__(folder, head, api_url=None)
        self._node_env = node_env

    def _spawn(self, program, arguments, env, file, **options):
        if program != RELIGHT:
            return super()._spawn(program, arguments, env, file, **options)
        arguments = [self.cluster, json.dumps(self._node_env), *arguments]
        with open(os.devnull) as nothing:
            streams = nothing.fileno(), file.fileno(), file.fileno()
            return warm.Process(
                "command", "tests.plain.command", arguments, env, cwd=self.folder, streams=streams
            )
