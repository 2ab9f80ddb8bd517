"""Decoders whose RoPE changes with the length of a sequence, against transformers."""

import pytest
import torch
import transformers

import aotc
from aotc.platform.packages import numbers
from aotc.runtime.engine import backbone
from aotc.runtime.engine.paged import PagedBatcher
from tests.support.decoders import save_tiny
from tests.support.passes import build

LIMIT, NEW = 12, 6
ROPE = dict(rope_type="longrope", short_factor=[1.0, 1.5, 2.0, 3.0], long_factor=[9.0] * 4, rope_theta=1e4)
# Phi-3 computes a sequence again when it crosses the limit, and Llama keeps its keys.
SETTINGS = {
    "phi3": dict(rope_parameters=ROPE, original_max_position_embeddings=LIMIT),
    "llama": dict(rope_parameters=dict(ROPE, original_max_position_embeddings=LIMIT, factor=4.0)),
}
IDS = torch.randint(3, 100, (2, 30), generator=torch.Generator().manual_seed(0))
# These stay short, end just at the limit, cross it at once or later, and start past it.
PROMPTS = [IDS[n % 2, :n].tolist() for n in (3, LIMIT - NEW + 1, LIMIT - 3, LIMIT, LIMIT + 1, 30)]


@pytest.fixture(scope="module", params=SETTINGS)
def saved(request, tmp_path_factory):
    if request.param == "phi3" and numbers(transformers.__version__) < (5, 27):
        pytest.skip("older versions of Phi-3 drop the earlier tokens at the limit, so aotc stops there")
    root = tmp_path_factory.mktemp(request.param)
    eager = save_tiny(root / "model", request.param, noise=0.3, **SETTINGS[request.param])
    eager.generation_config.eos_token_id = None
    assert not build(root / "model", root / "cache").notes
    return eager, lambda **options: aotc.load(
        root / "model", cache_dir=root / "cache", device="cpu", **options
    )


def generated(eager, prompt):
    ids = torch.tensor([prompt])
    whole = eager.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=NEW)
    return whole[0, len(prompt) :].tolist()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("way", ["whole prompts", "chunks", "tokens read a step late"])
def test_each_request_of_a_batch_gets_what_eager_generates_for_it_alone(way, saved, monkeypatch):
    eager, load = saved
    model = load()
    if way == "chunks":
        monkeypatch.setattr(model._backbone.device, "step_tokens", 7)
    if way == "tokens read a step late":
        read = PagedBatcher._read_launched

        def read_as_with_graphs(self, accept, ahead):
            read(self, accept, ahead=int(len(self._launched) > 1 or self._scheduler._running != []))

        monkeypatch.setattr(PagedBatcher, "_read_launched", read_as_with_graphs)
    assert model.generate(PROMPTS, NEW, ignore_eos=True) == [generated(eager, each) for each in PROMPTS]


@pytest.mark.parametrize("pages", [100, 7])
def test_a_prefix_is_shared_only_on_its_own_side_and_preemption_keeps_the_side(pages, saved, monkeypatch):
    eager, load = saved
    monkeypatch.setattr(backbone, "_USUAL_PAGE", 4)
    model = load(kv_cache_bytes=pages * 4 * load()._backbone.token_bytes)
    prompts = [IDS[0, :n].tolist() for n in (LIMIT - 3, LIMIT + 1, LIMIT, 20, LIMIT - 1)]
    answers = model.generate(prompts, NEW, ignore_eos=True, details=True)
    assert [each.token_ids for each in answers] == [generated(eager, each) for each in prompts]
    assert model.usage().preemptions if pages == 7 else [a.cached_tokens for a in answers] == [0, 0, 8, 12, 8]


@torch.no_grad()
def test_a_forward_pass_matches_eager_on_both_sides(saved):
    eager, load = saved
    model = load()
    for length in (LIMIT, LIMIT + 1):
        assert_close(model(IDS[:, :length]).logits, eager(IDS[:, :length]).logits)
    mask = (torch.arange(30) < torch.tensor([[5], [LIMIT]])).long()
    assert_close(model(IDS, mask).logits, eager(IDS, mask).logits * mask[..., None])


@torch.no_grad()
def test_the_sequences_of_a_step_each_take_their_own_form(saved):
    eager, load = saved
    rows = [IDS[0, :LIMIT], IDS[1, : LIMIT + 1]]
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    logits = load().step(torch.cat(rows), positions, torch.arange(len(positions)))
    assert_close(logits, torch.cat([eager(row[None]).logits[0] for row in rows]))


def test_a_step_cannot_take_a_callers_own_cache_past_the_limit(saved):
    model = saved[1](attention=lambda q, *others: q)
    with pytest.raises(aotc.InputMismatch, match="longrope"):
        model.step([5], [LIMIT], [0])
