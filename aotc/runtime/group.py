"""The ranks that run one bundle together, and the collectives between them."""

import atexit
import contextlib
import datetime
import json
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from aotc import errors
from aotc.errors import Error
from aotc.ops.dispatch import find_dtype
from aotc.runtime.device import Device

T = TypeVar("T")
# A rank that dies closes its sockets, which the others see at once. This bounds the wait for one that hangs.
_TIMEOUT = datetime.timedelta(minutes=10)


class _Failure(NamedTuple):
    """An exception as ranks exchange it. `kind` is the name of its class if that is one of aotc's."""

    kind: str
    message: str
    hint: str | None


class _World:
    """torch's default group, which the models of a process share. It is aotc's to end if aotc started it."""

    def __init__(self) -> None:
        self.groups: weakref.WeakSet[Group] = weakref.WeakSet()
        self._pid = os.getpid()
        self._started: dist.ProcessGroup | None = None
        self._rendezvous: tuple[dist.Store, int, int] | None = None
        self._starts = 0
        # Only `leave` counts down: ranks may collect a dropped model at different times.
        self._members = 0
        atexit.register(self._at_exit)

    def join(self, group: "Group") -> None:
        if not dist.is_initialized():
            self._rendezvous = self._rendezvous or next(dist.rendezvous("env://", timeout=_TIMEOUT))
            store, rank, size = self._rendezvous
            # The store still has the addresses of any earlier world, so each gets keys of its own.
            self._starts += 1
            store = dist.PrefixStore(f"aotc/world/{self._starts}", store)
            dist.init_process_group("gloo", timeout=_TIMEOUT, store=store, rank=rank, world_size=size)
            self._started = dist.group.WORLD
        self.groups.add(group)
        self._members += 1

    def leave(self) -> None:
        self._members -= 1
        if not self._members:
            self._end()

    def _end(self) -> None:
        started, self._started = self._started, None
        if started is not None and started is dist.group.WORLD:
            dist.destroy_process_group()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            for group in list(self.groups):
                group.release_graphs()
            self._end()


@cache
def _world(pid: int) -> _World:
    return _World()


class Group:
    """Every rank of the world. Agreements go over gloo; tensors go over NCCL where each rank has a GPU."""

    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self._pid = os.getpid()
        self._graph_holders: list[Device] = []
        with self._reporting():
            _world(self._pid).join(self)
            # Never the default group, which other code may hold on to.
            control = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self._groups = dict.fromkeys(("control", "tensors", "stage"), control)
        # NCCL's groups stay when a model is only dropped: ending one may wait for the other ranks.
        weakref.finalize(self, _release, self._groups, self._pid, ("gloo",))
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.capturable = False

    def captured_on(self, device: Device) -> None:
        """Notes that the graphs of `device` hold this group's collectives."""
        self._graph_holders.append(device)

    def release_graphs(self) -> None:
        """Destroys those graphs. NCCL waits for ever to end a group whose collectives a graph holds."""
        while self._graph_holders:
            self._graph_holders.pop().release_graphs()

    def leave(self) -> None:
        """Ends this model's groups, and the default one if aotc started it and no other model is in it."""
        if self._groups and os.getpid() == self._pid:
            self.release_graphs()
            _release(self._groups, self._pid, ("gloo", "nccl"))
            _world(self._pid).leave()

    def use_device(self, device: torch.device) -> None:
        """Switches to NCCL, unless ranks are on the CPU or share a card, which NCCL refuses."""
        card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        cards = self.exchange(card)
        if None not in cards and len(set(cards)) == self.size:
            self._groups["tensors"] = self._groups["stage"] = dist.new_group(backend="nccl", timeout=_TIMEOUT)
            self.capturable = True
            # The first collective makes the communicator, which cannot happen inside a CUDA graph.
            self.all_reduce(torch.zeros(1, device=device))

    def form_stages(self, size: int) -> None:
        """Keeps `all_reduce` and `all_gather` within each pipeline stage, which is `size` ranks in a row."""
        if size == dist.get_world_size(self._groups["stage"]):
            return
        backend = dist.get_backend(self._groups["tensors"])
        with self._reporting():
            self._groups["stage"], _ = dist.new_subgroups(size, timeout=_TIMEOUT, backend=backend)

    def exchange(self, value: T) -> list[T]:
        """Every rank's `value`, which must be JSON data."""
        data = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)
        sizes = self._gather(torch.tensor([len(data)]), self._groups["control"])
        padded = torch.nn.functional.pad(data, (0, int(max(sizes)) - len(data)), value=ord(" "))
        return [json.loads(bytes(part.tolist())) for part in self._gather(padded, self._groups["control"])]

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work`. If it fails on any rank, every rank raises that cause."""
        try:
            result = work()
        except Exception as error:
            if isinstance(error, Error):
                ours = _Failure(type(error).__name__, error.message, error.hint)
            else:
                ours = _Failure("", f"{type(error).__name__}: {error}", getattr(error, "hint", None))
            with contextlib.suppress(Error):
                self.exchange(ours)
            raise
        failures: list[_Failure | None] = self.exchange(None)
        for rank, failure in enumerate(failures):
            if failure:
                kind, message, hint = failure
                raise getattr(errors, kind, Error)(f"rank {rank} failed: {message}", hint)
        return result

    def broadcast_int(self, value: int) -> int:
        """Rank 0's `value`."""
        return self.exchange(value)[0]

    def min_int(self, value: int) -> int:
        """The least of the ranks' values."""
        return min(self.exchange(value))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum of the ranks' tensors, written over this one."""
        with self._reporting():
            dist.all_reduce(tensor, group=self._groups["stage"])
        return tensor

    def all_gather(self, tensor: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        """The ranks' tensors, joined along their last dimension, in which they have these sizes."""
        padded = torch.nn.functional.pad(tensor, (0, max(sizes) - tensor.shape[-1]))
        parts = self._gather(padded, self._groups["stage"])
        return torch.cat([part[..., :size] for part, size in zip(parts, sizes, strict=True)], -1)

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        """Hands `tensor` to a rank that calls `receive`."""
        with self._reporting():
            dist.send(
                tensor.to(self._carrier(tensor.device)).contiguous(), rank, group=self._groups["tensors"]
            )

    def receive(self, device: torch.device, shape: Sequence[int], dtype: str, rank: int) -> torch.Tensor:
        """The next tensor that `rank` sends."""
        tensor = torch.empty(shape, dtype=find_dtype(dtype), device=self._carrier(device))
        with self._reporting():
            dist.recv(tensor, rank, group=self._groups["tensors"])
        return tensor.to(device)

    def _carrier(self, device: torch.device) -> torch.device:
        # gloo sends and receives only the host's memory.
        return device if self.capturable else torch.device("cpu")

    def _gather(self, tensor: torch.Tensor, group: dist.ProcessGroup) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        with self._reporting():
            dist.all_gather(parts, tensor, group=group)
        return parts

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise Error(
                f"this process is a fork of rank {self.rank}, and a fork cannot reach the other ranks",
                "call the model in the process that loaded it",
            )
        try:
            yield
        except (RuntimeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise Error(
                f"rank {self.rank} cannot reach the other ranks: {cause}",
                "look in the output of the rank that stopped first",
            ) from error


def _release(groups: dict[str, dist.ProcessGroup], owner: int, backends: Sequence[str]) -> None:
    """Ends gloo's threads, when the model is closed or dropped, or before the interpreter stops.

    One of them may still have to free a collective's tensors, and if it asks for the GIL while the
    interpreter stops, the process aborts. They end only with the last reference to their group.
    """
    if os.getpid() != owner:  # a forked child has none of the threads
        return
    for group in set(groups.values()):
        with contextlib.suppress(ValueError):  # the caller has destroyed every group
            if dist.get_backend(group) in backends:
                dist.destroy_process_group(group)
    groups.clear()
