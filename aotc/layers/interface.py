"""Defines `StatefulLayer`: all that the compiler and the runtime know of a layer that remembers tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import torch

from aotc.ir.plan import Cut
from aotc.layers.kernels import BundleKernels, CppKernel, TritonKernel
from aotc.layers.layout import Layout
from aotc.layers.memory import Footprint, LayerStore
from aotc.layers.splits import Parts, Split

Spec = TypeVar("Spec")
# Runs every cut of one kind in one step. It takes the operator's arguments and then the cut's number, and
# returns a contiguous tensor.
RunCut: TypeAlias = Callable[..., torch.Tensor]
Functions: TypeAlias = Mapping[str, Callable[..., object]]


@dataclass(frozen=True)
class Backend:
    """How the cuts of one kind run in a loaded model. Each function binds them to one step's batch.

    `bind` serves any step. The other two are given only tensors on the device and must never wait for it, so
    that a CUDA graph can capture the step; where one is `None`, such steps are not captured. `bind_decode`
    takes the slot and the position of one new token of each sequence. `bind_prefill` takes the
    `prefill_tiles` of a step of prompts.
    """

    bind: Callable[[Layout], RunCut]
    bind_decode: Callable[[LayerStore, torch.Tensor, torch.Tensor], RunCut] | None = None
    bind_prefill: Callable[[LayerStore, torch.Tensor], RunCut] | None = None
    page_size: int = 0  # the tokens in a page, if its kernels were compiled for one size
    needs_store: bool = True  # false if it can continue a sequence from memory that the caller keeps
    footprints: Sequence[Footprint] | None = None  # what its cuts keep, if not what the layer says


@dataclass(frozen=True)
class BackendOptions:
    """What a layer chooses its backend from: the bundle's kernels, and the options of `aotc.load`."""

    kernels: BundleKernels
    attention: str | Callable[..., torch.Tensor]


class StatefulLayer(ABC, Generic[Spec]):
    """One kind of layer whose result for a token depends on the earlier tokens of its sequence.

    Its core is one operator on a flat batch, which a trace records as one call and which stays a cut. Where a
    method takes `*args`, they are that operator's arguments; during a build, the tensors among them are
    zeros of the right shape and dtype. An instance holds nothing.
    """

    # The operator's arguments, as torch's schemas spell them. The first `token_inputs` have a row for each
    # token, and the others are weights or constants.
    arguments: ClassVar[str]
    token_inputs: ClassVar[int] = 1
    # The places of weights that every backend also takes in 16 bits. Where the bundle has `cpu_kernels`, a
    # load leaves those as the checkpoint has them.
    widened_arguments: ClassVar[tuple[int, ...]] = ()
    # A frozen dataclass of numbers, strings and tuples that describes one cut on one rank. Bundles store it.
    spec_type: type[Spec]
    # Why the plan says that the operator is a cut.
    cut: ClassVar[Cut] = Cut("keeps a state for each sequence")

    def result(self, *args: Any) -> torch.Tensor:
        """An empty tensor with the shape and dtype of the operator's result."""
        first: torch.Tensor = args[0]
        return first.new_empty(first.shape)

    def functions(self) -> Functions:
        """For each function of transformers' modelling files, by name, one that calls the operator."""
        return {}

    def forwards(self) -> Functions:
        """For each module class, by name, a `forward` that replaces its own and calls the operator.

        This is for a model that has no function to replace, such as one with remote code.
        """
        return {}

    def register_functions(self) -> dict[str, str]:
        """Offers transformers any functions that call the operator, and gives the options that pick them.

        The options are passed to the model's constructor.
        """
        return {}

    def survey(self, run: Callable[[], None], context_length: int) -> Sequence[Spec] | None:
        """A spec for each call in one forward pass of the whole model, if the arguments do not tell it all.

        `run` makes that pass, without weights.
        """
        return None

    @abstractmethod
    def spec(self, surveyed: Spec | None, *args: Any) -> Spec:
        """Describes one cut, given one rank's part of its arguments and what the survey found for it."""

    def partitions(self, ranks: int, *args: Any) -> Sequence[Parts]:
        """Ways to divide the result between ranks, which are tried when equal parts cannot be split."""
        return ()

    def split(self, dim: int, parts: Parts, *args: Any) -> Sequence[Split | None] | None:
        """What a rank needs of each argument to compute its part of the dimension `dim` of the result.

        An entry is `None` for an argument that it needs whole. If the answer is `None`, every rank runs the
        whole layer.
        """
        return None

    @abstractmethod
    def footprint(self, spec: Spec) -> Footprint:
        """What one cut keeps for each token and for each sequence."""

    def shares_prefixes(self, spec: Spec) -> bool:
        """Whether a sequence may take over the pages of another that starts with the same tokens.

        The pages must then hold all that the cut remembers, and nothing that depends on later tokens. The two
        may be in one step, so the cut must store every new row before any row of a prompt reads the store.
        """
        return self.footprint(spec).per_sequence is None

    def gap_objection(self, spec: Spec) -> str | None:
        """What to call this layer in an error, if a masked token inside a sequence changes its results.

        That is taken for granted of a layer with a state.
        """
        return None

    def gpu_kernels(self, specs: Sequence[Spec]) -> Sequence[TritonKernel]:
        """What a build for a GPU compiles for one rank's cuts."""
        return ()

    def cpu_kernels(self, specs: Sequence[Spec]) -> Sequence[CppKernel]:
        """What a build for an x86 CPU compiles for one rank's cuts."""
        return ()

    @abstractmethod
    def backend(self, specs: Sequence[Spec], options: BackendOptions) -> Backend:
        """What runs one rank's cuts, which are numbered as `specs` is."""
