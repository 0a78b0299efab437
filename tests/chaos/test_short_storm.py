import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not os.environ.get("RELIGHT_TEST_MINIO"), reason="needs RELIGHT_TEST_MINIO")
def test_the_promises_hold_through_a_short_storm():
    command = [sys.executable, "-m", "tests.chaos", "--seed", "2", "--faults", "20"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) faults in all", done.stdout)[1]) >= 20
