#!/usr/bin/env python
"""Time zeroload, its peers and the storage's limit in one run, check every result, and print tables.

scripts/benchmark.py                  # every section
scripts/benchmark.py load save        # some
scripts/benchmark.py --gpu            # the sections that run on CUDA and NCCL; one GPU is enough
scripts/benchmark.py --tiny           # only to see that it runs
scripts/benchmark.py --docs save      # and put the results in docs/benchmarks.md and the README's chart
"""

import argparse
import importlib
import os
import pkgutil
import tempfile
import time
from pathlib import Path

import bench as package
from bench import results
from bench.harness import Bench


def main():
    modules = (importlib.import_module(f"bench.{found.name}") for found in pkgutil.iter_modules(package.__path__))
    sections = {module.__name__.removeprefix("bench."): module for module in modules if hasattr(module, "run")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of: {', '.join(sections)}")
    parser.add_argument("--folder", type=Path, help="where to write, on the disk to measure (needs 30 GB)")
    parser.add_argument("--repeats", type=int, default=3, help="the table gives the median of these")
    parser.add_argument("--only", default="", metavar="TEXT", help="in load and checksums, the tables with this title")
    parser.add_argument("--tiny", action="store_true", help="a model of 1 MB in place of 1 GB")
    parser.add_argument("--gpu", action="store_true", help="keep the model on the GPUs, and use NCCL")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", type=Path, help="a file for the results; those of other sections stay in it")
    output.add_argument("--docs", action="store_true", help="update docs/benchmarks.json, its tables and the chart")
    arguments = parser.parse_args()
    usable = [name for name, module in sections.items() if not arguments.gpu or getattr(module, "ON_GPU", False)]
    if unknown := set(arguments.sections) - set(usable):
        parser.error(f"can't run {', '.join(sorted(unknown))}: choose from {', '.join(usable)}")
    if arguments.docs and (arguments.tiny or arguments.only):
        parser.error("--docs takes whole sections at full size")
    os.environ["DS_ACCELERATOR"] = "cuda" if arguments.gpu else "cpu"
    with tempfile.TemporaryDirectory(prefix="zeroload-benchmark-", dir=arguments.folder) as folder:
        bench = Bench(Path(folder), arguments.repeats, arguments.tiny, arguments.gpu, arguments.only)
        for name in arguments.sections or usable:
            started, tables = time.monotonic(), []
            for title, rows in sections[name].run(bench):
                tables.append({"title": title, "rows": [row._asdict() for row in rows]})
                print(results.markdown(tables[-1]), flush=True)
            took = round(time.monotonic() - started)
            print(f"({name} took {took} s)\n", flush=True)
            if path := results.DOCS_JSON if arguments.docs else arguments.json:
                section = {"machine": bench.machine(), "seconds": took, "tables": tables}
                results.record(path, f"gpu {name}" if arguments.gpu else name, section)
    if arguments.docs:
        results.update_docs()


if __name__ == "__main__":
    main()
