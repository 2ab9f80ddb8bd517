"""Finds a weight in safetensors files or a state dict, under any of its spellings."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from aotc.compat.private_torch import is_from_state_dict
from aotc.errors import Error
from aotc.ir.plan import Source, View, Weight, source_keys
from aotc.ops.dispatch import dtype_name

_LFS_POINTER = b"version https://git-lfs"


class Checkpoint:
    """Named tensors. Those in files are mapped, so only the parts that are used are ever read.

    `borrowed` ones belong to the caller. Those `of_module` came from `Module.state_dict`, so they have been
    through whatever conversions transformers makes as it loads.
    """

    def __init__(
        self,
        readers: Mapping[str, Callable[[str], torch.Tensor]],
        origin: str,
        borrowed: bool,
        of_module: bool = False,
    ) -> None:
        self._readers, self.origin, self.borrowed = readers, origin, borrowed
        self._of_module = of_module

    @classmethod
    def from_files(cls, paths: Iterable[Path], origin: str) -> "Checkpoint":
        """The tensors in these safetensors files."""
        readers = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise _unreadable(path, error) from error
            readers.update(dict.fromkeys(file.keys(), file.get_tensor))
        return cls(readers, origin, borrowed=False)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor], origin: str) -> "Checkpoint":
        """The tensors of a state dict."""

        def read(key: str) -> torch.Tensor:
            if not isinstance(tensors[key], torch.Tensor):
                raise Error(
                    f"{key} in {origin} is a {type(tensors[key]).__name__}, not a tensor",
                    "convert it with torch.as_tensor",
                )
            return tensors[key].detach()

        return cls(dict.fromkeys(tensors, read), origin, borrowed=True, of_module=is_from_state_dict(tensors))

    def __contains__(self, key: str) -> bool:
        return key in self._readers

    def tensor(self, key: str) -> torch.Tensor:
        """The tensor of this name, as it is stored."""
        return self._readers[key](key)

    def find(self, weight: Weight) -> torch.Tensor | None:
        """The slice that `weight` names, in the checkpoint's dtype, or `None` if it is not here."""
        present = self._as_held(weight) or self._present(weight.sources, weight)
        if not present:
            self._refuse_part(weight)
            present = self._present(weight.tied, weight)[:1]
        if not present:
            return None
        name, shape = source_keys(present[0])[0], self._check_shape(present[0], weight.type.shape)
        tensor = self._read(present[0], _spans(weight, shape))
        if "float" in weight.type.dtype and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise Error(
                f"{name} in {self.origin} is quantized to {dtype_name(tensor.dtype)}, "
                "and the bundle's config does not say so",
                "build that checkpoint by its own name, with its quantization config and any file beside it",
            )
        for other in present[1:]:
            twin = self._read(other, _spans(weight, shape)) if self._shape(other) == shape else None
            if twin is None or not are_equal(twin, tensor):
                raise Error(
                    f"{name} and {source_keys(other)[0]} differ in {self.origin}, "
                    "and the bundle reads them as one",
                    "build it again if an earlier release built it; otherwise remove one of the two",
                )
        return tensor

    def _as_held(self, weight: Weight) -> list[Source]:
        """The key, if any, of a state dict that has `weight` ready, though a file's would be converted."""
        name, sources = weight.name, weight.sources
        if not (self.borrowed and sources) or name in sources:
            return []
        # The name may have gained or lost the base model's prefix.
        spellings = [key for source in sources for key in source_keys(source) if _differ_by_prefix(key, name)]
        key = next(
            (key for key in (name, *spellings) if key not in sources and self._fits(key, weight)), None
        )
        if key is None:
            return []
        is_saved_name = any(_differ_by_prefix(saved, name) for saved in source_keys(sources[0]))
        if not self._of_module and is_saved_name and any(self._fits(each, weight) for each in sources):
            raise Error(
                f"transformers rearranges {key} as it loads it, and keeps its name and shape, "
                f"so aotc cannot tell in which form {self.origin} has it",
                "pass the checkpoint's folder, or the very dict that the model's state_dict() returns",
            )
        return [key]

    def _present(self, sources: Iterable[Source], weight: Weight) -> list[Source]:
        """The sources that are here. Where several read one tensor, its shape chooses among them."""
        here = [source for source in sources if self._has(source)]
        if len(here) < 2:
            return here
        fitting = [source for source in here if self._fits(source, weight)]
        used = {key for source in fitting for key in source_keys(source)}
        return [source for source in here if source in fitting or used.isdisjoint(source_keys(source))]

    def _fits(self, source: Source, weight: Weight) -> bool:
        with contextlib.suppress(Error):
            return self._has(source) and tuple(self._shape(source)) == weight.type.shape
        return False

    def _refuse_part(self, weight: Weight) -> None:
        """Raises if some of the parts of `weight` are here, naming one that is not."""
        for source in weight.sources:
            missing = [key for key in source_keys(source) if key not in self._readers]
            if len(missing) < len(source_keys(source)):
                raise Error(
                    f"{self.origin} has no tensor {missing[0]}",
                    "check that the checkpoint is complete and belongs to this model",
                )

    def _has(self, source: Source) -> bool:
        return all(key in self._readers for key in source_keys(source))

    def _check_shape(self, source: Source, needed: tuple[object, ...]) -> list[int]:
        if tuple(shape := self._shape(source)) != needed:
            raise Error(
                f"{source_keys(source)[0]} in {self.origin} has shape {shape}, "
                f"and the model needs {list(needed)}",
                "check that these weights belong to this model",
            )
        return shape

    def _shape(self, source: Source) -> list[int]:
        if isinstance(source, str):
            return list(self.tensor(source).shape)
        if isinstance(source, View):
            self._check_shape(source.part, source.shape)
            return _viewed_shape(source)
        shapes, dim = [self._shape(part) for part in source.parts], source.dim
        if source.how == "stack":
            shapes = [[*shape[:dim], 1, *shape[dim:]] for shape in shapes]
        others = [shape[:dim] + shape[dim + 1 :] for shape in shapes]
        for part, other in zip(source.parts, others, strict=True):
            if other != others[0]:
                raise Error(
                    f"{source_keys(part)[0]} and {source_keys(source)[0]} in {self.origin} differ in shape",
                    "check that these weights belong to this model",
                )
        return [*others[0][:dim], sum(shape[dim] for shape in shapes), *others[0][dim:]]

    def _read(self, source: Source, spans: list[range]) -> torch.Tensor:
        """One range of each dimension. Parts are cut before they are merged, so no more than that is read."""
        if isinstance(source, str):
            return _cut(self.tensor(source), spans)
        if isinstance(source, View):
            return self._read_view(source, spans)
        before, (wanted, *after) = spans[: source.dim], spans[source.dim :]
        if source.how == "stack":
            return torch.stack([self._read(source.parts[i], before + after) for i in wanted], source.dim)
        parts, start = [], 0
        for part in source.parts:
            size = self._shape(part)[source.dim]
            if inside := range(max(wanted.start - start, 0), min(wanted.stop - start, size)):
                parts.append(self._read(part, [*before, inside, *after]))
            start += size
        return torch.cat(parts, source.dim) if len(parts) > 1 else parts[0]

    def _read_view(self, view: View, spans: list[range]) -> torch.Tensor:
        if view.how == "narrow":
            dim, start, _ = view.args
            moved = range(start + spans[dim].start, start + spans[dim].stop)
            return self._read(view.part, [*spans[:dim], moved, *spans[dim + 1 :]])
        if view.how == "permute":
            inner = [spans[view.args.index(dim)] for dim in range(len(spans))]
            return self._read(view.part, inner).permute(view.args)
        whole = self._read(view.part, [range(size) for size in view.shape]).reshape(view.args)
        part = _cut(whole, spans)
        # Reshaping may have made a copy, all of which a view of it would keep alive.
        return part if part.shape == whole.shape else part.clone()


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors of one shape have the same values. Two views of the same memory are not read."""
    if one.device != other.device:
        return False
    layouts = {(tensor.data_ptr(), tensor.stride(), tensor.dtype) for tensor in (one, other)}
    return len(layouts) == 1 or torch.equal(one, other)


def _unreadable(path: Path, error: Exception) -> Error:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return Error(f"{path} is a Git LFS pointer, not the weights", "run `git lfs pull` in that folder")
    if str(path).encode(errors="replace").decode() != str(path):
        return Error(
            f"safetensors cannot open {path}, as that path is not UTF-8", "rename the folder or file"
        )
    return Error(f"{path} cannot be read: {error}", "download or copy it again")


def _spans(weight: Weight, shape: list[int]) -> list[range]:
    spans = [range(size) for size in shape]
    for dim, start, stop in weight.slices:
        spans[dim] = spans[dim][start:stop]
    return spans


def _differ_by_prefix(one: str, other: str) -> bool:
    return f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")


def _cut(tensor: torch.Tensor, spans: list[range]) -> torch.Tensor:
    return tensor[tuple(slice(span.start, span.stop) for span in spans)]


def _viewed_shape(view: View) -> list[int]:
    if view.how == "narrow":
        dim, start, stop = view.args
        return [*view.shape[:dim], stop - start, *view.shape[dim + 1 :]]
    return [view.shape[dim] for dim in view.args] if view.how == "permute" else list(view.args)
