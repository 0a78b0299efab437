"""The controller, its workers and their trainers can be driven by a plain process."""

import json
import subprocess
import sys

from tests.project import Project

DRIVER = """
import json, sys
import relight
from tests import plain_cluster

run = plain_cluster.run(relight.Job.model_validate_json(sys.argv[1]), sys.argv[2])
print(json.dumps([[attempt.outcome, attempt.from_step] for attempt in run.attempts]))
"""


def test_a_killed_rank_is_started_again_where_neither_ray_nor_prefect_can_be_imported(
    tmp_path, monkeypatch, pytestconfig
):
    for name in ("ray", "prefect"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{pytestconfig.rootpath}")
    with Project(tmp_path, "local", None) as project:
        job = project.job(
            """
            def train():
                for step in range(resumed() + 1, 5):
                    if step == 3 and on(0):
                        die()
                    note(step=step)
                    if relight.context().rank == 0:
                        save(step)
            """,
            workers=2,
        )
        command = [sys.executable, "-c", DRIVER, job.model_dump_json(), project.run_id]
        attempts = json.loads(subprocess.check_output(command, timeout=120))

        assert project.notes("died")
        assert attempts == [["failed", 0], ["finished", 2]]
        project.assert_each_step_was_taken_once()
