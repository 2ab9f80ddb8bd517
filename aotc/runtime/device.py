"""What the runtime needs of the CPU or a GPU: memory, copies that do not wait, and graph capture."""

import gc
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import numpy as np
import torch

from aotc.compat.private_torch import is_on_default_stream
from aotc.platform import cgroups, host
from aotc.runtime.locks import Depth, new_lock


class Device(ABC):
    """Where a model runs. The limits are the most sequences, tokens and image patches of one step."""

    max_sequences: int
    step_tokens: int
    step_patches: int
    can_capture: bool

    def __init__(self, device: torch.device) -> None:
        self.torch = device

    @abstractmethod
    def free_bytes(self) -> int:
        """All the memory that new tensors could take."""

    @abstractmethod
    def spare_bytes(self) -> int:
        """What a KV store takes by default."""

    @abstractmethod
    def selected(self) -> AbstractContextManager[object]:
        """Makes this the calling thread's device."""

    @abstractmethod
    def in_order(self) -> AbstractContextManager[object]:
        """Orders the work done inside after that of earlier uses, from whichever thread."""

    @abstractmethod
    def stage(self, array: np.ndarray) -> torch.Tensor:
        """`array` as a host tensor that the device can read without blocking the host."""

    @abstractmethod
    def read(self, tensor: torch.Tensor) -> Callable[[], list[int]]:
        """Starts to read `tensor` as it is now. The result waits for the values."""

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """`array` on the device."""
        return self.stage(array).to(self.torch, non_blocking=True)

    def write(self, target: torch.Tensor, array: np.ndarray) -> None:
        """Copies `array` into `target`."""
        target.copy_(self.stage(array), non_blocking=True)

    @abstractmethod
    def finish(self) -> None:
        """Waits for the work that the calling thread has launched."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Runs `step` once, records it, and returns what replays it."""
        raise NotImplementedError("only a GPU captures graphs")

    @abstractmethod
    def release_graphs(self) -> None:
        """Destroys every graph that was captured here, once its work is done. None can be replayed after."""

    @abstractmethod
    def return_unused(self) -> None:
        """Returns the memory that torch keeps for later tensors to the driver."""


class Cpu(Device):
    """The host, where work is done by the time that a call returns."""

    max_sequences = 64
    step_tokens = 512
    step_patches = 4096
    can_capture = False

    def free_bytes(self) -> int:
        return min(host.memory(), cgroups.memory_left() or host.memory())

    def spare_bytes(self) -> int:
        # Only the pages in use are ever touched.
        return host.memory() // 4

    def selected(self) -> AbstractContextManager[object]:
        return nullcontext()

    def in_order(self) -> AbstractContextManager[object]:
        return nullcontext()

    def stage(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    def read(self, tensor: torch.Tensor) -> Callable[[], list[int]]:
        values = tensor.tolist()
        return lambda: values

    def finish(self) -> None:
        pass

    def release_graphs(self) -> None:
        pass

    def return_unused(self) -> None:
        pass


class Gpu(Device):
    """A CUDA device. Only `finish` and `read`'s result wait for it. It captures steps of this `dtype`."""

    max_sequences = 512
    step_tokens = 4096
    step_patches = 65536
    can_capture = True

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._dtype, self._stream = dtype, torch.cuda.default_stream(self.torch)
        self._first_graph: torch.cuda.CUDAGraph | None = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._capturing = _capture_lock()

    def free_bytes(self) -> int:
        free, _ = torch.cuda.mem_get_info(self.torch)
        return free + torch.cuda.memory_reserved(self.torch) - torch.cuda.memory_allocated(self.torch)

    def spare_bytes(self) -> int:
        # The rest is for activations, graphs and other models.
        return int(0.6 * self.free_bytes())

    def selected(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.torch)

    def on_default_stream(self) -> bool:
        """Whether this thread's work goes to the default stream."""
        return is_on_default_stream(self.torch)

    def in_order(self) -> AbstractContextManager[object]:
        # Most threads are there already, and to enter torch's contexts takes as long as to plan a step.
        is_there = torch.cuda.current_device() == self.torch.index and self.on_default_stream()
        return nullcontext() if is_there else self._moved_to_default_stream()

    @contextmanager
    def _moved_to_default_stream(self) -> Iterator[None]:
        with self.selected(), torch.cuda.stream(self._stream):
            yield

    def stage(self, array: np.ndarray) -> torch.Tensor:
        # torch does not reuse a pinned block until the copies from it are done.
        return torch.from_numpy(array).pin_memory()

    def read(self, tensor: torch.Tensor) -> Callable[[], list[int]]:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        pinned.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self.torch).record_event()

        def wait() -> list[int]:
            copied.synchronize()
            return pinned.tolist()

        return wait

    def finish(self) -> None:
        torch.cuda.current_stream(self.torch).synchronize()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        self._graphs.add(graph)
        # A pool lives only as long as a graph that uses it, so the first one is kept.
        pool = None if self._first_graph is None else self._first_graph.pool()
        with self._capturing, _side_stream(self.torch):
            _make_workspaces(self.torch, self._dtype)
            # Loading kernels cannot be captured.
            step()
            # Not `torch.cuda.graph`, which empties the allocator's cache each time.
            with _collector_paused():
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        if self._first_graph is None:
            self._first_graph = graph
        return graph.replay

    def release_graphs(self) -> None:
        self._stream.synchronize()
        # A capture on another thread must not see a graph freed.
        with self._capturing, self.selected():
            for graph in list(self._graphs):
                graph.reset()
        self._first_graph = None

    def return_unused(self) -> None:
        # This could void a capture on another thread.
        with self._capturing:
            torch.cuda.empty_cache()


def fit_threads() -> None:
    """Lowers torch's threads to a container's CPU quota, unless the environment sets their number.

    torch counts the host's cores. That many threads use up the quota at once, and then all of them wait.
    """
    if cgroups.cpu_quota() and not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        torch.set_num_threads(min(torch.get_num_threads(), host.cores()))


def open_device(device: torch.device, dtype: torch.dtype = torch.float32) -> Device:
    """The object that serves `device`. `dtype` is that of the steps that it will capture, if any."""
    return Gpu(device, dtype) if device.type == "cuda" else Cpu(device)


@cache
def _capture_lock() -> "threading.RLock":
    """torch allows one capture at a time in a process."""
    return new_lock(Depth.CAPTURE)


@cache
def _capture_stream(device: torch.device) -> "torch.cuda.Stream":
    # One for the process, because cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream(device)


@cache
def _workspace_pool(device: torch.device) -> "torch.cuda.MemPool":
    with torch.cuda.device(device):
        return torch.cuda.MemPool()


def _make_workspaces(device: torch.device, dtype: torch.dtype) -> None:
    """Has cuBLAS take its scratch memory for this thread and stream from a pool that nothing else uses.

    A graph holds the address. torch.compile's own graphs free all such memory, which would otherwise go to
    some tensor or back to the driver.
    """
    # cuBLAS takes 0.1 s to load a dtype that the model does not use. A module's may be one that it lacks.
    dtype = dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32
    with torch.cuda.use_mem_pool(_workspace_pool(device), device.index):
        square = torch.empty(16, 16, dtype=dtype, device=device)
        # With a bias, it is cuBLASLt's.
        torch.addmm(square[0], square, torch.mm(square, square))


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """Leaves the default stream, which cannot be captured, and keeps the order of work."""
    main, side = torch.cuda.current_stream(device), _capture_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Holds off the cycle collector: freeing some other graph during a capture would void it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
