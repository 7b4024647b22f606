"""Reads that go past the page cache."""

import errno
import fcntl
import os
import random
import types

import pytest

from zeroload.storage import positioned

DATA = random.Random(0).randbytes((5 << 20) + 123)
RUNS = [(0, len(DATA)), (4095, 2 << 20), (4096, (2 << 20) + 1), (len(DATA) - 300_001, 300_001)]


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """A descriptor of DATA, which is out of the cache, and a list that says of each read whether it was direct."""
    (tmp_path / "data").write_bytes(DATA)
    direct = []

    def preadv(descriptor, *arguments, real=os.preadv):
        direct.append(bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT))
        return real(descriptor, *arguments)

    with open(tmp_path / "data", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        on_disk = positioned._is_block_device(os.fstat(file.fileno()).st_dev)
        if not on_disk or positioned._is_cached(file.fileno(), 0):
            pytest.skip("the temporary folder is not on a block device")
        monkeypatch.setattr(os, "preadv", preadv)
        monkeypatch.setattr(positioned.intent, "once", True)
        yield file.fileno(), direct


def read(descriptor, position, length):
    into = bytearray(length)
    return into if positioned.read_at(descriptor, position, memoryview(into)) else None


def test_a_cold_read_of_any_alignment_goes_past_the_cache(cold):
    descriptor, direct = cold
    assert all(read(descriptor, at, length) == DATA[at : at + length] for at, length in RUNS)
    assert all(direct)
    assert read(descriptor, len(DATA) - 300_000, 300_001) is None


def test_bytes_that_others_want_too_go_through_the_cache_and_are_then_found_there(cold):
    descriptor, direct = cold
    for positioned.intent.once in (False, True):
        assert read(descriptor, 0, len(DATA)) == DATA
    assert not any(direct)


def test_a_disk_that_refuses_a_direct_read_is_read_plainly(cold, monkeypatch):
    def refuse_the_second(*arguments, watched=os.preadv):
        count = watched(*arguments)
        if direct == [True, True]:
            raise OSError(errno.EINVAL, "refused")
        return count

    descriptor, direct = cold
    monkeypatch.setattr(os, "preadv", refuse_the_second)
    assert read(descriptor, 7, 5 << 20) == DATA[7 : 7 + (5 << 20)]
    assert direct == [True, True, False]


def test_a_device_number_that_lustre_made_up_is_not_a_disk(tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(DATA)
    monkeypatch.setattr(positioned.intent, "once", True)
    monkeypatch.setattr(positioned, "_is_cached", lambda *_: False)
    with open(tmp_path / "data", "rb") as file, monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda _: types.SimpleNamespace(st_dev=0x2C54F966))
        patch.setattr(os, "open", lambda *_: pytest.fail("it was opened again, to be read past the cache"))
        assert read(file.fileno(), 0, len(DATA)) == DATA
