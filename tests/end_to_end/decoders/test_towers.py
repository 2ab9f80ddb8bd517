"""One tiny model for each of the newer vision towers, against transformers' model and its own processor."""

from types import SimpleNamespace

import pytest
import torch

import aotc
from aotc.runtime.device import Cpu
from tests.support import towers
from tests.support.vision_language import assert_logits_match, greedy

pytest.importorskip("PIL")

NEW = 4
TEXTS = ["w7 w8", "w9 w10 w11", "w12"]


def only(*kinds):
    return pytest.mark.parametrize("built", kinds, indirect=True)


@pytest.fixture(scope="module")
def all_built():
    return {}


@pytest.fixture(params=towers.SETTINGS)
def built(request, all_built, tmp_path_factory):
    kind = request.param
    if kind not in all_built:
        all_built[kind] = build(tmp_path_factory.mktemp(kind), kind)
    return all_built[kind]


def build(folder, kind):
    eager, processor = towers.save_tiny(folder, kind), towers.save_processor(folder, kind)
    aotc.build(folder, cache_dir=folder / "cache", level=0, target="cpu")
    images = [[towers.noise(50, 30), towers.noise(16, 40)], [], [towers.noise(8, 9)]]
    tensors = towers.tensors_of(processor, TEXTS, images)

    def load(**options):
        return aotc.load(folder, cache_dir=folder / "cache", device="cpu", **options)

    return SimpleNamespace(
        eager=eager, processor=processor, images=images, tensors=tensors, load=load, model=load()
    )


def test_the_processors_tensors_give_transformers_logits(built):
    assert_logits_match(built.model, built.eager, built.tensors)


def test_images_are_prepared_as_the_processor_prepares_them(built):
    expected = towers.tensors_of(built.processor, TEXTS[:1], built.images[:1])
    prepared = built.model.prepare(TEXTS[0], built.images[0])
    torch.testing.assert_close(prepared, expected, rtol=0, atol=0, check_dtype=False)


def test_generation_matches_even_where_a_step_would_end_inside_an_image(built, monkeypatch):
    expected = greedy(built.eager, built.tensors, NEW)
    texts = built.model.generate(TEXTS, NEW, images=built.images, chat=True, ignore_eos=True)
    assert texts == [built.model.decode(row) for row in expected]
    for name, value in {"step_tokens": 5, "max_sequences": 2, "step_patches": 40}.items():
        monkeypatch.setattr(Cpu, name, value)
    assert built.load().generate(**built.tensors, max_new_tokens=NEW, ignore_eos=True) == expected


@only("qwen3_vl", "gemma4")
def test_only_the_same_pixels_share_a_prefix_and_a_preempted_request_keeps_its_images(built):
    image, text, new = towers.noise(50, 30), " ".join(["w7"] * 20), 20
    images = [[image], [image.rotate(180)], [image]]
    tensors = towers.tensors_of(built.processor, [text] * 3, images)
    length = tensors["input_ids"].shape[1]
    eager = built.eager.generate(
        **tensors, max_new_tokens=new, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    expected = torch.stack(eager.logits, 1).log_softmax(-1).amax(-1)
    assert not torch.allclose(expected[0], expected[1], atol=1e-3)
    small = 2 * -(-length // 16) * 16 * built.model._backbone.token_bytes
    for size in (small, None):
        model = built.load(kv_cache_bytes=size)
        answers = model.generate(**tensors, max_new_tokens=new, ignore_eos=True, logprobs=0, details=True)
        logprobs = torch.tensor([[token.logprob for token in each.logprobs] for each in answers])
        torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
        assert bool(model.usage().preemptions) == (size == small)
    assert [each.cached_tokens for each in answers] == [0, 0, (length - 1) // 16 * 16]


@only("gemma3")
def test_image_tokens_attend_both_ways_only_if_their_types_are_given(built):
    untyped = {name: tensor for name, tensor in built.tensors.items() if name != "token_type_ids"}
    assert_logits_match(built.model, built.eager, untyped)
    assert not torch.allclose(built.model(**untyped).logits, built.model(**built.tensors).logits, atol=0.01)
    with pytest.raises(aotc.InputMismatch, match="token_type_ids is not 1 at each image token"):
        built.model(**untyped, token_type_ids=built.tensors["attention_mask"])
    with pytest.raises(aotc.UsageError, match="attend in both directions"):
        built.load(attention=lambda q, *others: q)(**built.tensors)


def test_pixels_that_do_not_fit_are_refused(built):
    with pytest.raises(aotc.InputMismatch, match="pixel_values has shape"):
        built.model(**built.tensors | {"pixel_values": built.tensors["pixel_values"][..., :-1]})


@only("gemma4")
def test_other_media_and_patches_out_of_order_are_refused(built):
    places = built.tensors["image_position_ids"].flip(1)
    for arguments, says in [
        (built.tensors | {"image_position_ids": places}, "row by row"),
        (built.tensors | {"input_features": torch.zeros(1, 4, 8)}, "does not serve audio"),
        ({"prompts": "w7", "videos": ["film.mp4"]}, "does not serve video"),
        ({"prompts": [{"role": "user", "content": [{"type": "audio"}]}]}, "does not serve audio"),
    ]:
        with pytest.raises(aotc.InputMismatch, match=says):
            built.model.generate(**arguments)
