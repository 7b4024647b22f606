"""The `zeroload` command. Everything that it prints is escaped, since names come from files."""

from __future__ import annotations

import argparse
import io
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from zeroload.core.errors import CheckpointError, CheckpointNotFoundError, ZeroloadError
from zeroload.core.reports import format_bytes
from zeroload.formats.table import FORMATS
from zeroload.formats.tags import SeveralTags
from zeroload.ops import inspect as inspecting
from zeroload.ops import open
from zeroload.ops.diff import compare
from zeroload.ops.prune import prune
from zeroload.storage import fs
from zeroload.storage.base import SourceError
from zeroload.storage.urls import shown

_OK, _NOT_OK, _FAILED, _INTERRUPTED, _PIPE_CLOSED = 0, 1, 2, 130, 141
_SOURCE = "a file, an index, a folder, a DeepSpeed checkpoint, a URL or a Hub id"
# Messages advise Python's arguments, and here they are options.
_ARGUMENT = re.compile(r"""(?<= )(tag|key|variant|include|exclude|format|dtype)=(?:(?=['"])|(?=[ .,])())""")
# Longer names break the table's alignment, rather than push every row off the screen.
_NAME_COLUMNS = 80
_TIME_UNITS = (("days", 86400), ("h", 3600), ("min", 60))


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # DeepSpeed's launcher adds that option to every command.
    arguments = _parser().parse_args(
        [one for one in (sys.argv[1:] if argv is None else argv) if not one.startswith("--local_rank=")]
    )
    try:
        code = arguments.run(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # As under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (ZeroloadError, ValueError, OSError) as error:
        print(f"zeroload: {_printable(_as_options(str(error)))}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_FAILED, f"{self.prog}: {_printable(message)}. See `{self.prog} --help`.\n")


class _Version(argparse.Action):
    """argparse's own would look it up for every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata

        print("zeroload", metadata.version("zeroload"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="zeroload", description="Look into, convert, compare and prune checkpoints.")
    commands = parser.add_subparsers(required=True, metavar="{inspect,convert,diff,prune,doctor}")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")

    inspect = commands.add_parser("inspect", help="say what a checkpoint is, whether it is whole, and a run's tags")
    inspect.set_defaults(run=_inspect)
    inspect.add_argument("source", help=_SOURCE)
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    inspect.add_argument("--check", action="store_true", help="also read everything, for checksums and NaN or inf")
    _add_choices(inspect, "")

    convert = commands.add_parser("convert", help="write a checkpoint as ordinary safetensors or torch files")
    convert.set_defaults(run=_convert)
    convert.add_argument("source", help=_SOURCE)
    suffixes = ", ".join(suffix for one in FORMATS.values() for suffix in one.suffixes)
    convert.add_argument("destination", help=f"a file ({suffixes}) or a folder; on a disk or at s3://")
    convert.add_argument("--dtype", metavar="fp32|bf16|fp16", help="cast floating-point tensors (default: keep)")
    convert.add_argument("--format", choices=FORMATS, help="for a folder (default: safetensors)")
    convert.add_argument("--max-shard-size", default="5GB", metavar="SIZE", help="for a folder (default: 5GB)")
    convert.add_argument("--base", action="append", default=[], help="a checkpoint with what the source lacks")
    convert.add_argument("--rename", action="append", type=_rule, metavar="OLD=NEW", help="change a prefix")
    convert.add_argument("--include", action="append", metavar="GLOB", help="write only these names")
    convert.add_argument("--exclude", action="append", metavar="GLOB", help="leave out these names")
    convert.add_argument("--resumable", action="store_true", help="with the optimizer's state, for zeroload.resume")
    convert.add_argument("--merge-lora", action="store_true", help="add an adapter to the weights of its --base")
    convert.add_argument("--to", choices=["deepspeed"], help="write a universal checkpoint, which DeepSpeed resumes")
    convert.add_argument("--overwrite", action="store_true", help="even if that destroys what it doesn't replace")
    _add_choices(convert, "")

    diff = commands.add_parser("diff", help="compare two checkpoints: exit 0 if equal, 1 if not, 2 if unreadable")
    diff.set_defaults(run=_diff)
    diff.add_argument("a", metavar="A", help=_SOURCE)
    diff.add_argument("b", metavar="B", help="another")
    diff.add_argument("--atol", type=float, default=0.0, metavar="X", help="the largest difference to ignore")
    diff.add_argument("--weights-only", action="store_true", help="leave the optimizer's state out")
    _add_choices(diff, "-a")
    _add_choices(diff, "-b")

    prune = commands.add_parser("prune", help="remove a run's older tags, or their training state")
    prune.set_defaults(run=_prune)
    prune.add_argument("folder", metavar="RUN", help="the folder of the tags, or a Trainer's output folder")
    prune.add_argument("--keep", type=int, metavar="N", help="how many whole tags stay as they are")
    prune.add_argument("--weights-only", action="store_true", help="the older tags keep their weights")
    prune.add_argument("--dry-run", action="store_true", help="only say what would go")

    doctor = commands.add_parser("doctor", help="print versions, ranks, hosts and devices, for a bug report")
    doctor.set_defaults(run=_doctor)
    doctor.add_argument("folder", nargs="?", type=Path, help="also say whether all ranks share it, and how fast it is")
    return parser


def _add_choices(parser: argparse.ArgumentParser, side: str) -> None:
    parser.add_argument(f"--tag{side}", metavar="TAG", help="one save of a run (default: its latest)")
    parser.add_argument(f"--key{side}", metavar="KEY", help="one dict of a nested pickle")
    parser.add_argument(f"--variant{side}", metavar="VARIANT", help="such as fp16, for model.fp16.safetensors")
    parser.add_argument(f"--revision{side}", metavar="REVISION", help="a branch or commit on the Hub")


def _open(source: str, arguments: argparse.Namespace, side: str = "", **options: Any) -> open.Checkpoint:
    choices = {name: getattr(arguments, name + side) for name in ("tag", "key", "variant", "revision")}
    return open.open(source, **choices, **options)


def _rule(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW")
    return old, new


def _inspect(arguments: argparse.Namespace) -> int:
    facts: dict[str, Any] = {"source": shown(arguments.source)}
    try:
        with _open(arguments.source, arguments) as opened:
            facts = inspecting.describe(opened._catalog, arguments.check)
    except SeveralTags:
        if arguments.key is not None:
            raise
    except (CheckpointNotFoundError, SourceError):
        raise
    except CheckpointError as error:
        facts |= {"status": "damaged", "problems": [_as_options(str(error))]}
    run = fs.find(arguments.source) if arguments.tag is arguments.key is arguments.variant is None else None
    if run and fs.is_folder(run) and (rows := inspecting.describe_tags(run, arguments.check, facts)):
        facts = {"source": None, "status": rows[0]["status"], "problems": rows[0]["problems"], **facts, "tags": rows}
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        verdict = f"{facts['status']}: {'; '.join(facts['problems'])}".removesuffix(": ")
        _say(*_table(facts), *_table_of_tags(facts.get("tags", [])), verdict)
    return _OK if facts["status"] == "whole" else _NOT_OK


def _table_of_tags(tags: list[dict[str, Any]]) -> list[str]:
    if not tags:
        return []
    rows = [("tag", "step", "size", "age", "status", "resumable")]
    for one in tags:
        step, resumable = "-" if one["step"] is None else str(one["step"]), "yes" if one["resumable"] else "no"
        size, age = format_bytes(one["bytes"]), _age(one["age_seconds"])
        rows.append((_printable(one["tag"]), step, size, age, one["status"], resumable))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    problems = [f"{one['tag']}: {_as_options(problem)}" for one in tags for problem in one["problems"]]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *problems, ""]


def _age(seconds: int | None) -> str:
    if seconds is None:
        return "-"
    unit, length = next((one for one in _TIME_UNITS if seconds >= 2 * one[1]), ("s", 1))
    return f"{seconds // length} {unit}"


def _table(facts: dict[str, Any]) -> list[str]:
    """The tensors first, so that the summary is what stays on the screen."""
    if "tensors" not in facts:
        return []
    rows = {
        name: f"{tensor['dtype']:<9} {tensor['shape']!s:<20} "
        + (f"tied to {tensor['tied_to']}" if "tied_to" in tensor else format_bytes(tensor["bytes"]))
        for name, tensor in facts["tensors"].items()
    }
    rows |= dict.fromkeys(facts["extra_state"], "extra state")
    rows |= {name: f"unreadable: {reason}" for name, reason in facts["unreadable"].items()}
    width = min(_NAME_COLUMNS, max(map(len, rows), default=0))
    summary = {
        key: facts.get(key) for key in ("source", "format", "shards", "tag", "release", "stage", "ranks", "step")
    }
    summary["tensors"] = f"{len(facts['tensors']):,}" + (
        f" ({facts['masters']:,} masters)" if "masters" in facts else ""
    )
    summary["elements"] = ", ".join(f"{count:,} {dtype}" for dtype, count in facts["dtypes"].items()) or 0
    summary["size"] = format_bytes(facts["bytes"])
    return [
        *(f"{name:<{width}}  {row}" for name, row in rows.items()),
        "",
        *(f"{key + ':':<10}{value}" for key, value in summary.items() if value is not None),
        *(f"{'note:':<10}{_as_options(note)}" for note in facts["notes"]),
    ]


def _convert(arguments: argparse.Namespace) -> int:
    from zeroload.ops.convert import convert

    options = {
        name: getattr(arguments, name)
        for name in (
            "dtype",
            "format",
            "max_shard_size",
            "include",
            "exclude",
            "resumable",
            "merge_lora",
            "to",
            "overwrite",
        )
    }
    if arguments.merge_lora:  # An adapter has no variants, so it is the base's.
        options["variant"], arguments.variant = arguments.variant, None
    with _open(arguments.source, arguments, rename=dict(arguments.rename or ())) as opened:
        report = convert([*arguments.base, opened], arguments.destination, **options)
    _say(*_as_options(repr(report)).split("\n  "))
    return _OK


def _diff(arguments: argparse.Namespace) -> int:
    if not arguments.atol >= 0:
        raise ValueError(f"--atol must be 0 or more, not {arguments.atol}.")
    with _open(arguments.a, arguments, "_a") as a, _open(arguments.b, arguments, "_b") as b:
        result = compare(a._catalog, b._catalog, arguments.atol, not arguments.weights_only)
    _say(*(f"{name}: {how}" for name, how in result.differences.items()))
    _say(*(f"{name}: unreadable: {reason}" for name, reason in result.unreadable.items()))
    _say(*(f"note: {_as_options(note)}" for note in (*a.notes, *b.notes, *result.notes)))
    verdict, code = (
        (f"different in {len(result.differences):,} names", _NOT_OK) if result.differences else ("equal", _OK)
    )
    if result.unreadable:
        verdict, code = f"{len(result.unreadable):,} names are unreadable; otherwise {verdict}", _FAILED
    details = [f"{result.compared:,} compared"]
    if result.other_dtype:
        details.append(f"{result.other_dtype:,} with another dtype")
    if result.largest[0]:
        details.append("the largest difference is {:.6g}, in {}".format(*result.largest))
    _say(f"{verdict} ({'; '.join(details)})")
    return code


def _prune(arguments: argparse.Namespace) -> int:
    keep = 1 if arguments.keep is None and arguments.weights_only else arguments.keep
    if keep is None or keep < 1:
        raise ValueError("Say how many tags stay, 1 or more, with --keep N.")
    outcomes = prune(arguments.folder, keep, arguments.weights_only, arguments.dry_run)
    removed, freed = ("would remove", "Would free") if arguments.dry_run else ("removed", "Freed")
    what = "its training state" if arguments.weights_only else "it"
    for tag, nbytes, why in outcomes:
        _say(f"{tag}: stays, since {why}" if why else f"{tag}: {removed} {what} ({format_bytes(nbytes)})")
    _say(f"{freed} {format_bytes(sum(outcome.freed_bytes for outcome in outcomes))}.")
    return _OK


def _doctor(arguments: argparse.Namespace) -> int:
    from zeroload.ops.doctor import examine

    _say(*examine(arguments.folder))
    return _OK


def _as_options(message: str) -> str:
    message = message.replace("[base, this one] as the source", "--base")
    message = message.replace("overwrite=True", "--overwrite").replace("a save with resumable=True", "--resumable")
    message = message.replace("pass merge_lora=True", "pass --merge-lora")
    return _ARGUMENT.sub(lambda match: f"--{match[1]}{' ' if match[2] is None else ''}", message)


def _say(*lines: str) -> None:
    for line in lines:
        print(_printable(line))


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
