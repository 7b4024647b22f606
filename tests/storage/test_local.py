"""A file gives the bytes that it had when it was opened, or an error."""

import errno
import gc
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from zeroload import CheckpointError, UnsupportedError
from zeroload.storage import disk, fs

DATA = random.Random(0).randbytes(50_000)


@pytest.fixture
def path(tmp_path, monkeypatch):
    gc.collect()  # Or other tests' files would give their permits back to our list.
    monkeypatch.setattr(disk, "_PERMITS", [None])
    (tmp_path / "file").write_bytes(DATA)
    os.utime(tmp_path / "file", (0, 0))
    return tmp_path / "file"


def test_find(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    assert fs.find("~/file") == fs.find(path) == path
    assert fs.find("~/absent") is fs.find(path / "below") is fs.find("") is None
    with pytest.raises(UnsupportedError, match="can't reach ftp://"):
        fs.find("ftp://127.0.0.1/model")


def test_short_reads_from_many_threads(path, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda descriptor, buffers, at: preadv(descriptor, [buffers[0][:13]], at))
    for file in (fs.open(path), fs.open(path)):  # With a descriptor of its own, and without.
        with ThreadPoolExecutor(8) as pool:
            assert b"".join(pool.map(file.read, range(0, len(DATA), 500), [500] * 100)) == DATA


def test_a_replaced_file(path):
    kept, reopened = fs.open(path), fs.open(path)
    path.with_name("new").write_bytes(DATA[::-1])
    path.with_name("new").rename(path)
    assert kept.read(0, 10) == DATA[:10]
    with pytest.raises(CheckpointError, match="file changed while it was being read"):
        reopened.read(0, 10)


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:5]], ids=["same size", "shorter"])
def test_a_file_rewritten_in_place(path, new):
    file = fs.open(path)
    path.write_bytes(new)
    with pytest.raises(CheckpointError, match="file changed while it was being read"):
        file.read(0, 10)


def test_a_stale_handle_is_opened_again_and_other_errors_are_named(path, monkeypatch):
    file, preadv, errors = fs.open(path), os.preadv, [errno.EIO, None, errno.ESTALE]

    def flaky(*arguments):
        if number := errors.pop():
            raise OSError(number, os.strerror(number))
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", flaky)
    assert file.read(3, 4) == DATA[3:7]
    with pytest.raises(CheckpointError, match="file: Input/output error"):
        file.read(3, 4)


def test_closing_frees_the_descriptor_and_a_relative_path_survives_chdir(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    file = fs.open(path.relative_to(path.parent))
    assert not disk._PERMITS
    file.close()
    file.close()
    assert len(disk._PERMITS) == 1
    monkeypatch.chdir("/")
    assert file.read(0, 4) == DATA[:4]


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match="not a regular file"):
        fs.open(tmp_path / "pipe")


def test_a_described_file_is_opened_by_its_first_read_and_must_be_the_same(path):
    file = fs.open(path)
    file.close()
    first, second = (fs.reopened(pickle.loads(pickle.dumps(file.description))) for _ in range(2))
    assert (first.path, first.size, first.version, len(disk._PERMITS)) == (path, len(DATA), file.version, 1)
    assert first.read(5, 10) == DATA[5:15]
    assert not disk._PERMITS
    path.with_name("new").write_bytes(DATA[::-1])
    path.with_name("new").rename(path)
    with pytest.raises(CheckpointError, match="file changed while it was being read"):
        second.read(0, 10)
