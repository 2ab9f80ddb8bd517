"""Caches and archives of each released format, which every later release must open and run.

Never make these files again: add a folder for a new format. Each holds two -O0 bundles, a tiny llama and
`Gate`, as a cache and as an archive, beside the llama's checkpoint.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import aotc
from aotc.cache import lookup
from aotc.cache.manifest import scan_manifests
from aotc.platform import host
from aotc.platform.target import Target
from cache_store import Store
from tests.support.bundles import aotc_command
from tests.support.decoders import PROMPTS, greedy

FORMATS = sorted(Path(__file__).parent.glob("[0-9]*"))


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x, gain=2.0):
        peak = x.max().item()
        return {"y": self.layer(x) * gain / peak} if peak > 0 else (x[x[:, 0] < -1], None)


@pytest.mark.parametrize("form", ["cache", "bundles.tar"])
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_it_opens_whole_and_runs(folder, form, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    if form == "cache":
        shutil.copytree(folder / form, cache)
    else:
        assert aotc_command("import", folder / form, "--cache-dir", cache).exit_code == 0
    assert aotc_command("verify", "--cache-dir", cache).exit_code == 0
    manifests, unreadable = scan_manifests(Store(cache))
    assert (len(manifests), unreadable) == (2, [])
    assert all(aotc_command("inspect", each.key, "--cache-dir", cache).exit_code == 0 for each in manifests)

    # A load wants the torch and CPU that built a bundle. These hold no native code, so any will do.
    as_built = replace(lookup.torch_build(), version=manifests[0].versions["torch"], cuda=None)
    monkeypatch.setattr(lookup, "torch_build", lambda: as_built)
    monkeypatch.setattr(host, "cpu", lambda: Target("x86-64-v2"))
    eager = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    decoder = aotc.load(folder / "llama", cache_dir=cache, device="cpu")
    assert decoder.generate(PROMPTS, 5, ignore_eos=True) == [greedy(eager, prompt, 5) for prompt in PROMPTS]
    gate, key = Gate(), next(each.key for each in manifests if each.task == "module")
    loaded = aotc.load(key=key, cache_dir=cache, device="cpu", weights=gate.state_dict())
    for x in (torch.rand(3, 4), -torch.arange(1.0, 13).view(3, 4), torch.rand(1, 4)):
        torch.testing.assert_close(loaded(x), gate(x))
