"""Finds a weight in safetensors files or a state dict, under any of its spellings."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from aotc.bundle.errors import Error
from aotc.bundle.plan import Merge, Source, Weight
from aotc.ops.dispatch import dtype_name


class Checkpoint:
    """Named tensors. Those in files are mapped, so only the parts that are used are ever read."""

    def __init__(self, readers: Mapping[str, Callable[[str], torch.Tensor]], origin: str) -> None:
        self._readers, self.origin = readers, origin

    @classmethod
    def from_files(cls, paths: Iterable[Path], origin: str) -> "Checkpoint":
        """The tensors in these safetensors files."""
        readers = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise Error(f"{path} cannot be read: {error}", "download or copy it again") from error
            readers.update(dict.fromkeys(file.keys(), file.get_tensor))
        return cls(readers, origin)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor], origin: str) -> "Checkpoint":
        """The tensors of a state dict."""
        return cls(dict.fromkeys(tensors, lambda key: tensors[key].detach()), origin)

    def find(self, weight: Weight) -> torch.Tensor | None:
        """All of `weight`, in the checkpoint's own dtype, or `None` if it is not here."""
        present = [source for source in weight.sources if self._has(source)]
        if not present:
            self._refuse_part(weight)
            return None
        tensor, name = self._read(present[0]), _keys(present[0])[0]
        if tuple(tensor.shape) != weight.type.shape:
            raise Error(
                f"{name} in {self.origin} has shape {list(tensor.shape)}, "
                f"and the model needs {list(weight.type.shape)}",
                "check that these weights belong to this model",
            )
        if "float" in weight.type.dtype and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise Error(
                f"{name} in {self.origin} is quantized to {dtype_name(tensor.dtype)}",
                "use the model's unquantized checkpoint",
            )
        for other in present[1:]:
            twin = self._read(other)
            if not twin.is_set_to(tensor) and not torch.equal(twin, tensor):
                raise Error(
                    f"{name} and {_keys(other)[0]} differ in {self.origin}, and the model ties them",
                    "if they are meant to differ, set tie_word_embeddings to false and build again",
                )
        return tensor

    def _refuse_part(self, weight: Weight) -> None:
        """Raises if some of the parts of `weight` are here, naming one that is not."""
        for source in weight.sources:
            missing = [key for key in _keys(source) if key not in self._readers]
            if len(missing) < len(_keys(source)):
                raise Error(
                    f"{self.origin} has no tensor {missing[0]}",
                    "check that the checkpoint is complete and belongs to this model",
                )

    def _has(self, source: Source) -> bool:
        return all(key in self._readers for key in _keys(source))

    def _read(self, source: Source) -> torch.Tensor:
        if not isinstance(source, Merge):
            return self._readers[source](source)
        merge = torch.stack if source.how == "stack" else torch.cat
        try:
            return merge([self._read(part) for part in source.parts], source.dim)
        except RuntimeError as error:
            raise Error(
                f"{_keys(source)[0]} in {self.origin} does not fit the tensors beside it: {error}"
            ) from error


def _keys(source: Source) -> list[str]:
    return [key for part in source.parts for key in _keys(part)] if isinstance(source, Merge) else [source]
