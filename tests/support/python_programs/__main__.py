"""Exports seeded programs, compares each with eager, and counts the verdicts.

Each program that is wrong or crashes is made as small as it can be, and written to a folder.
"""

import argparse
import collections
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from python_programs.judging import Trial, Verdict
from python_programs.trees import shrunk, source_of

CPU_SECONDS = 10
SHRINKING_SECONDS = 10
FAULTS = ("wrong", "crashed")


def _judged(trial, body):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    start = time.process_time()
    with torch.no_grad():
        return trial.judge(body), time.process_time() - start


def _silence():
    """The runtime logs each call that it refuses."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class Worker:
    """A kernel may end its process, and so does the timer, so another one runs the programs."""

    def __init__(self):
        self._pool, self.seconds = None, 0

    def judge(self, trial, body):
        context = multiprocessing.get_context("fork")
        self._pool = self._pool or ProcessPoolExecutor(1, context, _silence)
        try:
            verdict, seconds = self._pool.submit(_judged, trial, body).result()
        except BrokenProcessPool:
            self._pool, seconds = None, CPU_SECONDS
            verdict = Verdict("crashed", f"the process ended, or took over {CPU_SECONDS} seconds")
        self.seconds += seconds
        return verdict

    def smallest(self, trial, body, verdict):
        deadline = self.seconds + SHRINKING_SECONDS

        def still_fails(other):
            nonlocal verdict
            if self.seconds > deadline or (now := self.judge(trial, other)).kind != verdict.kind:
                return False
            verdict = now
            return True

        return shrunk(body, still_fails), verdict


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--only", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--loops", action="store_true", help="loops and small containers")
    parser.add_argument("--verify", action="store_true", help="leave the export's own check on")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("build/programs"))
    parser.add_argument("-v", "--verbose", action="store_true", help="also list each refusal")
    return parser.parse_args()


def main():
    options, worker = _options(), Worker()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    Trial(0).judge(Trial(0).body())  # Each new worker then starts with everything imported.
    gc.freeze()
    options.folder.mkdir(parents=True, exist_ok=True)
    counts, refusals = collections.Counter(), collections.Counter()
    for seed in options.only or range(options.seed, options.seed + options.count):
        trial = Trial(seed, options.loops, options.verify)
        verdict = worker.judge(trial, body := trial.body())
        counts[verdict.word] += 1
        refusals[verdict.kind] += verdict.word == "refused"
        if verdict.word in FAULTS and not options.no_shrink:
            body, verdict = worker.smallest(trial, body, verdict)
        if verdict.word in FAULTS or (options.verbose and verdict.word == "refused"):
            path = options.folder / f"{verdict.word}_{'loops_' * options.loops}{seed}.py"
            notes = "".join(f"# {line}\n" for line in [verdict.kind, *verdict.detail.splitlines()])
            path.write_text(notes + source_of(body, options.loops))
            print(f"{path}: {verdict.kind}", flush=True)
        if counts.total() % 100 == 0:
            print(dict(counts), flush=True)
    for kind, count in (+refusals).most_common(20):
        print(f"{count:5} refused: {kind}")
    words = ", ".join(f"{counts[word]} {word}" for word in ("match", "refused", *FAULTS))
    print(f"{counts.total()} programs in {worker.seconds:.0f} CPU-seconds: {words}")
    return any(counts[word] for word in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
