"""The `mpcompat` command."""

import argparse
import sys

from mpcompat.cli import check, convert, run
from mpcompat.errors import UsageError, require_tensorflow

_COMMANDS = {"run": run, "check": check, "convert": convert}


def main() -> None:
    # Not absl's parser: its flags are global, and belong to the script that `run` starts.
    parser = argparse.ArgumentParser(
        prog="mpcompat", description="Safe mixed precision for TensorFlow 1.x graph-mode code."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.required = True
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0].split(": ", 1)[-1]
        module.add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    args = parser.parse_args()
    try:
        require_tensorflow()
    except ImportError as error:
        parser.exit(2, "mpcompat: %s\n" % error)
    try:
        sys.exit(_COMMANDS[args.command].execute(args))
    except UsageError as error:
        parser.exit(2, "mpcompat: %s\n" % error)
