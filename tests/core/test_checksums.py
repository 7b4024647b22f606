"""The ledger against zlib's CRC of the whole, for any way in which ranks divide their reads."""

import itertools
import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from zeroload.core.checksums import Block, Checked, Damage, Ledger, gaps_in


class Memory:
    def __init__(self, data):
        self.data, self.bytes_read = data, 0

    def read_into(self, position, into):
        into[:] = self.data[position : position + len(into)]
        self.bytes_read += len(into)


def on_ranks(data, blocks, reads, spare_bytes=1 << 30):
    """Each rank is a thread that makes its reads. Gives the outcomes, and the bytes that were read in all."""
    notes, barrier, sources = [None] * len(reads), threading.Barrier(len(reads)), [Memory(data) for _ in reads]

    def run(rank):
        def meet(note, decide):
            notes[rank] = note
            barrier.wait(10)
            verdict = decide(notes)
            barrier.wait(10)
            return verdict

        ledger, file = Ledger(meet, rank), Checked(sources[rank], Path("w"), blocks)
        with ledger.reading("x"):
            for start, stop in reads[rank]:
                file.read_into(start, memoryview(bytearray(stop - start)))
        try:
            ledger.settle()
            return ledger.finish(spare_bytes)
        except Damage as error:
            return str(error)

    with ThreadPoolExecutor(len(reads)) as threads:
        return list(threads.map(run, range(len(reads)))), sum(source.bytes_read for source in sources)


def blocks_of(data, bounds):
    return [Block(start, stop - start, zlib.crc32(data[start:stop])) for start, stop in itertools.pairwise(bounds)]


@pytest.mark.parametrize("seed", range(40))
def test_ranks_that_divide_a_file_check_it_with_no_byte_read_twice(seed):
    rng = random.Random(seed)
    data = bytearray(rng.randbytes(500))
    blocks, reads = blocks_of(data, [0, *sorted(rng.sample(range(500), 4)), 500]), [[], [], []]
    for span in itertools.pairwise([0, *sorted(rng.sample(range(1, 500), rng.randrange(12))), 500]):
        rng.choice(reads).append(span)
    assert on_ranks(data, blocks, reads) == ([[]] * 3, 500)
    data[rng.randrange(500)] ^= 1 << rng.randrange(8)
    (outcome,) = set(on_ranks(data, blocks, reads)[0])
    assert outcome.startswith("w is damaged: a checksum doesn't match in x.")


@pytest.mark.parametrize("seed", range(40))
def test_reads_that_overlap_or_leave_gaps_are_completed(seed):
    rng = random.Random(seed)
    data = bytearray(rng.randbytes(300))
    blocks = blocks_of(data, [0, 300])
    reads = [[sorted(rng.sample(range(301), 2)) for _ in range(rng.randrange(1, 4))] for _ in range(3)]
    assert on_ranks(data, blocks, reads)[0] == [[]] * 3
    data[rng.randrange(300)] ^= 1
    assert all("damaged" in outcome for outcome in on_ranks(data, blocks, reads)[0])


def test_a_strided_read_is_checked_without_sending_its_pieces():
    data = bytearray(random.Random(0).randbytes(4000))
    blocks, reads = blocks_of(data, [0, 4000]), [[(at, at + 2) for at in range(first, 4000, 4)] for first in (0, 2)]
    assert on_ranks(data, blocks, reads)[0] == [[], []]
    data[77] ^= 4
    assert all("damaged" in outcome for outcome in on_ranks(data, blocks, reads)[0])


def test_a_small_part_of_a_huge_block_is_said_to_be_unchecked():
    data = bytes(1000)
    ((note,),), nbytes = on_ranks(data, blocks_of(data, [0, 1000]), [[(10, 20)]], spare_bytes=100)
    assert (note.startswith("10 B were not checked"), nbytes) == (True, 10)


def test_gaps():
    assert gaps_in(10, [(2, 4, 0), (2, 6, 0), (5, 9, 0)]) == [(0, 2), (6, 10)]
    assert gaps_in(10, [(0, 10, 0)]) == []
