"""Real checkpoints of encoders, vision models and encoder-decoders, against transformers."""

import json
import wave

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import aotc
from tests.support.bundles import aotc_command
from tests.support.encoders import assert_same_outputs

pytestmark = pytest.mark.hub
TEXTS = ["How many people live in Berlin?", "Berlin has 3.5 million inhabitants. Café, naïve!", "x"]


def load(name, auto_class):
    aotc.build(name, level=0, target="cpu")
    return aotc.load(name), getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)


def run(name, *words):
    result = aotc_command("run", "--model", name, "--json", *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_minilm_embeds_as_its_model_card_says():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, eager = load(name, "AutoModel")
    texts, tokenizer = [*TEXTS, "long " * 600], transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    assert_same_outputs(model, eager, inputs)
    summed = (eager(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
    torch.testing.assert_close(model.embed(texts), torch.nn.functional.normalize(summed), atol=1e-5, rtol=0)


def test_bert_gives_its_hidden_states_and_its_heads_logits():
    name = "google-bert/bert-base-uncased"
    model, eager = load(name, "AutoModelForMaskedLM")
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    assert_same_outputs(model, eager, inputs)
    assert_same_outputs(model, transformers.AutoModel.from_pretrained(name), inputs)


def test_a_cross_encoder_scores_a_pair():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    _, eager = load(name, "AutoModelForSequenceClassification")
    expected = eager(
        **transformers.AutoTokenizer.from_pretrained(name)(*TEXTS[:2], return_tensors="pt")
    ).logits
    assert run(name, "--prompt", TEXTS[0], "--pair", TEXTS[1])["logits"] == pytest.approx(
        [expected.item()], 1e-4
    )


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_an_image_is_classified(name, tmp_path):
    _, eager = load(name, "AutoModelForImageClassification")
    image = Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 50).convert("RGB")
    image.save(tmp_path / "image.png")
    expected = eager(
        **transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    ).logits
    assert run(name, "--image", tmp_path / "image.png")["logits"] == pytest.approx(
        expected[0].tolist(), abs=1e-3
    )


def test_t5_translates():
    name, prompt = "google-t5/t5-small", "translate English to German: The house is wonderful, isn't it?"
    _, eager = load(name, "AutoModelForSeq2SeqLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = eager.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30)[0, 1:].tolist()
    text = tokenizer.decode(expected, skip_special_tokens=True)
    assert run(name, "--prompt", prompt) == {"text": text, "token_ids": expected}


def test_whisper_detects_the_language_and_transcribes(tmp_path):
    name = "openai/whisper-tiny"
    model, eager = load(name, "AutoModelForSpeechSeq2Seq")
    time = np.arange(32000) / 16000
    samples = (9000 * np.sin(2 * np.pi * 200 * time * (1 + time)) * np.sin(9 * time)).astype("<i2")
    with wave.open(str(tmp_path / "sound.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = extractor(samples / 2**15, sampling_rate=16000, return_tensors="pt")

    def expected(**options):
        output = eager.generate(**inputs, max_new_tokens=12, return_dict_in_generate=True, **options)
        return output.sequences[0, 4:].tolist()

    assert run(name, "--audio", tmp_path / "sound.wav", "--max-new-tokens", "12")["token_ids"] == expected()
    options = {"language": "de", "task": "translate"}
    assert model.generate(**inputs, max_new_tokens=12, **options) == [expected(**options)]
