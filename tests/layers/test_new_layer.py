"""A stateful layer takes one file, `tests/support/toy_layer.py`, and one entry in `LAYERS`."""

import shutil

import pytest
import torch

import aotc
from aotc.layers.table import LAYERS
from tests.support import toy_remote_code
from tests.support.bundles import aotc_command
from tests.support.decoders import PROMPTS, VOCAB, greedy
from tests.support.processes import ROOT, run_ranks

ENTRY = {"fading_memory": "tests.support.toy_layer:FadingMemory"}
# The last is longer than a step, so its state is carried from one chunk to the next.
BATCH = [*PROMPTS, torch.randint(VOCAB, (520,), generator=torch.Generator().manual_seed(0)).tolist()]
NEW = 5
ON_RANKS = """
from aotc.layers.table import LAYERS

LAYERS.update(given["entry"])
torch.distributed.init_process_group("gloo")
result = []
for key in given["keys"]:
    with aotc.load(given["folder"], key=key, cache_dir=given["cache"]) as model:
        result.append(model.generate(given["prompts"], given["new"]))
"""


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for kind, place in ENTRY.items():
        monkeypatch.setitem(LAYERS, kind, place)


@pytest.fixture(scope="module")
def modules_cache(tmp_path_factory):
    """Keeps transformers' copy of the remote code out of the user's own cache."""
    folder = str(tmp_path_factory.mktemp("modules"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        patch.syspath_prepend(folder)
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory, modules_cache):
    """The model's folder, the eager model, and its answers to `BATCH`."""
    folder = tmp_path_factory.mktemp("fading")
    shutil.copy(toy_remote_code.__file__, folder / "fading.py")
    classes = {"AutoConfig": "fading.FadingConfig", "AutoModelForCausalLM": "fading.FadingForCausalLM"}
    sizes = dict(vocab_size=VOCAB, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
    config = toy_remote_code.FadingConfig(**sizes, initializer_range=0.2, eos_token_id=None, auto_map=classes)
    torch.manual_seed(0)
    eager = toy_remote_code.FadingForCausalLM(config).eval()
    eager.save_pretrained(folder)
    return folder, eager, [greedy(eager, prompt, NEW) for prompt in BATCH]


def build(folder, cache, **options):
    [key] = aotc.build(
        str(folder), level=0, trust_remote_code=True, cache_dir=cache, target="cpu", **options
    ).keys
    return key


def test_aotc_knows_nothing_of_the_layer():
    assert not [path for path in (ROOT / "aotc").rglob("*.py") if "fading" in path.read_text().lower()]


def test_it_generates_what_eager_does_alone_and_in_a_batch(saved, tmp_path):
    folder, eager, answers = saved
    key = build(folder, tmp_path / "cache")
    shown = aotc_command("inspect", key, "--cache-dir", tmp_path / "cache").stdout
    assert "cut aotc.fading_memory.default: 2 calls" in shown
    with aotc.load(str(folder), cache_dir=tmp_path / "cache") as model:
        assert model.generate(BATCH[-1], NEW) == answers[-1]
        assert model.generate(BATCH, NEW) == answers
        ids = torch.tensor(BATCH[:1])
        torch.testing.assert_close(model(ids).logits, eager(ids).logits, atol=1e-4, rtol=1e-4)


def test_it_generates_what_eager_does_on_two_ranks(saved, tmp_path):
    folder, _, answers = saved
    cache = tmp_path / "cache"
    keys = [build(folder, cache, tp=2), build(folder, cache, pp=2)]
    # A rank's state holds two heads of the four, so the layer is split and does not run whole.
    assert '["shape",[2,16]]' in (cache / "bundles" / keys[0] / "rank_1" / "backbone.json").read_text()
    given = dict(entry=ENTRY, keys=keys, folder=folder, cache=cache, prompts=BATCH, new=NEW)
    assert run_ranks(2, ON_RANKS, given) == [[answers, answers]] * 2
