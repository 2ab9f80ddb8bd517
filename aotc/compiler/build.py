"""Takes a traced model to a published bundle: partition, compile, publish."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import safetensors.torch
import torch

from aotc.bundle.errors import BuildError
from aotc.bundle.events import BuildOptions, Outcome
from aotc.bundle.expr import evaluate, symbols
from aotc.bundle.manifest import Identity, publish_bundle
from aotc.bundle.plan import Artifact, Call, Op, Piece, Program, Variant, walk
from aotc.bundle.recipe import Recipe
from aotc.bundle.site import CPU_ATTENTION, Site, kernel_name
from aotc.bundle.target import Target
from aotc.bundle.versions import numbers
from aotc.compiler.dump import dump_piece, dump_program
from aotc.compiler.graph import Graph
from aotc.compiler.linears import unjoin_linears
from aotc.compiler.native.cxx import has_own_kernels
from aotc.compiler.native.jobs import Built, KernelJob, LibraryJob, PieceJob
from aotc.compiler.native.pool import Pool, is_cached
from aotc.compiler.partition import partition
from aotc.ops.library import EXPERT_LINEAR
from cache_store import Store


@dataclass(frozen=True)
class TracedProgram:
    """A program before the partition: a graph for each variant, and the kernels that its cuts need."""

    graphs: list[Graph]
    meta: dict[str, Any] = field(default_factory=dict)
    kernels: tuple[tuple[str, Site], ...] = ()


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
    trace: Callable[[], TracedModel], recipe: Recipe, target: Target, store: Store, options: BuildOptions
) -> Outcome:
    """Traces, while the compile workers start, and publishes the bundle unless this is a dry run."""
    _check_target(recipe, target)
    with contextlib.ExitStack() as stack:
        writer = None if options.dry_run else stack.enter_context(store.writer())
        pool = None
        if writer and recipe.level:
            pool = stack.enter_context(Pool(target, recipe.level, writer, options))
            pool.warm()
        # The caller's autocast would put other dtypes in the plan, under the same key.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            model = trace()
        ranks = [{name: _partition(t, recipe, target) for name, t in rank.items()} for rank in model.ranks]
        programs = [program for rank in ranks for program in rank.values()]
        jobs = _jobs(model, programs, recipe, target) if recipe.level else {}
        if options.dump:
            _dump(ranks, options)
        calls = [call for program in programs for variant in program.variants for call in _calls(variant)]
        outcome = Outcome(None, len(calls), len({c.piece for c in calls}), 0, 0, tuple(model.report["notes"]))
        if writer is None:
            reused = sum(is_cached(job, target, recipe.level, store) for job in jobs.values())
            return replace(outcome, compiled=len(jobs) - reused, reused=reused)

        built = dict(zip(jobs, pool.compile(list(jobs.values())), strict=True)) if pool else {}
        ranks = [
            {
                name: _complete(program, traced[name], target, jobs, built, writer)
                for name, program in rank.items()
            }
            for rank, traced in zip(ranks, model.ranks, strict=True)
        ]
        requires = _newest([item.requires for item in built.values()])
        manifest = publish_bundle(
            writer,
            model.identity,
            recipe,
            target,
            model.task,
            ranks,
            requires,
            model.report,
            model.attachments,
        )
        reused = sum(item.reused for item in built.values())
        return replace(outcome, manifest=manifest, compiled=len(jobs) - reused, reused=reused)


def _check_target(recipe: Recipe, target: Target) -> None:
    if recipe.quantize == "fp8" and (target.device != "cuda" or target.capability < (8, 9)):
        raise BuildError(
            f"fp8 needs a GPU of sm_89 or later, and the target is {target.name}", "use --quantize int8"
        )


def _partition(traced: TracedProgram, recipe: Recipe, target: Target) -> Program:
    graphs = [_for_cpu(graph, recipe) if target.device == "cpu" else graph for graph in traced.graphs]
    pieces: dict[str, Piece] = {}
    variants = tuple(partition(graph, recipe, pieces) for graph in graphs)
    weights = {name: weight for graph in graphs for name, weight in graph.weights.items()}
    setup = {op.out: op for graph in graphs for op in graph.setup}
    return Program(variants, weights, tuple(setup.values()), pieces, meta=traced.meta)


def _for_cpu(graph: Graph, recipe: Recipe) -> Graph:
    graph = graph.copy()
    # A launch costs a CPU little, and copying the weights delays the first token. -O0 keeps the joins, to
    # show what the passes made.
    if recipe.level and graph.setup:
        unjoin_linears(graph)
    # Tokens are sorted by expert outside compiled code, and each expert is one BLAS call.
    graph.steps = [
        replace(step, reason="experts") if isinstance(step, Op) and step.op == EXPERT_LINEAR else step
        for step in graph.steps
    ]
    return graph


def _calls(variant: Variant) -> Iterator[Call]:
    return (step for step in walk(variant.steps) if isinstance(step, Call))


def _label(call: Call) -> str:
    """Names a piece by its hash and the first and last modules in it."""
    if len(call.modules) < 2:
        return " ".join((call.piece[:8], *call.modules))
    first, last = call.modules[0], call.modules[-1]
    shared = list(itertools.takewhile(bool, map(operator.eq, first.split("."), last.split("."))))
    return f"{call.piece[:8]} {first} to {'.'.join(last.split('.')[len(shared) :])}"


def _jobs(model: TracedModel, programs: list[Program], recipe: Recipe, target: Target) -> dict[Any, Any]:
    """What to compile, keyed by a piece's hash and its fixed sizes, or by a kernel's name."""
    jobs: dict[Any, Any] = {}
    for program in programs:
        for variant in program.variants:
            sizes = [size for size in recipe.batch_sizes if recipe.level > 1 and _admits(variant, size)]
            for call in _calls(variant):
                piece, label = program.pieces[call.piece], _label(call)
                for size in sizes if piece.batch else ():
                    job = PieceJob(piece, dict.fromkeys(piece.batch, size), f"{label}, batch {size}")
                    jobs.setdefault((call.piece, *job.sizes.items()), job)
                jobs.setdefault((call.piece,), PieceJob(piece, {}, f"{label}, dynamic"))
    for traced in (traced for rank in model.ranks for traced in rank.values()):
        jobs |= _kernel_jobs(traced, target)
    return jobs


def _kernel_jobs(traced: TracedProgram, target: Target) -> dict[str, KernelJob | LibraryJob]:
    """What serves a program's attention cuts, by its key in `Program.kernels`."""
    if target.device == "cuda":
        return {kernel_name(k, site): KernelJob(k, site, f"{k} kernel") for k, site in traced.kernels}
    if has_own_kernels(target) and {site.dtype for _, site in traced.kernels} == {"float32"}:
        return {CPU_ATTENTION: LibraryJob("attention.cpp", "attention kernel")}
    return {}


def _admits(variant: Variant, size: int) -> bool:
    sizes = dict.fromkeys(variant.batch, size)
    return all(evaluate(guard, sizes) for guard in variant.guards if sizes.keys() >= set(symbols(guard)))


def _complete(
    program: Program,
    traced: TracedProgram,
    target: Target,
    jobs: dict[Any, Any],
    built: dict[Any, Built],
    writer: Any,
) -> Program:
    """`program` with the files that it needs: artifacts, kernels and constants."""
    pieces = {}
    for name, piece in program.pieces.items():
        keys = sorted((key for key in built if key[0] == name), key=len, reverse=True)
        artifacts = tuple(
            Artifact(built[key].file, jobs[key].sizes, built[key].guards, built[key].widens) for key in keys
        )
        pieces[name] = replace(piece, artifacts=artifacts)
    stored = {weight.name for weight in program.weights.values() if weight.stored}
    constants = {
        name: tensor.detach().cpu().contiguous().clone()
        for graph in traced.graphs
        for name, tensor in graph.constants.items()
        if name in stored
    }
    return replace(
        program,
        pieces=pieces,
        kernels={name: built[name].file for name in _kernel_jobs(traced, target) if name in built},
        constants=writer.add_object(safetensors.torch.save(constants), ".safetensors") if constants else None,
    )


def _newest(requirements: list[dict[str, str]]) -> dict[str, str]:
    pairs = [pair for requires in requirements for pair in requires.items()]
    return dict(sorted(pairs, key=lambda pair: (pair[0], numbers(pair[1]))))


def _dump(ranks: list[dict[str, Program]], options: Any) -> None:
    for number, rank in enumerate(ranks):
        for name, program in rank.items():
            dump_program(options.dump, f"rank_{number}.{name}", program)
            calls = [call for variant in program.variants for call in _calls(variant)]
            for call in {call.piece: call for call in reversed(calls)}.values():
                dump_piece(options.dump, _label(call), program.pieces[call.piece])
