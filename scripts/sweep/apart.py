"""Runs one job of a sweep in a fork, so that one which hangs, dies or leaves state affects no other."""

import multiprocessing
import resource
import tempfile
from pathlib import Path

import torch
import transformers

_CPU_SECONDS, _SECONDS = 300, 3600


def prepare():
    """Call this before the first job."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # A fork cannot use its parent's OpenMP threads.
    torch.set_num_threads(1)


def apart(job, subject):
    """The result of `job(subject, folder)`, for an empty folder. Raises `ChildProcessError` for none."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def run(folder):
        # A busy machine makes a job late, but does not use up this limit.
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
        results.put(job(subject, folder))

    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=run, args=(Path(folder),))
        process.start()
        process.join(_SECONDS)
        process.kill()
        process.join()
    if results.empty():
        raise ChildProcessError(f"it died with the exit code {process.exitcode}, or ran out of time")
    return results.get()
