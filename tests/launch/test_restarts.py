"""A job that torchrun starts again and again, with a tag damaged now and then. See killed.py."""

import os
import sys

import pytest
import torch

from tests.support import engines
from tests.support.cluster import ROOT, environment, run_together

KILLS = int(os.environ.get("KILLS", "12"))


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_a_job_that_is_killed_at_random_moments_ends_on_the_unbroken_runs_weights(tmp_path):
    def job(kills):
        (folder := tmp_path / str(kills)).mkdir()
        command = [sys.executable, ROOT / "tests/launch/killed.py", folder, kills, 3 * KILLS]
        (output,) = run_together((command, environment(GLOO_SOCKET_IFNAME="lo")))
        restarts, masters = torch.load(folder / "result")
        assert restarts == kills
        return masters, output

    (expected, _), (masters, output) = job(0), job(KILLS)
    engines.assert_same(masters, expected)
    print(f"{output.count('passed over:')} of {KILLS} restarts passed over a tag")
    assert "passed over:" in output
    assert len([*tmp_path.glob("*/kill*")]) == KILLS, "a start ended by something other than its kill"
