"""The `primforge` command. A subcommand is a module with `configure` and `run`, listed here.

The exit status is 0 on success, 1 when the work failed, and 2 when the request was at fault.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

import primforge as pf
from primforge.cli import bench, cache, demo, info, replay, run

_COMMANDS = {
    "bench": bench,
    "cache": cache,
    "demo": demo,
    "info": info,
    "replay": replay,
    "run": run,
}
_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="primforge",
        description="Deep-learning primitives whose kernels are generated at run time.",
    )
    parser.add_argument("--version", action="version", version=f"primforge {pf.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The user's text may not fit their terminal.
    try:
        return int(_COMMANDS[options.command].run(options))
    except (pf.Error, MemoryError) as error:
        message = " ".join(str(error).splitlines()) or "out of memory"
        print(f"primforge {options.command}: error: {message}", file=sys.stderr)
        return 2 if isinstance(error, pf.InvalidArgument) else 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:  # Such as a full disk behind standard output.
        print(f"primforge {options.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
