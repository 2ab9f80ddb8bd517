"""Copies a LoRA adapter into a bundle's LoRA slots. No tensor moves, so CUDA graphs stay valid."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from aotc.errors import Error, UsageError
from aotc.ir.specs.adapters import Adaptable, LoraSlot
from aotc.ir.specs.programs import BackboneSpec
from aotc.runtime.execute.executor import Executor
from aotc.runtime.weights.peft_files import Adapter, read_adapter
from aotc.runtime.weights.reading import whole_values

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank

_PROGRAM = "backbone"


def load_adapter(rank: "Rank", executor: Executor, folder: str | os.PathLike[str]) -> None:
    """Puts the adapter that peft saved in `folder` in place of the current one, unless a rank refuses it."""
    most = rank.manifest.recipe.lora_rank
    if not most:
        raise UsageError(
            "this bundle was built with no room for a LoRA adapter",
            "build it with --lora-rank R, where R is the highest rank of your adapters",
        )

    def prepare() -> list[tuple[torch.Tensor, torch.Tensor]]:
        program = rank.program(_PROGRAM)
        modules = {each.module: each for each in program.spec_as(BackboneSpec).lora_modules}
        has_experts = any(".experts." in weight.name for weight in program.weights.values())
        adapter = read_adapter(folder, modules, most, has_experts)
        _check_base_weights(rank, adapter, modules)
        slots = [slot for slot in _slots(rank) if slot.module in adapter.factors]
        return [copy for slot in slots for copy in _copies(executor, adapter, slot, modules[slot.module])]

    _fill(rank, executor, rank.group.together(prepare) if rank.group else prepare())


def unload_adapter(rank: "Rank", executor: Executor) -> None:
    """Goes back to the base model."""
    _fill(rank, executor, [])


def _slots(rank: "Rank") -> tuple[LoraSlot, ...]:
    return rank.program(_PROGRAM).spec_as(BackboneSpec).lora_slots


def _copies(
    executor: Executor, adapter: Adapter, slot: LoraSlot, module: Adaptable
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each place in this rank's tensors, and what goes there."""
    a, b = adapter.factors[slot.module]
    a, b = a[:, slice(*slot.inputs)], b[slice(*slot.outputs)]
    down, up = executor.weights[slot.down].detach(), executor.weights[slot.up].detach()
    used = slice(slot.offset, slot.offset + len(a))
    copies = [((down.T if module.embedding else down)[used], a), (up[slot.row : slot.row + len(b), used], b)]
    if not all(values.to(down.dtype).isfinite().all() for _, values in copies):
        raise Error(
            f"the adapter in {adapter.folder} has values for {slot.module} that are NaN or too large",
            "check that its training did not diverge",
        )
    return copies


def _check_base_weights(rank: "Rank", adapter: Adapter, modules: dict[str, Adaptable]) -> None:
    """peft saves the embedding or head beside its factors, and loads it back. It must equal the model's."""
    for module, saved in adapter.base_weights.items():
        weights = rank.program(_PROGRAM).weights.values()
        weight = next((weight for weight in weights if weight.name == modules[module].weight), None)
        if weight is None:
            continue
        current = whole_values(rank.reader(_PROGRAM), replace(weight, slices=()), torch.device("cpu"))
        coarser = min(current.dtype, saved.dtype, key=lambda dtype: dtype.itemsize)
        if not torch.equal(current.to(coarser), saved.to(coarser)):
            raise Error(
                f"the adapter in {adapter.folder} replaces the weight of {module}, which aotc cannot do",
                "merge it into the model with peft's merge_and_unload, and load that",
            )


def _fill(rank: "Rank", executor: Executor, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    _wait(rank.device)
    with torch.inference_mode():
        for name in {name for slot in _slots(rank) for name in (slot.down, slot.up)}:
            executor.weights[name].zero_()
        for place, values in copies:
            place.copy_(values)
    _wait(rank.device)


def _wait(device: torch.device) -> None:
    # Steps may have been launched on any stream, and the next may be.
    if device.type == "cuda":
        torch.cuda.synchronize(device)
