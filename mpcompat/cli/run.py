"""`mpcompat run`: run an unedited script or module in mixed precision."""

import argparse
import atexit
import contextlib
import importlib.util
import os
import runpy
import sys
import threading
from typing import List

import wrapt

from mpcompat.cli.flags import add_precision_flags
from mpcompat.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args]"
    add_precision_flags(parser)
    parser.add_argument(
        "--check",
        action="store_true",
        help="report what TensorFlow's own rewrite would do to the script's runs",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="compare float32 with mixed precision on the script's first steps",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def execute(args: argparse.Namespace) -> int:
    # argparse hands whatever follows a `--` to the positional, even after -m.
    argv = (args.module or []) + args.script
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        raise UsageError("Name what to run: `mpcompat run train.py` or `mpcompat run -m module`.")
    # From TensorFlow 2.16 on, tf.layers and the RNN cells exist only with this.
    if importlib.util.find_spec("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

    with contextlib.ExitStack() as stack:
        # The script imports TensorFlow itself, after it has set CUDA_VISIBLE_DEVICES and the like.
        wrapt.register_post_import_hook(lambda _: _turn_on(args, stack), "tensorflow")
        try:
            (_run_module if args.module else _run_script)(argv)
        except SystemExit as end:  # how tf.app.run returns
            if end.code:
                raise
        if sum(not thread.daemon for thread in threading.enumerate()) > 1:
            # Python waits for the script's threads, and they may still open Sessions.
            atexit.register(stack.pop_all().close)
    return 0


def _turn_on(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    from mpcompat.runtime.block import mixed_precision

    stack.enter_context(mixed_precision(dtype=args.dtype, keep_float32=args.keep_float32))
    if args.check:
        from mpcompat.diagnostics.live_check import checking_runs

        stack.enter_context(checking_runs())
    if args.compare:
        from mpcompat.diagnostics.live_compare import comparing_runs

        stack.enter_context(comparing_runs(args.dtype, args.keep_float32))


def _run_script(argv: List[str]) -> None:
    if not os.path.exists(argv[0]):
        raise UsageError(
            "There is no script %r in %s. Check the path; for a module, use -m."
            % (argv[0], os.getcwd())
        )
    sys.argv, sys.path[0] = argv, os.path.dirname(os.path.realpath(argv[0]))
    runpy.run_path(argv[0], run_name="__main__")


def _run_module(argv: List[str]) -> None:
    sys.argv, sys.path[0] = argv, os.getcwd()
    package = argv[0].partition(".")[0]
    if importlib.util.find_spec(package) is None or importlib.util.find_spec(argv[0]) is None:
        raise UsageError(
            "There is no module %r. Run from the folder that holds it, or install it." % argv[0]
        )
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
