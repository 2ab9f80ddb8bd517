"""CLIP and SigLIP, against transformers."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

import aotc
from tests.support.bundles import aotc_command
from tests.support.encoders import (
    DUAL_ENCODERS,
    assert_same_outputs,
    save_image_processor,
    save_tiny,
    save_tokenizer,
)
from tests.support.processes import run_without_compiler

pytestmark = pytest.mark.filterwarnings("error::aotc.FallbackWarning")
# The tiny CLIP pools at w100.
TEXTS = ["w5 w9 w100", "w7 w8 w9 w10 w11 w100", "w3 w100 " * 30]


@pytest.fixture(scope="module", params=DUAL_ENCODERS)
def dual(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("dual")
    folder, cache = root / "model", root / "cache"
    eager, processor = save_tiny(folder, request.param), save_image_processor(folder)
    save_tokenizer(folder)
    aotc.build(folder, level=0, cache_dir=cache)
    images = [Image.new("RGB", (30, 20), colour) for colour in ("orange", "navy")]
    paths = [root / "a.png", root / "b.png"]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return SimpleNamespace(
        model=aotc.load(folder, cache_dir=cache),
        eager=eager,
        folder=folder,
        cache=cache,
        paths=paths,
        pixels=processor(images, return_tensors="pt")["pixel_values"],
    )


def eager_output(dual, folder):
    """For texts that are padded to the model's whole length, which SigLIP needs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=40, return_tensors="pt")
    tokens.pop("token_type_ids", None)
    with torch.no_grad():
        return dual.eager(**tokens, pixel_values=dual.pixels)


def test_outputs_equal_transformers_for_any_numbers_of_texts_and_images(dual):
    torch.manual_seed(0)
    for texts, length, images in [(1, 1, 1), (3, 9, 1), (1, 40, 2), (2, 6, 5)]:
        ids, pixels = torch.randint(95, 101, (texts, length)), torch.randn(images, 3, 24, 24)
        mask = (torch.arange(length) < length - torch.arange(texts)[:, None]).long()
        inputs = {"input_ids": ids, "attention_mask": mask, "pixel_values": pixels}
        assert_same_outputs(dual.model, dual.eager, inputs)
    expected = dual.eager(input_ids=ids, pixel_values=pixels)
    torch.testing.assert_close(dict(dual.model(ids)), {"text_embeds": expected.text_embeds})
    torch.testing.assert_close(dict(dual.model(pixel_values=pixels)), {"image_embeds": expected.image_embeds})


def test_a_text_has_the_same_embedding_alone_and_in_a_list(dual):
    expected = eager_output(dual, dual.folder)
    torch.testing.assert_close(dual.model.embed(TEXTS * 12), expected.text_embeds.repeat(12, 1))
    torch.testing.assert_close(dual.model.embed(TEXTS[0]), expected.text_embeds[0])
    torch.testing.assert_close(dual.model.embed(images=dual.paths), expected.image_embeds)


@pytest.mark.filterwarnings("ignore:the bundle has no record of the tokenizer")
def test_padding_is_not_masked_if_the_tokenizer_gives_no_mask(dual, tmp_path):
    folder = shutil.copytree(dual.folder, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    changes = {"model_input_names": ["input_ids"], "pad_token": "w2"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | changes))
    model = aotc.load(folder, cache_dir=dual.cache)
    torch.testing.assert_close(model.embed(TEXTS), eager_output(dual, folder).text_embeds)


def test_the_commands_embed_compare_and_verify(dual):
    flags, expected = ("--model", dual.folder, "--cache-dir", dual.cache), eager_output(dual, dual.folder)
    text, image = expected.text_embeds[0], expected.image_embeds[0]
    for given, name, value in [
        (("--prompt", TEXTS[0]), "embedding", text),
        (("--image", dual.paths[0]), "embedding", image),
        (("--prompt", TEXTS[0], "--image", dual.paths[0]), "similarity", text @ image),
    ]:
        result = aotc_command("run", *flags, *given, "--json")
        assert json.loads(result.stdout) == {name: pytest.approx(value.tolist(), abs=1e-5)}
    result = aotc_command("verify", "--against-eager", *flags)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("dual", DUAL_ENCODERS[:1], indirect=True)
def test_text_is_embedded_with_no_transformers(dual):
    code = 'result = aotc.load(given["model"], cache_dir=given["cache"]).embed(given["texts"]).tolist()'
    vectors = run_without_compiler(code, {"model": dual.folder, "cache": dual.cache, "texts": TEXTS})
    torch.testing.assert_close(torch.tensor(vectors), eager_output(dual, dual.folder).text_embeds)


def test_bad_input_is_an_error_that_names_the_cause(dual):
    model = dual.model
    for call, cause in [
        (lambda: model.embed(""), "a text is empty"),
        (lambda: model.embed(dual.paths[0]), "not a string"),
        (lambda: model.embed("w5", images=dual.paths), "either texts or images"),
        (lambda: model.embed(images=dual.folder / "config.json"), "cannot read the image"),
        (lambda: model([[5] * 41]), "past the model's limit of 40"),
        (lambda: model(pixel_values=torch.zeros(1, 3, 8, 8)), r"takes \[batch, 3, 24, 24\]"),
        (lambda: model([[5]], dual.pixels, return_loss=True), "return_loss"),
        (model, "input_ids is missing"),
    ]:
        with pytest.raises(aotc.InputMismatch, match=cause):
            call()
