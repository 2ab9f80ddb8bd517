"""Takes a traced model to a published bundle: partition, compile, publish."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from aotc.cache.manifest import Identity, publish_bundle
from aotc.compiler.assemble import Compiled, Need, calls_of, kernel_sets, label, piece_jobs, size_one_jobs
from aotc.compiler.backend.cxx import has_custom_kernels
from aotc.compiler.backend.jobs import Job
from aotc.compiler.backend.pool import Pool, is_cached
from aotc.compiler.dump import dump_piece, dump_program
from aotc.compiler.graph import Graph
from aotc.compiler.partition.pieces import partition
from aotc.compiler.passes.linears import unjoin_linears
from aotc.events import BuildSettings, Outcome
from aotc.ir.plan import Cut, Op, Piece, Program
from aotc.ir.specs.programs import ProgramSpec
from aotc.ops.library import EXPERT_LINEAR
from aotc.platform.frames import with_room_for_frames
from aotc.platform.target import Target
from aotc.quant.format import find_format
from aotc.recipes.recipe import Recipe
from cache_store import Store, Writer, open_writer


@dataclass(frozen=True)
class TracedProgram:
    """A program before the partition: a graph for each variant, and its spec."""

    graphs: list[Graph]
    spec: ProgramSpec


@dataclass(frozen=True)
class TracedModel:
    """Every rank's programs, by name. `report` goes into the manifest, for people to read.

    `attachments` are JSON documents that the bundle holds beside its programs.
    """

    identity: Identity
    task: str
    ranks: list[dict[str, TracedProgram]]
    report: dict[str, Any]
    attachments: dict[str, bytes] = field(default_factory=dict)


def build_bundle(
    trace: Callable[[], TracedModel], recipe: Recipe, target: Target, store: Store, settings: BuildSettings
) -> Outcome:
    """Traces, while the compile workers start, and publishes the bundle unless this is a dry run."""
    with contextlib.ExitStack() as stack:
        writer = None if settings.dry_run else stack.enter_context(open_writer(store))
        pool = None
        if writer and recipe.level:
            pool = stack.enter_context(Pool(target, recipe.level, writer, settings))
            pool.warm()
        # The caller's autocast would put other dtypes in the plan, under the same key.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            model = with_room_for_frames(trace)
        ranks = [{name: _partition(t, recipe, target) for name, t in rank.items()} for rank in model.ranks]
        programs = [program for rank in ranks for program in rank.values()]
        jobs = _jobs(programs, recipe, target) if recipe.level else {}
        if settings.dump:
            _dump(ranks, settings.dump)
        calls = [call for program in programs for call in calls_of(program)]
        outcome = Outcome(None, len(calls), len({c.piece for c in calls}), 0, 0, tuple(model.report["notes"]))
        if writer is None:
            reused = sum(is_cached(job, target, recipe.level, store) for job in jobs.values())
            return replace(outcome, compiled=len(jobs) - reused, reused=reused)

        results = pool.compile(list(jobs.values())) if pool else []
        while pool and (more := size_one_jobs(programs, jobs, results)):
            jobs, results = jobs | more, results + pool.compile(list(more.values()))
        compiled = Compiled(jobs, results)
        ranks = [
            {
                name: _complete(program, traced[name], target, compiled, writer)
                for name, program in rank.items()
            }
            for rank, traced in zip(ranks, model.ranks, strict=True)
        ]
        notes = (*outcome.notes, *compiled.notes())
        report = {**model.report, **compiled.report(), "notes": notes}
        manifest = publish_bundle(
            writer,
            model.identity,
            recipe,
            target,
            model.task,
            ranks,
            compiled.requires(),
            report,
            model.attachments,
        )
        reused = compiled.reused
        return replace(outcome, manifest=manifest, compiled=len(jobs) - reused, reused=reused, notes=notes)


def _partition(traced: TracedProgram, recipe: Recipe, target: Target) -> Program:
    graphs = [_for_cpu(graph, recipe, target) if target.device == "cpu" else graph for graph in traced.graphs]
    pieces: dict[str, Piece] = {}
    variants = tuple(partition(graph, recipe, pieces) for graph in graphs)
    weights = {name: weight for graph in graphs for name, weight in graph.weights.items()}
    setup = {op.out: op for graph in graphs for op in graph.setup}
    return Program(variants, weights, tuple(setup.values()), pieces, spec=traced.spec)


def _for_cpu(graph: Graph, recipe: Recipe, target: Target) -> Graph:
    graph = graph.copy()
    # A launch costs a CPU little, and copying the weights delays the first token. -O0 keeps the joins, to
    # show what the passes made.
    if recipe.level and graph.setup:
        unjoin_linears(graph)
    graph.steps = [
        replace(step, cut=Cut("experts")) if isinstance(step, Op) and _is_left_to_blas(step, target) else step
        for step in graph.steps
    ]
    return graph


def _is_left_to_blas(op: Op, target: Target) -> bool:
    """Whether `op` is experts with no kernel. Tokens are then sorted outside compiled code, for BLAS."""
    if op.op != EXPERT_LINEAR:
        return False
    format = op.args[2]
    return not (isinstance(format, str) and find_format(format).layout and has_custom_kernels(target))


def _jobs(programs: list[Program], recipe: Recipe, target: Target) -> dict[Need, Job]:
    """What to compile: the pieces, then each program's kernels."""
    jobs = piece_jobs(programs, recipe, target)
    for program in programs:
        jobs |= {Need(kernel.name): kernel for kernels in kernel_sets(program, target) for kernel in kernels}
    return jobs


def _complete(
    program: Program, traced: TracedProgram, target: Target, compiled: Compiled, writer: Writer
) -> Program:
    """`program` with the files that it needs: artifacts, kernels and constants."""
    stored = {weight.name for weight in program.weights.values() if weight.stored}
    constants = {
        name: tensor.detach().cpu().contiguous().clone()
        for graph in traced.graphs
        for name, tensor in graph.constants.items()
        if name in stored
    }
    file = writer.add_object(safetensors.torch.save(constants), ".safetensors") if constants else None
    return replace(compiled.complete(program, target), constants=file)


def _dump(ranks: list[dict[str, Program]], folder: Path) -> None:
    for number, rank in enumerate(ranks):
        for name, program in rank.items():
            dump_program(folder, f"rank_{number}.{name}", program)
            for call in {call.piece: call for call in reversed(list(calls_of(program)))}.values():
                dump_piece(folder, label(call), program.pieces[call.piece])
