"""The Python examples of a page run in order, on two ranks. Pages about formats, clusters and frameworks have theirs
run beside those tests."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import zeroload
from tests.support import engines
from tests.support.models import Net, weights

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def given_files_and_names():
    state = weights()
    with engines.on_first_rank() as first:
        if first:
            torch.save(state, "pytorch_model.bin")
            torch.save(weights(lambda: Net(9)), "smaller_vocabulary.bin")
            torch.save({name.replace("body.", "encoder."): value for name, value in state.items()}, "old_names.bin")
            save_file({name[5:]: value for name, value in state.items() if name[:5] == "body."}, "body.safetensors")
    engine = engines.engine("3-bf16", lr=0.01)
    engine.save_checkpoint("deepspeed_run")
    names = {"engine": engine, "average": engines.engine("3-fp32", optimizer=None), "batches": [Net.batch()] * 6}
    return names | {"Net": Net, "config": engines.config("3-bf16")}


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("loading", "saving", "resuming", "history", "errors", "sharded-checkpoints")),
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    def in_one_process(*arguments, convert=zeroload.convert, **options):
        with engines.on_first_rank() as first:
            return first and convert(*arguments, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(zeroload, "convert", in_one_process, raising=False)
    names = given_files_and_names()
    assert examples(page)
    for example in examples(page):
        exec(compile(example, page, "exec"), names)
        dist.barrier()
    if "resuming" in page:  # The same script again finds its run finished.
        names["engine"] = engines.engine("2-fp32")
        exec(examples(page)[0], names)
        assert (names["position"], names["engine"].global_steps) == (6, 6)
    engines.step(names["engine"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
