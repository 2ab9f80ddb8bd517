"""Checks the artifacts of a published bundle on this machine, which does what its builder could not."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from aotc.cache.manifest import Manifest, rank_programs, read_program
from aotc.compiler.assemble import kernel_sets
from aotc.compiler.backend.crew import Crew, start_checker, verdict_of
from aotc.compiler.backend.jobs import Job, PieceJob, describe
from aotc.errors import Error
from aotc.ir.plan import Program
from aotc.platform.target import Target
from cache_store import Store


def check_bundle(store: Store, manifest: Manifest) -> list[str]:
    """Runs every artifact beside its steps, and gives a sentence for each that differs or could not run."""
    jobs: dict[str, tuple[Job, dict[str, Any]]] = {}
    for rank in range(manifest.recipe.ranks):
        for name in rank_programs(manifest, rank):
            for file, job, info in _artifacts(read_program(store, manifest, rank, name), manifest.target):
                jobs[file] = job, info
    faults = []
    with tempfile.TemporaryDirectory(prefix="aotc-check-") as scratch:
        crew: Crew[Job] = Crew(lambda: start_checker(manifest.target, Path(scratch)), 1)
        copy = Path(scratch, "artifact.so")
        try:
            for file, (job, info) in jobs.items():
                copy.write_bytes(store.read_file(manifest.stored, file))  # which checks its digest
                crew.submit(job, {"job": describe(job), "file": str(copy), **info})
                [worker] = crew.busy
                verdict = verdict_of(crew.collect(worker)[1])
                if "error" in verdict:
                    raise Error(f"{job.label} could not be checked: {verdict['error']}")
                if "wrong" in verdict:
                    faults.append(f"{job.label} differs from its steps: {verdict['wrong']}")
                elif "why" in verdict:
                    faults.append(f"{job.label} could not be run: {verdict['why']}")
        finally:
            crew.stop()
    return faults


def _artifacts(program: Program, target: Target) -> Iterator[tuple[str, Job, dict[str, Any]]]:
    for name, piece in program.pieces.items():
        for artifact in piece.artifacts:
            job = PieceJob(piece, artifact.sizes, f"the code of piece {name[:12]}")
            yield artifact.file, job, {"guards": artifact.guards, "widens": artifact.widens}
    for kernel in itertools.chain(*kernel_sets(program, target)):
        # A load does not call one that was built for another convention, so neither does its check.
        if (stored := program.kernels.get(kernel.name)) and kernel.can_call(stored):
            yield stored.file, replace(kernel, label=f"the {kernel.label}"), {}
