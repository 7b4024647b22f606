"""`python -m zeroload.run SCRIPT ARGS`: run a training script as `__main__`, under `zeroload.enable()`."""

from __future__ import annotations

import builtins
import itertools
import os
import sys
from pathlib import Path
from types import ModuleType, TracebackType

from zeroload.patches import enable

_USAGE = "usage: python -m zeroload.run SCRIPT [ARGS ...]"


def main(arguments: list[str]) -> None:
    # DeepSpeed's launcher puts the script's own option before all others.
    leading = [*itertools.takewhile(lambda one: one.startswith(("--local_rank=", "--local-rank=")), arguments)]
    script, *rest = arguments[len(leading) :] or [""]
    try:
        source = Path(script).read_bytes()
    except OSError as error:
        problem = f"zeroload.run: can't open {script!r}: {error.strerror}\n" * (script[:1] not in ("", "-"))
        print(f"{problem}{_USAGE}", file=sys.stderr)
        raise SystemExit(2) from None
    module, path = ModuleType("__main__"), os.path.abspath(script)
    vars(module).update(__file__=path, __builtins__=builtins)
    sys.argv, sys.path[0] = [script, *leading, *rest], os.path.dirname(os.path.realpath(script))
    _hide_frames_above(path)
    enable()
    sys.modules["__main__"] = module
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def _hide_frames_above(path: str) -> None:
    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        original(kind, error.with_traceback(frames), frames)

    original, sys.excepthook = sys.excepthook, show


if __name__ == "__main__":
    main(sys.argv[1:])
