"""The `nbgpu` command. Its parts are imported on use, so that `--help` need not wait for torch."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from nbgpu._errors import NbgpuError


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "demo":
            from nbgpu._cli.demo import demo

            demo(options.save)
        elif options.command == "run":
            from nbgpu._cli.script import run_script

            return run_script(options.script, options.arguments, options.save)
        else:
            from nbgpu._run import load_run
            from nbgpu._show.displays import print_above_bars

            run = load_run(options.path)
            print_above_bars(f"Wrote {run.save(options.save)}" if options.save else repr(run))
    except NbgpuError as error:
        print(f"nbgpu: {error}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nbgpu", description="See why your GPU is idle.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train on digits before and after the one-line fix")
    demo.add_argument(
        "--save",
        type=_ending(".html"),
        default="nbgpu-demo.html",
        metavar="PATH",
        help="where to write the results (default: %(default)s)",
    )

    run = commands.add_parser("run", help="watch an unchanged script, also under torchrun")
    report = commands.add_parser("report", help="print a saved run, or save it as a web page")
    for command in (run, report):
        command.add_argument(
            "--save",
            type=_ending(".json", ".html"),
            metavar="PATH",
            help="write the run to a .json or .html file",
        )
    run.add_argument("script", type=Path, help="the training script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    report.add_argument(
        "path", type=Path, help="a saved .json file, or the .ranks folder of a torchrun job"
    )
    return parser


def _ending(*suffixes: str) -> Callable[[str], Path]:
    """An argument type for a path with a suffix. It is absolute, as the script may chdir."""

    def path(text: str) -> Path:
        if not text.lower().endswith(suffixes):
            raise argparse.ArgumentTypeError(f"{text!r} must end in {' or '.join(suffixes)}")
        return Path(text).expanduser().absolute()

    return path
