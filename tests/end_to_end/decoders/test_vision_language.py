"""Tiny random vision-language models, and SmolVLM, against transformers."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import aotc
from aotc.cache.manifest import read_program
from aotc.ir.plan import Call
from aotc.runtime.device import Cpu
from aotc.vision.idefics3 import Idefics3
from cache_store import Store
from tests.support.processes import aotc_command, run_ranks, run_without_compiler
from tests.support.vision_language import (
    SETTINGS,
    assert_logits_match,
    batch,
    greedy,
    save_processor,
    save_tiny,
)

NEW = 6
MIXED = [[(3, 5), (1, 1)], [], [(4, 2)]]
GENERATE = """
    import safetensors.torch
    model = aotc.load(given["model"], cache_dir=given["cache"], device="cpu")
    calls = [safetensors.torch.load_file(path) for path in given["calls"]]
    result = [model.generate(**call, max_new_tokens=given["new"], ignore_eos=True) for call in calls]
    assert not aotc.stats(model)["fallbacks"]
"""


class Built:
    def __init__(self, folder, kind):
        self.kind, self.folder, self.cache = kind, folder / "model", folder / "cache"
        self.eager = save_tiny(self.folder, kind)
        save_processor(self.folder, kind)
        self.manifest = self.build(self.cache, level=0).manifest
        self.model = self.load()

    def build(self, cache, **choices):
        return aotc.build(self.folder, cache_dir=cache, target="cpu", **choices).builds[0].outcome

    def load(self):
        return aotc.load(self.folder, cache_dir=self.cache, device="cpu")

    def job(self, cache):
        """What another process is given, and the tokens that it should find."""
        calls = [batch(self.kind, rows, side) for rows, side in ((MIXED, 24), ([[(1, 1)]], 8), ([[]], 8))]
        paths = [cache / f"call-{number}" for number in range(len(calls))]
        for call, path in zip(calls, paths, strict=True):
            safetensors.torch.save_file(call, path)
        given = {"model": self.folder, "cache": cache, "calls": paths, "new": NEW}
        return given, [greedy(self.eager, call, NEW) for call in calls]


def noise(width, height):
    return pytest.importorskip("PIL.Image").fromarray(
        np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8)
    )


def only(*kinds):
    return pytest.mark.parametrize("built", kinds, indirect=True)


@pytest.fixture(scope="module")
def all_built():
    return {}


@pytest.fixture(params=SETTINGS)
def built(request, all_built, tmp_path_factory):
    if request.param not in all_built:
        all_built[request.param] = Built(tmp_path_factory.mktemp(request.param), request.param)
    return all_built[request.param]


def test_the_tower_is_a_program_whose_blocks_share_one_piece(built):
    assert sorted(built.manifest.programs) == ["backbone", "vision"]
    (variant,) = read_program(Store(built.cache), built.manifest, 0, "vision").variants
    first, second, third, last = [step.piece for step in variant.steps if isinstance(step, Call)]
    assert second == third and len({first, second, last}) == 3


@pytest.mark.parametrize(
    ("rows", "side"), [(MIXED, 24), ([[(1, 1)]], 8), ([[(2, 2), (7, 1), (2, 6)]], 40), ([[], []], 8)]
)
def test_any_number_and_size_of_images_match_transformers(built, rows, side):
    tensors = batch(built.kind, rows, side)
    assert_logits_match(built.model, built.eager, tensors)
    assert built.model.generate(**tensors, max_new_tokens=NEW, ignore_eos=True) == greedy(
        built.eager, tensors, NEW
    )


def test_images_split_between_steps_on_reused_slots_match_transformers(built, monkeypatch):
    for name, value in {"step_tokens": 4, "max_sequences": 2, "step_patches": 40}.items():
        monkeypatch.setattr(Cpu, name, value)
    model = built.load()
    for tensors in (batch(built.kind, MIXED), batch(built.kind, [[], []])):
        assert model.generate(**tensors, max_new_tokens=NEW, ignore_eos=True) == greedy(
            built.eager, tensors, NEW
        )


@only("idefics3", "smolvlm")
def test_padded_tiles_match_transformers(built):
    tensors = batch(built.kind, MIXED)
    tensors["pixel_attention_mask"][0, 0, 10:] = 0
    tensors["pixel_attention_mask"][2, 0, :, 17:] = 0
    assert_logits_match(built.model, built.eager, tensors)


def test_files_and_pil_images_give_the_tokens_of_their_tensors(built, tmp_path):
    images = [noise(50, 30), noise(16, 40)]
    images[0].save(tmp_path / "first.png")
    tensors = built.model.prepare("w7 w8", images)
    (expected,) = greedy(built.eager, tensors, NEW)
    given = [tmp_path / "first.png", images[1]]
    assert list(built.model.stream("w7 w8", NEW, images=given, ids=True, ignore_eos=True)) == expected
    texts = built.model.generate(["w9", "w7 w8"], NEW, images=[[], given], ignore_eos=True)
    assert texts == [built.model.generate("w9", NEW, ignore_eos=True), built.model.decode(expected)]


@only("idefics3")
def test_run_answers_about_an_image(built, tmp_path):
    noise(30, 50).save(tmp_path / "a photo.png")
    model = ["--model", built.folder, "--cache-dir", built.cache, "--json", "--max-new-tokens", NEW]
    done = aotc_command("run", *model, "--prompt", "w7", "--image", tmp_path / "a photo.png")
    assert done.returncode == 0, done.stderr
    tensors = built.model.prepare("w7", tmp_path / "a photo.png")
    assert [json.loads(done.stdout)["token_ids"]] == greedy(built.eager, tensors, NEW)


@only("idefics3", "qwen2_5_vl")
@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda t: {"input_ids": t["input_ids"].flip(0)[:2], "attention_mask": None}, "image tokens"),
        (lambda t: {"pixel_values": t["pixel_values"][..., :-1]}, "pixel_values has shape"),
        (lambda t: {"pixel_values": t["pixel_values"].long()}, "not a tensor of floats"),
        (lambda t: {"pixel_values": None}, "without pixel_values"),
        (lambda t: {"pixel_values_videos": t["pixel_values"]}, "pixel_values_videos"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(built, change, says):
    tensors = batch(built.kind, MIXED)
    for call in (built.model, built.model.generate):
        with pytest.raises(aotc.Error, match=says):
            call(**tensors | change(tensors))


@only("qwen2_5_vl")
def test_grids_that_do_not_fit_are_refused(built):
    tensors = batch(built.kind, [[(2, 2)]])
    for grid, says in [
        (None, "without image_grid_thw"),
        (tensors["image_grid_thw"].float(), "not a row of integers"),
        (tensors["image_grid_thw"][0], "not a row of integers"),
        ([[1, 4, 4], [1]], "not a row of integers"),
        ([[2, 4, 2]], "not .1, height, width."),
    ]:
        with pytest.raises(aotc.InputMismatch, match=says):
            built.model(**tensors | {"image_grid_thw": grid})


@only("idefics3")
def test_images_that_do_not_fit_are_refused(built, tmp_path):
    (tmp_path / "notes.png").write_text("not an image")
    for prompt, images, says in [
        ("w7", tmp_path / "absent.png", "No such file"),
        ("w7", tmp_path / "notes.png", "cannot read the image"),
        ("w7", [torch.zeros(3, 8, 8)], "not a file's path or a PIL image"),
        ("<image> w7 <image>", [noise(8, 8)], "places of 2 images, but is given 1"),
        (["w7", "w8"], [noise(8, 8)], "2 prompts"),
        ("w7", [noise(48, 48)] * 6, "context length"),
    ]:
        with pytest.raises(aotc.InputMismatch, match=says):
            built.model.generate(prompt, images=images)


@only("qwen2_5_vl")
def test_two_ranks_match_transformers(built, tmp_path):
    built.build(tmp_path, level=0, tp=2)
    given, expected = built.job(tmp_path)
    assert run_ranks(2, GENERATE, given) == [expected] * 2


@only("qwen2_5_vl")
def test_bfloat16_with_padded_layers_is_as_close_to_float32_as_eager_is(built, tmp_path):
    built.build(tmp_path, level=0, dtype="bfloat16")
    model = aotc.load(built.folder, cache_dir=tmp_path, device="cpu")
    rounded = type(built.eager).from_pretrained(built.folder, dtype=torch.bfloat16)
    tensors = batch(built.kind, [[(6, 7)]])
    ours, eagers, truth = (m(**tensors).logits.float() for m in (model, rounded, built.eager))
    assert (ours - truth).norm() < 1.5 * (eagers - truth).norm()


@pytest.mark.compiled
@only("qwen2_5_vl")
def test_compiled_code_serves_every_size_without_a_compiler_or_transformers(built, tmp_path):
    built.build(tmp_path, level=1)
    given, expected = built.job(tmp_path)
    assert run_without_compiler(GENERATE, given) == expected


def test_a_tower_whose_attention_would_span_images_is_refused(tmp_path, monkeypatch):
    def tower(model, patches, places, groups):
        return torch.nn.functional.scaled_dot_product_attention(*[patches[None]] * 3)[0][groups].flatten(1)

    monkeypatch.setattr(Idefics3, "tower", staticmethod(tower))
    save_tiny(tmp_path / "model", "idefics3", num_hidden_layers=1)
    with pytest.raises(aotc.BuildError, match="vision tower's attention"):
        aotc.build(tmp_path / "model", level=0, target="cpu")


def test_another_layout_of_images_is_refused(tmp_path):
    config = transformers.LlavaConfig(vision_config={"model_type": "dinov2"})
    config.save_pretrained(tmp_path / "model")
    with pytest.raises(aotc.BuildError, match="cannot compile the vision tower") as refusal:
        aotc.build(tmp_path / "model", task="vision-language", level=0, target="cpu")
    assert "from text alone" in refusal.value.hint


@pytest.mark.hub
def test_smolvlm_matches_its_processor_and_transformers(tmp_path):
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What colour is the square?"
    image = pytest.importorskip("PIL.Image").new("RGB", (300, 200), "white")
    image.paste("red", (100, 50, 200, 150))
    aotc.build(name, cache_dir=tmp_path, level=0, target="cpu")
    model = aotc.load(name, cache_dir=tmp_path, device="cpu")
    processor = transformers.AutoProcessor.from_pretrained(name)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    torch.testing.assert_close(
        model.prepare(question, image),
        dict(processor(text=text, images=[image], return_tensors="pt")),
        rtol=0,
        atol=0,
    )

    # One tile, since each takes a CPU seconds.
    tensors = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
    eager = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    (tokens,) = model.generate(**tensors, max_new_tokens=NEW, ignore_eos=True)
    assert [tokens] == greedy(eager, tensors, NEW) and "red" in model.decode(tokens).lower()
