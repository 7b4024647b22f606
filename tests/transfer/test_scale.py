"""The plans of real models on thousands of ranks, which `scripts/scale.py` checks as it makes them."""

import math
import runpy
from pathlib import Path

import pytest

from zeroload.core.runs import Placement

ROOT = Path(__file__).parents[2]
SCALE = runpy.run_path(str(ROOT / "scripts" / "scale.py"))
MODELS = {"dense_405b": 405_853_388_800, "moe_671b": 671_026_419_200}


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_the_page_has_the_tables(model):
    shapes, page = SCALE[model](), (ROOT / "docs" / "scale.md").read_text()
    assert sum(map(math.prod, shapes)) == MODELS[model]
    for line in SCALE["table"](shapes):
        assert line.rsplit("|", 2)[0] in page  # All but the seconds.


def test_a_plan_with_a_gap_is_noticed(monkeypatch):
    job = SCALE["Job"]([(1001, 7), (5,)], 64)
    assert job.direct().bytes_read == job.exchange().bytes_read == 2 * 7012
    monkeypatch.setattr(Placement, "even", lambda ranks, numel: Placement(ranks, max(1, numel // len(ranks))))
    for method in (job.direct, job.exchange):
        with pytest.raises(SystemExit, match="exactly once"):
            method()
