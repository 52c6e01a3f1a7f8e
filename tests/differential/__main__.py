"""Compares fixed loaders with plain ones on generated cases. Exits with 1 if any is wrong."""

import argparse
import multiprocessing
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.differential import program, snippets, world
from tests.differential.cases import generate
from tests.differential.trial import judge

_HUNG_SECONDS = 60


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--cases", type=int, default=500, help="how many to run")
    parser.add_argument("--start", type=int, default=0, help="the first one's number")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in")
    parser.add_argument("--refused", action="store_true", help="list unplanted refusals too")
    parser.add_argument("--case", type=int, help="show this one's program and its difference")
    options = parser.parse_args()
    world.import_libraries()
    torch.set_num_threads(1)
    return _run_many(options) if options.case is None else _show(options.case)


def _show(number):
    case = generate(number)
    print(program.source(case).removeprefix(snippets.PRELUDE), case, sep="\n", end="\n\n")
    verdict = _judge(number)
    print(f"{verdict.trace}{verdict.kind} {verdict.reason}")
    return verdict.kind == "wrong"


def _run_many(options):
    started, counts = time.perf_counter(), {True: Counter(), False: Counter()}
    numbers = range(options.start, options.start + options.cases)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for verdict in pool.map(_judge, numbers, chunksize=5):
            counts[verdict.case.is_planted][verdict.kind] += 1
            is_listed = options.refused and not verdict.case.is_planted
            if verdict.kind == "wrong" or (verdict.kind == "refused" and is_listed):
                print(verdict, flush=True)
    total = counts[True] + counts[False]
    print(f"\n{_summary(total)}, in {time.perf_counter() - started:.0f} s")
    print(f"  hidden randomness or worker dependence: {_summary(counts[True])}")
    print(f"  all others: {_summary(counts[False])}")
    return total["wrong"] > 0


def _summary(counts):
    share = counts["refused"] / max(1, counts.total())
    return (
        f"{counts.total()} cases, {counts['same']} same, "
        f"{counts['refused']} refused ({share:.1%}), {counts['wrong']} wrong"
    )


def _judge(number):
    def give_up(*_):
        raise TimeoutError(f"case {number} hung")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_HUNG_SECONDS)
    try:
        return judge(generate(number))
    except Exception as error:
        error.add_note(f"in case {number}")
        raise
    finally:
        signal.alarm(0)


if __name__ == "__main__":
    sys.exit(main())
