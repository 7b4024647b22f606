"""`@pytest.mark.ranks(3)` runs a test's body on each of 3 real DeepSpeed ranks, from a pool that is reused.

It runs twice: on the CPU as it is, and under stand-ins for a GPU and NCCL. `ranks(3, hardware="cpu")` picks one.
Under `--gpu` it runs once, on the real ones.
Arguments are pickled to the ranks; `monkeypatch` is each rank's own.
"""

import inspect
import os

import pytest

from tests.support.pool import TEST_MODULES, Pools, check_descriptor

os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
POOLS = Pools()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")
    parser.addoption("--gpu", action="store_true", help="run only the tests on ranks, with CUDA and NCCL")


def pytest_configure(config):
    os.environ["DS_ACCELERATOR"] = "cuda" if config.getoption("--gpu") else "cpu"
    config.addinivalue_line("markers", "ranks(size, hardware=None): run the test on this many DeepSpeed ranks")
    config.addinivalue_line("markers", "cpu_only: about CPU ranks themselves, so left out under --gpu")


def uses_ranks(item):
    return item.get_closest_marker("ranks") or "on_ranks" in item.fixturenames


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("slow") and not config.getoption("--all"):
            return False
        return not config.getoption("--gpu") or (uses_ranks(item) and not item.get_closest_marker("cpu_only"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_collection_finish(session):
    TEST_MODULES.update(item.module.__name__ for item in session.items if uses_ranks(item))


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker and "hardware" not in marker.kwargs:
        if "hardware" not in metafunc.fixturenames:
            metafunc.fixturenames.append("hardware")
        metafunc.parametrize("hardware", ["gpu"] if metafunc.config.getoption("--gpu") else ["cpu", "stand-ins"])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    arguments.pop("monkeypatch", None)
    hardware = marker.kwargs.get("hardware") or pyfuncitem.callspec.params["hardware"]
    if pyfuncitem.config.getoption("--gpu"):
        hardware = "gpu"
    POOLS.run(marker.args[0], pyfuncitem.obj, arguments, hardware)
    return True


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(2, function, name=value)` runs a module-level function on each rank, and lists the results."""
    return lambda size, function, **arguments: POOLS.run(size, function, arguments)


@pytest.fixture
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", check_descriptor)


def pytest_sessionfinish():
    POOLS.close()
