"""One rank of a loaded bundle: its programs, artifacts, weights and collectives."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch

from aotc.bundle.errors import CorruptArtifact
from aotc.bundle.manifest import REPAIR, Manifest, program_files, rank_programs, read_program
from aotc.bundle.plan import Program
from aotc.bundle.source import ModelFiles
from aotc.ops.library import ALL_GATHER, ALL_REDUCE
from aotc.runtime.artifacts import HeldArtifact, Runner
from aotc.runtime.checkpoint import Checkpoint
from aotc.runtime.executor import Executor
from aotc.runtime.group import Group
from aotc.runtime.stats import Stats
from aotc.runtime.weights import checkpoint_reader, load_weights, random_reader
from cache_store import Store, StoreError


class Rank:
    """Checks every file that this rank needs, before any code is loaded, and makes executors of its programs.

    `checkpoint` gives the weights, or `None` for random ones. It is asked afresh for each program, so that
    no file stays mapped longer than its tensors are in use.
    """

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        device: torch.device,
        checkpoint: Callable[[], Checkpoint | None],
        files: ModelFiles | None = None,
        group: Group | None = None,
    ) -> None:
        self.manifest, self.device, self.files, self.group = manifest, device, files, group
        self.stats = Stats()
        self._checkpoint = checkpoint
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
            with store.open_file(self.manifest.stored, file) as opened:
                path = (store.root / file).absolute()
                self._artifacts[file] = HeldArtifact(path, os.dup(opened.fileno()), self.device)

    def program(self, name: str) -> Program:
        """The plan of one of this rank's programs."""
        return self._programs[name]

    def constants(self, name: str) -> dict[str, torch.Tensor]:
        """The tensors that the bundle itself holds for a program."""
        return self._constants[self._programs[name].constants]

    def artifact(self, file: str) -> Runner:
        """The code in one of the bundle's files, opened on first use."""
        return self._artifacts[file].open()

    def open_all(self) -> None:
        """Opens every artifact now."""
        for artifact in self._artifacts.values():
            artifact.open()

    def executor(self, name: str, ops: Mapping[str, Callable[..., Any]]) -> Executor:
        """Reads a program's weights and resolves its steps. `ops` implements its cuts, by operator name."""
        program, group = self._programs[name], self.group

        def load() -> dict[str, Any]:
            checkpoint, constants = self._checkpoint(), self.constants(name)
            read = (
                checkpoint_reader(checkpoint, constants)
                if checkpoint
                else random_reader(self.device, constants)
            )
            with torch.no_grad():
                return load_weights(program, read, self.device, ops)

        weights = group.together(load) if group else load()
        collectives = {ALL_REDUCE: group.all_reduce, ALL_GATHER: group.all_gather} if group else {}
        return Executor(program, weights, self.device, self.artifact, {**collectives, **ops}, self.stats)
