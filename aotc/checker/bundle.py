"""Checks the artifacts of a published bundle on this machine, which does what its builder could not."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aotc.cache.manifest import Manifest, rank_programs, read_program
from aotc.compiler.backend.crew import Crew, start_checker, verdict_of
from aotc.compiler.backend.gpu.kernels import KERNELS
from aotc.compiler.backend.jobs import Job, KernelJob, LibraryJob, PieceJob, describe
from aotc.errors import Error
from aotc.ir import codec
from aotc.ir.plan import Program
from aotc.ir.specs.kernels import kernel_key
from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.attention.spec import CPU_ATTENTION, AttentionSpec
from cache_store import Store


def check_bundle(store: Store, manifest: Manifest) -> list[str]:
    """Runs every artifact beside its steps, and gives a sentence for each that differs or could not run."""
    jobs: dict[str, tuple[Job, dict[str, Any]]] = {}
    for rank in range(manifest.recipe.ranks):
        for name in rank_programs(manifest, rank):
            for file, job, info in _artifacts(read_program(store, manifest, rank, name)):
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


def _artifacts(program: Program) -> Iterator[tuple[str, Job, dict[str, Any]]]:
    for name, piece in program.pieces.items():
        for artifact in piece.artifacts:
            job = PieceJob(piece, artifact.sizes, f"the code of piece {name[:12]}")
            yield artifact.file, job, {"guards": artifact.guards, "widens": artifact.widens}
    if CPU_ATTENTION in program.kernels:
        yield program.kernels[CPU_ATTENTION].file, LibraryJob("attention.cpp", "the attention kernel"), {}
    for layer in program.spec.layers if isinstance(program.spec, BackboneSpec) else ():
        for kernel in KERNELS:
            if stored := program.kernels.get(kernel_key(kernel, layer)):
                site = codec.read_spec(layer, AttentionSpec)
                yield stored.file, KernelJob(kernel, site, f"the {kernel} kernel"), {}
