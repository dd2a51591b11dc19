"""Answers pickled requests from standard input, until it is closed."""

import contextlib
import gc
import os
import pickle
import sys
import threading
import time
import warnings

import psutil

MAX_RESIDENT_GIB = 6


def _watch_memory() -> None:
    """Exit before an operation that has to be really computed fills the machine's memory.

    A limit of the kernel would also count the untouched pages that the tensors point into.
    """
    while psutil.Process().memory_info().rss >> 30 < MAX_RESIDENT_GIB:
        time.sleep(0.05)
    print(f"tracing it took over {MAX_RESIDENT_GIB} GiB of memory, which is the limit.", flush=True)
    os._exit(1)


def main() -> None:
    # The model's code may print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    threading.Thread(target=_watch_memory, daemon=True).start()
    # Collecting during the imports would take a fifth of their time.
    gc.disable()
    from zdoctor.estimation.worker.tasks import answer

    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            pickle.dump(answer(pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


main()
