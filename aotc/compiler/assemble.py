"""Says what to compile for a model's programs, and puts what was compiled into them."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from aotc.cache.checks import RUN
from aotc.compiler.backend.cxx import has_custom_kernels
from aotc.compiler.backend.gpu.row_fusion import LINEARS
from aotc.compiler.backend.jobs import Built, Job, PieceJob, Rejected, is_spare
from aotc.compiler.backend.token_counts import STRIP_TOKENS, TOKEN_COUNTS, has_strips
from aotc.compiler.check.packed import packed_weight
from aotc.compiler.check.sizes import meets
from aotc.ir.expr import Expr, symbols
from aotc.ir.plan import Artifact, Branch, Call, Piece, Program, Ref, Step, Variant, leaves, walk, writes
from aotc.ir.specs.kernels import StoredKernel
from aotc.ir.specs.programs import BackboneSpec, ModuleSpec
from aotc.layers.kernels import CppKernel, TritonKernel
from aotc.layers.sampling import CPU_SAMPLING, sampling_kernels
from aotc.layers.table import read_layers
from aotc.platform.packages import numbers
from aotc.platform.target import Target
from aotc.quant.format import find_format
from aotc.recipes.recipe import Recipe


class Need(NamedTuple):
    """One artifact that a program needs: a piece's hash or a kernel's name, and the sizes that it fixes.

    One with a limit of `most` tokens is not used for more.
    """

    name: str
    sizes: tuple[tuple[str, int], ...] = ()
    most: int | None = None


def calls_of(program: Program) -> Iterator[Call]:
    """Every call of a piece, in every variant."""
    return (call for variant in program.variants for call in _calls(variant))


def label(call: Call) -> str:
    """Names a piece by its hash and the first and last modules in it."""
    if len(call.modules) < 2:
        return " ".join((call.piece[:8], *call.modules))
    first, last = call.modules[0], call.modules[-1]
    shared = list(itertools.takewhile(bool, map(operator.eq, first.split("."), last.split("."))))
    return f"{call.piece[:8]} {first} to {'.'.join(last.split('.')[len(shared) :])}"


def piece_jobs(programs: Sequence[Program], recipe: Recipe, target: Target) -> dict[Need, Job]:
    """Each distinct piece, with dynamic sizes, and once for each batch size or each of its fixed sizes."""
    jobs: dict[Need, PieceJob] = {}
    for program in programs:
        for variant in program.variants:
            listed = recipe.batch_sizes if recipe.level > 1 and variant.fixed is None else ()
            sizes = [size for size in listed if _admits(variant, size)]
            for call in _calls(variant):
                piece, name = program.pieces[call.piece], label(call)
                for size in sizes if piece.batch else ():
                    job = PieceJob(piece, dict.fromkeys(piece.batch, size), f"{name}, batch {size}")
                    jobs.setdefault(Need(call.piece, tuple(job.sizes.items())), job)
                for fixed in piece.fixed if variant.fixed else ():
                    job = PieceJob(piece, fixed, f"{name}, size {'x'.join(map(str, fixed.values()))}")
                    jobs.setdefault(Need(call.piece, tuple(fixed.items())), job)
                *limits, usual = _token_counts(program, piece, target)
                for most in limits:
                    job = PieceJob(piece, {}, f"{name}, up to {most} tokens", most)
                    jobs.setdefault(Need(call.piece, most=most), job)
                jobs.setdefault(Need(call.piece), PieceJob(piece, {}, f"{name}, dynamic", usual))
    settled = {need.name for need in jobs if target.device == "cuda"}.difference(
        *map(_unsettled_pieces, programs)
    )
    return {need: replace(job, is_settled=need.name in settled) for need, job in jobs.items()}


def size_one_jobs(
    programs: Sequence[Program], jobs: Mapping[Need, Job], results: Sequence[Built | Rejected]
) -> dict[Need, Job]:
    """Code with a size fixed at 1, where a user's module takes that size and a piece's code does not."""
    ones: dict[str, set[str]] = defaultdict(set)
    for program in (each for each in programs if isinstance(each.spec, ModuleSpec)):
        for variant in program.variants:
            for call in _calls(variant):
                piece = program.pieces[call.piece]
                ones[call.piece].update(piece.batch if _admits(variant, 1) else ())
                ones[call.piece].update(name for sizes in piece.samples for name in sizes if sizes[name] == 1)
    more: dict[Need, Job] = {}
    for (need, job), result in zip(jobs.items(), results, strict=True):
        if isinstance(job, PieceJob) and isinstance(result, Built):
            for name in sorted(name for name in ones[need.name] if not _allows(result.guards, {name: 1})):
                sizes = dict(sorted({**job.sizes, name: 1}.items()))
                label = f"{job.label}, {name} of 1"
                more[Need(need.name, tuple(sizes.items()))] = replace(job, sizes=sizes, label=label)
    return {need: job for need, job in more.items() if need not in jobs}


def layer_kernels(backbone: BackboneSpec, target: Target) -> list[TritonKernel | CppKernel]:
    """The kernels that a decoder's stateful layers have for `target`."""
    kernels: list[TritonKernel | CppKernel] = []
    for layer, specs in read_layers(backbone.layers).values():
        if target.device == "cuda":
            kernels += layer.gpu_kernels(specs)
        elif has_custom_kernels(target):
            kernels += layer.cpu_kernels(specs)
    return kernels


def kernel_sets(program: Program, target: Target) -> list[Sequence[TritonKernel | CppKernel]]:
    """All of a program's hand-written kernels, in sets that a bundle holds whole or not at all."""
    if not isinstance(program.spec, BackboneSpec):
        return []
    layers = layer_kernels(program.spec, target)
    if target.device == "cuda":
        return [layers, list(sampling_kernels(program.spec).values())]
    return [layers, [CPU_SAMPLING] if has_custom_kernels(target) else []]


class Compiled:
    """The results of a build's jobs.

    Code that is wrong at one size may be wrong at others, so a piece with one rejected artifact gets none.
    If that is only `spare` code, the piece keeps what has been checked at the very sizes that it serves.
    """

    def __init__(self, jobs: Mapping[Need, Job], results: Sequence[Built | Rejected]) -> None:
        self._jobs = jobs
        pairs = list(zip(jobs, results, strict=True))
        failed = [(need, each) for need, each in pairs if isinstance(each, Rejected)]
        self._rejected = {need.name: (need, each) for need, each in failed}
        loose = {need.name for need, job in jobs.items() if need.sizes and is_spare(job)}
        self._lost = {n.name for n, _ in failed if n.name in loose or not is_spare(jobs[n])}
        self._built = {n: each for n, each in pairs if isinstance(each, Built) and n.name not in self._lost}
        self.reused = sum(isinstance(each, Built) and each.reused for each in results)

    def complete(self, program: Program, target: Target) -> Program:
        """`program` with its artifacts, and with each set of kernels of which every one passed."""
        pieces = {name: replace(p, artifacts=self._artifacts(name, p)) for name, p in program.pieces.items()}
        variants = tuple(replace(v, steps=self._with_rejections(v.steps)) for v in program.variants)
        whole = [
            each for each in kernel_sets(program, target) if all(Need(k.name) in self._built for k in each)
        ]
        files = {kernel.name: self._stored(kernel) for kernels in whole for kernel in kernels}
        return replace(program, variants=variants, pieces=pieces, kernels=files)

    def requires(self) -> dict[str, str]:
        """The oldest version of each system library that loads every artifact."""
        pairs = [pair for built in self._built.values() for pair in built.requires.items()]
        return dict(sorted(pairs, key=lambda pair: (pair[0], numbers(pair[1]))))

    def report(self) -> dict[str, Any]:
        """What the manifest records of the checks."""
        return {
            "checks": {built.file: built.check.record() for built in self._built.values()},
            "rejected": {name: each.reason for name, (_, each) in self._rejected.items()},
        }

    def notes(self) -> list[str]:
        """What the user should know of the checks."""
        notes = [
            f"torch's kernels run {self._jobs[need].label}, as its code failed its check: {each.reason}"
            for need, each in self._rejected.values()
        ]
        notes += [
            f"{self._jobs[need].label} has safer and slower code, as the first failed: {built.check.safer}"
            for need, built in self._built.items()
            if built.check.safer
        ]
        if any(built.check.how != RUN for built in self._built.values()):
            notes.append(
                "the builder could not run every artifact: check them with aotc verify --against-eager "
                "on the target's hardware"
            )
        return notes

    def _stored(self, kernel: TritonKernel | CppKernel) -> StoredKernel:
        file = self._built[Need(kernel.name)].file
        return StoredKernel(file, kernel.convention, kernel.page_size, isinstance(kernel, CppKernel))

    def _artifacts(self, name: str, piece: Piece) -> tuple[Artifact, ...]:
        needs = [need for need in self._built if need.name == name]
        artifacts = []
        for need in sorted(needs, key=lambda need: (-len(need.sizes), need.most or math.inf)):
            built = self._built[need]
            limits = [("le", size, need.most) for size in piece.batch if need.most]
            artifacts.append(Artifact(built.file, dict(need.sizes), (*built.guards, *limits), built.widens))
        return tuple(artifacts)

    def _with_rejections(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """torch's kernels may wait for the GPU, so a piece that they run stays out of CUDA graphs."""
        changed: list[Step] = []
        for step in steps:
            if isinstance(step, Branch):
                step = Branch(step.condition, *map(self._with_rejections, (step.then, step.otherwise)))
            elif isinstance(step, Call) and step.piece in self._lost:
                step = replace(step, replayable=False)
            changed.append(step)
        return tuple(changed)


def _token_counts(program: Program, piece: Piece, target: Target) -> Sequence[int | None]:
    """The tokens that each dynamic artifact of `piece` is for. The last serves any number."""
    if target.device != "cuda" or not piece.batch:
        return (None,)
    weights = filter(None, map(packed_weight, piece.steps))
    if any("cuda" in find_format(weight.format).kernels for weight in weights):
        return TOKEN_COUNTS
    has_halves = any(tensor.dtype in ("float16", "bfloat16") for tensor in piece.inputs.values())
    has_linears = has_halves and any(step.op == "aten.linear.default" for step in piece.steps)
    is_decoder = isinstance(program.spec, BackboneSpec)
    return (STRIP_TOKENS, None) if is_decoder and has_linears and has_strips(target) else (None,)


def _unsettled_pieces(program: Program) -> Iterator[str]:
    """Those that are no decoder's, or in which some call gives a linear layer a weight not made at load."""
    loaded = {*program.weights, *[name for step in program.setup for name in writes(step)]}
    for call in calls_of(program):
        piece = program.pieces[call.piece]
        inputs = {Ref(name) for name, given in zip(piece.inputs, call.args, strict=False) if given in loaded}
        weights = [each for step in piece.steps if step.op in LINEARS for each in leaves(step.args[1])]
        if not (isinstance(program.spec, BackboneSpec) and inputs.issuperset(weights)):
            yield call.piece


def _calls(variant: Variant) -> Iterator[Call]:
    return (step for step in walk(variant.steps) if isinstance(step, Call))


def _admits(variant: Variant, size: int) -> bool:
    return _allows(variant.guards, dict.fromkeys(variant.batch, size))


def _allows(guards: Sequence[Expr], sizes: Mapping[str, int]) -> bool:
    """Whether each guard that is about these symbols alone holds."""
    return meets(sizes, [guard for guard in guards if sizes.keys() >= set(symbols(guard))])
