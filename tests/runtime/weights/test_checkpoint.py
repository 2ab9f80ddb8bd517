import os

import numpy as np
import pytest
import torch
from safetensors.torch import save

from aotc import Error
from aotc.ir.plan import TensorType, Weight
from aotc.runtime.weights.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (b"a", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"caf\xe9", save({"w": torch.ones(2)}), "not UTF-8"),
        (b"a", save({"w": torch.ones(2)})[:-1], "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, cause, tmp_path):
    path = tmp_path / os.fsdecode(name)
    path.write_bytes(content)
    with pytest.raises(Error, match=cause):
        Checkpoint.from_files([path], "the model")


def test_only_the_entries_of_a_state_dict_that_are_read_must_be_tensors():
    checkpoint = Checkpoint.from_tensors({"w": np.ones(2), "b": torch.ones(2)}, "the state dict")
    kind = TensorType((2,), "float32")
    assert checkpoint.find(Weight("b", kind, ("b",))).tolist() == [1, 1]
    with pytest.raises(Error, match="w in the state dict is a ndarray"):
        checkpoint.find(Weight("w", kind, ("w",)))
