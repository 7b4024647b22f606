"""How the ranks write a checkpoint: rank 0 makes a draft, the ranks fill it, and rank 0 publishes it.

On one host, every rank writes its own runs. NFS doesn't keep the writes of different hosts to one file apart, so there
each file has one writer, which is sent the runs. Only ranks that see the draft write, so without a shared disk the
whole checkpoint lands on rank 0's host. In an object store, too, each file has one writer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError
from zeroload.core.reports import SaveReport
from zeroload.core.runs import Placement, Run
from zeroload.formats.destination import Destination
from zeroload.formats.layout import Layout
from zeroload.formats.ownership import Flaw
from zeroload.formats.writer import Writer, merged, rounds
from zeroload.ranks.group import RankGroup, name_ranks
from zeroload.storage.drafts import Output
from zeroload.transfer import buckets
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Move, Sink, Tensor


@dataclass
class Prepared:
    """A save that has been laid out, and checked against what is at its destination."""

    tensors: list[Tensor]
    """The sources of the layout's entries."""
    layout: Layout
    side_files: dict[str, bytes]
    destination: Destination
    notes: list[str] = field(default_factory=list)
    flaws: dict[str, Flaw] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

    def fill(self, move: Callable[[Sequence[Move]], set[str]], targets: Mapping[int, Tensor]) -> None:
        """Collective. Move the entries with these numbers. A cast that overflows is an error on every rank."""
        entries, tensors = self.layout.entries, self.tensors
        moves = [Move(entries[at].names[0], tensors[at], into, tensors[at].whole) for at, into in targets.items()]
        if overflowed := move(moves):
            dtype = next(one.target.dtype for one in moves if one.name in overflowed)
            raise dtypes.overflow_error(sorted(overflowed), dtype)

    def report(self) -> SaveReport:
        layout, notes = self.layout, self.notes + self.destination.notes
        return SaveReport(
            layout.paths,
            notes=notes,
            skipped_keys=self.skipped,
            tensors=len(layout.weights),
            bytes_written=layout.nbytes,
            _flaws=self.flaws,
        )


def write_and_publish(
    executor: Executor, save: Prepared, method: str = "auto", move: Callable[[Sequence[Move]], set[str]] | None = None
) -> str | None:
    """Collective. `move` is for sources that the executor can't just read. Returns why bytes were exchanged, if so."""
    group, layout = executor.group, save.layout
    executor.progress.expect(sum(tensor.nbytes for tensor in save.tensors))
    drafting = save.destination.draft(layout, group.heartbeat) if group.rank == 0 else nullcontext()
    with drafting as draft, group.together():
        ticket = group.share("making the draft", draft.ticket if draft else None)
        with Writer(layout, ticket, group.heartbeat) as writer:
            ranks, exchanged = _choose_writers(group, writer.output, method)
            owners = buckets.share_out([file.frame.size for file in layout.files], ranks)
            writer.owned = {name for name, owner in zip(layout.sizes, owners, strict=True) if owner == group.rank}
            owner_of = {
                index: owner for file, owner in zip(layout.files, owners, strict=True) for index in file.entries
            }

            def write(index: int, run: Run, data: memoryview) -> None:
                writer.write(index, run.offset, data)
                group.heartbeat()  # From a GPU, a whole slot of small tensors is written at once.

            def target(index: int) -> Tensor:
                entry, source = layout.entries[index], save.tensors[index]
                where = Placement.on(owner_of[index]) if exchanged else source.shared_out(group.ranks)
                return Tensor.of(entry.shape, Sink(entry.dtype, partial(write, index)), where)

            for indexes in rounds(layout, owner_of, writer.output.round_bytes):
                save.fill(move or partial(executor.move, counted=True), {index: target(index) for index in indexes})
            save.notes += executor.finish_checks()
            tally = group.rendezvous("writing", writer.tally(), merged)
            own_receipts, save.flaws = writer.seal(tally), tally.flaws
        gathered = group.gather("finishing the draft", own_receipts, 0)
        if draft:
            receipts = {name: receipt for some in gathered for name, receipt in some.items()}
            with group.working():
                save.destination.publish(draft, layout, save.side_files, tally.flaws, receipts)
    return exchanged


def _choose_writers(group: RankGroup, output: Output, method: str) -> tuple[list[int], str | None]:
    """The ranks among which the files are shared out, and the reason if no other may write to them."""
    hosts, reason = group.hosts(), "as asked" if method == "exchange" else None
    blind = group.rendezvous(
        "finding the draft", output.is_reachable(), lambda notes: {r for r, can in enumerate(notes) if r and not can}
    )
    if group.size > 1 and not output.is_shareable:
        reason = "an object has one writer"
    elif away := sorted(blind.union(*hosts[1:])):
        reason = f"{name_ranks(away)} can't share a file with rank 0"
    if not reason:
        return [0], None
    if method == "direct":
        raise UnsupportedError(f"method='direct' is not safe here: {reason}. Leave method at 'auto'.")
    return buckets.workers([rank for rank in ranks if rank not in blind] for ranks in hosts), reason
