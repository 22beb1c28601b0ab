"""The `mxshard` command, which is also `python -m mxshard`."""

from __future__ import annotations

import importlib
import sys

# Each command is the function `main(argv)` of `mxshard.cli.<command>_program`.
COMMANDS = {
    "run": "run a training script as it is, with mxshard on",
    "cast": "cast or export a checkpoint",
    "estimate": "estimate the time and the memory of a job",
    "check": "print the versions and the device, and check exactness (the default)",
}


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    if arguments[:1] in (["-h"], ["--help"]):
        rows = "".join(f"  {command:10}{purpose}\n" for command, purpose in COMMANDS.items())
        print(f"usage: mxshard [COMMAND] [OPTIONS]\n\n{rows}\n`mxshard COMMAND --help` lists a command's options.")
        return
    if not arguments or arguments[0].startswith("-"):
        arguments = ["check", *arguments]
    command, *options = arguments
    if command not in COMMANDS:
        sys.exit(f"mxshard: error: there is no command {command!r}; use one of {', '.join(COMMANDS)}")
    importlib.import_module(f"mxshard.cli.{command}_program").main(options)
