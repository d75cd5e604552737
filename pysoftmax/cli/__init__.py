"""The command line."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

import numpy as np

import pysoftmax as ps
from pysoftmax._core import lib


def _sizes(text: str) -> tuple[int, ...]:
    """Read 4x100, or a shape as Python prints it."""
    bare = text.lower().removeprefix("torch.size").strip(" ()[],")
    bare = re.sub(r"[*\N{MULTIPLICATION SIGN}]", "x", bare)
    parts = re.split(r"\s*x\s*" if "x" in bare else r"\s*,\s*|\s+", bare)
    # A leading zero would be the tail of a number such as 1,024.
    if len(parts) not in (1, 2, 5) or not all(re.fullmatch(r"[1-9]\d*", part) for part in parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not one, two or five sizes above 0, as 4x100"
        )
    return tuple(map(int, parts))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pysoftmax", description=ps.__doc__)
    parser.add_argument("--version", action="version", version=ps.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run softmax, attention and sampling on real logits")
    commands.add_parser("info", help="print the version, instruction set and threads")

    explain = commands.add_parser("explain", help="work through a softmax and a draw by hand")
    explain.add_argument("logits", nargs="+", help="numbers, as 1 2 3 or [1, 2, 3]")
    explain.add_argument("--temperature", type=float, default=1.0, help="0 is greedy (default: 1)")
    explain.add_argument("--top-k", type=int, default=0, help="keep this many likeliest tokens")
    explain.add_argument("--top-p", type=float, default=1.0, help="keep the fewest with this mass")
    explain.add_argument("--u", type=float, help="the draw's uniform number (default: random)")

    bench = commands.add_parser("bench", help="time pysoftmax beside the installed peers")
    bench.add_argument("words", nargs="*", metavar="WORD", help="keep the rows that name any")
    bench.add_argument(
        "--shape",
        type=_sizes,
        help="time your own shape: ROWSxLENGTH, or HEADSxKV_HEADSxQUERIESxKEYSxDIM for attention",
    )
    bench.add_argument(
        "--logits", metavar="FILE", help="time a .npy, .npz, .csv, .tsv, .txt or .json file"
    )
    bench.add_argument("--axis", type=int, default=-1, help="of your shape or logits (default: -1)")
    bench.add_argument(
        "--dtype",
        choices=["float16", "float32", "float64", "bfloat16", "int16", "int8"],
        help="of your shape or logits; the last three are attention's precisions",
    )
    bench.add_argument("--threads", type=int, default=1, help="for every contender (default: 1)")
    bench.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON (default: to stdout)"
    )
    bench.add_argument("--plot", nargs="?", const="bench.png", metavar="FILE", help="draw a chart")
    return parser


def _info() -> None:
    print(f"pysoftmax {ps.__version__}, NumPy {np.__version__}")
    lib.ps_ask_for_amx()
    print(f"instruction set: {ps.get_isa()} (available: {', '.join(ps.available_isas())})")
    print(f"threads: {ps.get_num_threads()}")


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    # argparse takes "-1e3", "-inf" and "-2," for options, unless they hold a space.
    words = [f" {word}" if re.match(r"-(\.?\d|inf)", word, re.I) else word for word in words]
    parser = _parser()
    arguments = vars(parser.parse_args(words))
    command = arguments.pop("command")
    try:
        if command == "info":
            _info()
        else:
            importlib.import_module(f"pysoftmax.cli.{command}").run(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has had enough, and Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, TypeError, OSError, MemoryError) as error:
        parser.exit(2, f"pysoftmax {command}: error: {error}\n")
    except ModuleNotFoundError as error:
        parser.exit(2, f"pysoftmax {command} needs {error.name}: pip install 'pysoftmax[bench]'\n")
