"""SIGKILL for real ranks in a save: readers find the whole old weights or the whole new ones. See kills.py."""

import re
import sys

import pytest

from tests.support.cluster import environment, run_together

pytestmark = pytest.mark.slow


def kills(*arguments):
    (output,) = run_together(([sys.executable, "-m", "tests.ops.kills", *arguments], environment()))
    print(output[-1000:])
    return int(re.search(r"kills: (\d+)", output)[1])


def test_a_kill_before_each_filesystem_operation(tmp_path):
    assert kills("each", tmp_path) > 100


def test_200_kills_at_random_times(tmp_path):
    assert kills("soak", tmp_path, 200) == 200
