"""Flags that several commands share."""

import argparse

from mpcompat.policy.options import DTYPES


def add_precision_flags(parser: argparse.ArgumentParser, dtype_required: bool = False) -> None:
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="auto",
        required=dtype_required,
        help="the dtype of products; auto takes what is fast on this machine",
    )
    parser.add_argument(
        "--keep-float32",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep products whose names match this glob in float32; may be repeated",
    )
