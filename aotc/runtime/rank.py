"""One rank of a loaded bundle: its programs, artifacts, weights and collectives."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import safetensors.torch
import torch

from aotc.cache.manifest import REPAIR, Manifest, program_files, rank_programs, read_program
from aotc.errors import CorruptArtifact
from aotc.hf.files import ModelFiles
from aotc.ir.plan import Op, Program, walk
from aotc.layers.experts import define_experts
from aotc.ops.dispatch import find_op
from aotc.ops.library import ALL_GATHER, ALL_REDUCE, RECEIVE, SEND
from aotc.quant.operators import define_quantized
from aotc.runtime.device import Gpu, fit_threads
from aotc.runtime.execute.artifacts import ArtifactCall, HeldArtifact
from aotc.runtime.execute.executor import Executor, Setting
from aotc.runtime.execute.replay import Replayer
from aotc.runtime.group import Group
from aotc.runtime.stats import Stats
from aotc.runtime.weights.checkpoint import Checkpoint
from aotc.runtime.weights.huge_pages import HugePages
from aotc.runtime.weights.mapped import MappedExecutor
from aotc.runtime.weights.reading import Reader, checkpoint_reader, load_weights, random_reader
from cache_store import Store, StoreError


class Rank:
    """Checks every file that this rank needs, before any code is loaded, and makes executors of its programs.

    `checkpoint` gives the weights, or `None` for random ones. It is asked afresh for each program, so that
    no file stays mapped longer than its tensors are in use. Once an executor is made, `borrows_weights`
    says whether it may be running on the caller's tensors.
    """

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        device: torch.device,
        checkpoint: Callable[[], Checkpoint | None],
        files: ModelFiles | None = None,
        group: Group | None = None,
        stats: Stats | None = None,
    ) -> None:
        self.manifest, self.device, self.files, self.group = manifest, device, files, group
        self.dtype: torch.dtype = getattr(torch, manifest.recipe.dtype)
        self.stats = stats or Stats()
        self.checkpoint = checkpoint
        self.borrows_weights = self._may_map_weights = False
        fit_threads()
        define_quantized()
        define_experts()
        number = group.rank if group else 0
        self._programs = {
            n: read_program(store, manifest, number, n) for n in rank_programs(manifest, number)
        }
        self._artifacts: dict[str, HeldArtifact] = {}
        self._constants: dict[str | None, dict[str, torch.Tensor]] = {None: {}}
        try:
            for program in self._programs.values():
                for file in program_files(program):
                    self._hold(store, file, file == program.constants)
        except StoreError as error:
            raise CorruptArtifact(error.message, error.hint or REPAIR) from error

    def _hold(self, store: Store, file: str, is_constants: bool) -> None:
        if is_constants:
            self._constants[file] = safetensors.torch.load(store.read_file(self.manifest.stored, file))
        elif file not in self._artifacts:
            code = store.read_file(self.manifest.stored, file)
            self._artifacts[file] = HeldArtifact(store.root / file, code, self.device)

    @property
    def capturable(self) -> bool:
        """Whether this rank's steps may be captured in a CUDA graph. Those of a pipeline are not."""
        return self.group is None or (self.group.capturable and self.manifest.recipe.pp == 1)

    def program(self, name: str) -> Program:
        """The plan of one of this rank's programs."""
        return self._programs[name]

    def constants(self, name: str) -> dict[str, torch.Tensor]:
        """The tensors that the bundle itself holds for a program."""
        return self._constants[self._programs[name].constants]

    def artifact(self, file: str) -> ArtifactCall:
        """The code in one of the bundle's files, opened on first use."""
        return self._artifacts[file].function()

    def library(self, file: str) -> ctypes.CDLL:
        """The C functions in one of the bundle's files."""
        return self._artifacts[file].library()

    def open_all(self) -> None:
        """Opens every artifact now."""
        libraries = {k.file for p in self._programs.values() for k in p.kernels.values() if k.is_library}
        for file, artifact in self._artifacts.items():
            if file in libraries:
                artifact.library()
            else:
                artifact.function()

    def reader(self, name: str) -> Reader:
        """Reads a program's weights as the checkpoint holds them."""
        checkpoint, constants = self.checkpoint(), self.constants(name)
        self.borrows_weights = checkpoint is not None and checkpoint.borrowed
        self._may_map_weights = checkpoint is not None and self.device.type == "cpu"
        return (
            checkpoint_reader(checkpoint, constants) if checkpoint else random_reader(self.device, constants)
        )

    def executor(self, name: str, ops: Mapping[str, Callable[..., object]], replay: bool = False) -> Executor:
        """Reads a program's weights and resolves its steps. `ops` implements its cuts, by operator name.

        With `replay`, the executor captures CUDA graphs itself.
        """
        program, group = self._programs[name], self.group

        def load() -> dict[str, torch.Tensor]:
            with torch.no_grad():
                return load_weights(program, self.reader(name), self.device, ops)

        weights = group.together(load) if group else load()
        return self.bind(name, weights, ops, replay)

    def bind(
        self,
        name: str,
        weights: dict[str, torch.Tensor],
        ops: Mapping[str, Callable[..., object]],
        replay: bool,
    ) -> Executor:
        """Resolves a program's steps, on weights that are ready."""
        recipe = self.manifest.recipe
        setting = Setting(
            self.device, self.artifact, self.stats, recipe.batch_sizes if recipe.level > 1 else ()
        )
        replayer = self._replayer if replay and recipe.level > 1 and self.device.type == "cuda" else None
        kind = MappedExecutor if self._may_map_weights else Executor
        return kind(self._programs[name], weights, {**self._collectives, **ops}, setting, replayer)

    def huge_pages(self, executor: Executor) -> HugePages:
        """What moves the executor's weights. Those of a state dict stay, or they would be held twice."""
        movable = self.device.type == "cpu" and not self.borrows_weights
        check = executor.mapped.check if isinstance(executor, MappedExecutor) else None
        return HugePages(executor.weights, executor.weights if movable else (), check)

    def check_operators(self, name: str) -> None:
        """Raises if a program calls a custom op that this process has not registered."""
        for variant in self._programs[name].variants:
            for step in walk(variant.steps):
                if isinstance(step, Op) and not step.op.startswith("aotc."):
                    find_op(step.op)

    @cached_property
    def _collectives(self) -> dict[str, Callable[..., object]]:
        group = self.group
        if group is None:
            return {}
        group.form_stages(self.manifest.recipe.tp)
        return {
            ALL_REDUCE: group.all_reduce,
            ALL_GATHER: group.all_gather,
            SEND: group.send,
            RECEIVE: partial(group.receive, self.device),
        }

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(Gpu(self.device, self.dtype), self.stats)
