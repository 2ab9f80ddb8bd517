"""Gives the verdict on one artifact, by running it on this machine."""

import contextlib
import ctypes
import pkgutil
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from aotc.cache.checks import NOT_CHECKED, RUN
from aotc.compiler.backend.jobs import CheckRequest, as_expr, kernel_spec, read_piece
from aotc.compiler.check.repeated import BLOCK
from aotc.compiler.check.trials import Candidate, NoValidInputs, Wrong, check_piece
from aotc.layers.experts import define_experts
from aotc.platform.executable import in_memory
from aotc.quant.operators import define_quantized
from aotc.runtime.execute.artifacts import ArtifactCall, open_artifact, open_library

_THREADS = 3  # so that parallel loops are split, and unevenly


class Checker:
    """Changes torch's settings, so a process can have only one."""

    def __init__(self, device: str) -> None:
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._fence: ctypes.CDLL | None = None
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.set_grad_enabled(False)
        # With TF32, two right convolutions differ by more than float32 is allowed to.
        torch.backends.cudnn.allow_tf32 = False
        define_quantized()
        define_experts()

    def verdict(self, request: CheckRequest) -> dict[str, str]:
        """`wrong` says how the artifact in `request` failed. Otherwise `how` says how it was checked."""
        if (fence := request.get("fence")) and self._fence is None:
            with in_memory(Path(fence).read_bytes()) as path:
                self._fence = open_library(path, self._device)
        try:
            self._check(request)
        except (Wrong, NoValidInputs) as error:
            return {"wrong": str(error)}
        except torch.OutOfMemoryError:
            return {"how": NOT_CHECKED, "why": "the GPU had too little free memory"}
        return {"how": RUN}

    def _check(self, request: CheckRequest) -> None:
        job = request["job"]
        with in_memory(Path(request["file"]).read_bytes()) as path:
            if "library" in job:
                pkgutil.resolve_name(job["check"])(open_library(path, self._device))
                return
            code = _raising_wrong(open_artifact(path, self._device))
        if "kernel" in job:
            pkgutil.resolve_name(job["check"])(kernel_spec(job), code, self._device)
            return

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            with self._fenced():
                # A large weight is read-only already, and would take its whole size to copy.
                given = [tensor if tensor.numel() > BLOCK else tensor.clone() for tensor in tensors]
                if self._device.type == "cuda":
                    torch.cuda.synchronize()  # a decoder's code takes its weights to be written already
                results = code(list(given))
            _check_calling_convention(tensors, given, results)
            return results

        guards = [as_expr(guard) for guard in request["guards"]]
        piece = read_piece(job)
        check_piece(Candidate(piece, job["sizes"], guards, request["widens"], run), self._device)

    @contextlib.contextmanager
    def _fenced(self) -> Iterator[None]:
        """Has torch take its CPU memory from `cpu/fence.cpp`, if a build gave that library."""
        switch = self._fence.aotc_fence if self._fence else lambda on: None
        switch(True)
        try:
            yield
        finally:
            switch(False)


def _raising_wrong(code: ArtifactCall) -> ArtifactCall:
    def run(tensors: list[Tensor]) -> list[Tensor]:
        is_gpu = any(tensor.is_cuda for tensor in tensors)
        torch.set_num_threads(_THREADS)
        try:
            results = code(tensors)
            if is_gpu:
                torch.cuda.synchronize()
        except RuntimeError as error:
            raise Wrong(f"it raised {str(error).splitlines()[0][:200]}") from error
        finally:
            torch.set_num_threads(1)
        return results

    return run


def _check_calling_convention(before: list[Tensor], after: list[Tensor], results: list[Tensor]) -> None:
    """The next piece trusts that results are contiguous and new, and that no input has changed."""
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        if new is not old and old.numel() and not torch.equal(_bytes(old), _bytes(new)):
            raise Wrong(f"it changed input {number}")
    held = {tensor.untyped_storage().data_ptr() for tensor in after if tensor.numel()}
    for number, result in enumerate(results):
        if not result.is_contiguous() or result.untyped_storage().data_ptr() in held:
            raise Wrong(f"result {number} is not a new contiguous tensor")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)
