"""Compiled encoders and encoder-decoders on a GPU, against transformers."""

import pytest
import torch

import aotc
from tests.support.beams import eager_beams
from tests.support.encoders import VOCAB, assert_same_outputs, eager_tokens, save_tiny, tiny_inputs
from tests.support.gpu import build_for_gpu, need_gpu

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.compiled,
    pytest.mark.filterwarnings("error::aotc.FallbackWarning"),
]


@pytest.fixture
def load(tmp_path, gpu_cache):
    def load(name, **options):
        eager = save_tiny(tmp_path / "model", name)
        key = build_for_gpu(tmp_path / "model", gpu_cache, dtype="float32", **options)
        need_gpu()
        return aotc.load(tmp_path / "model", cache_dir=gpu_cache, key=key), eager

    return load


def test_an_encoder_replays_cuda_graphs_and_survives_bad_ids(load):
    model, eager = load("BertModel", batch_sizes=[1])
    for batch, length in [(1, 1), (1, 9), (1, 9), (3, 9), (2, 40)]:
        assert_same_outputs(model, eager, tiny_inputs(eager, batch, length), 2e-3)
    assert aotc.stats(model)["graph_replays"] == 3

    inputs = {name: tensor.cuda() for name, tensor in tiny_inputs(eager, 1).items()}
    kept = model(**inputs).last_hidden_state
    for name, bad in [("input_ids", VOCAB), ("input_ids", -1), ("token_type_ids", 2)]:
        with pytest.raises(aotc.InputMismatch, match=f"{name} holds {bad}"):
            model(**inputs | {name: torch.full_like(inputs[name], bad)})
    torch.testing.assert_close(kept.cpu(), eager(**tiny_inputs(eager, 1))[0], atol=2e-3, rtol=2e-3)


def test_a_ctc_model_equals_transformers_at_any_length(load):
    model, eager = load("Wav2Vec2ForCTC", batch_sizes=[1])
    torch.manual_seed(0)
    for shape in [(1, model.min_length), (3, 5001), (1, 40000)]:
        assert_same_outputs(model, eager, {"input_values": torch.randn(shape)}, 2e-3)


def test_a_dual_encoder_equals_transformers(load):
    model, eager = load("CLIPModel", batch_sizes=[1])
    torch.manual_seed(0)
    for texts, images in [(1, 1), (1, 1), (3, 2)]:
        ids, pixels = torch.randint(95, 101, (texts, 9)), torch.randn(images, 3, 24, 24)
        assert_same_outputs(model, eager, {"input_ids": ids, "pixel_values": pixels}, 2e-3)


def test_an_encoder_decoder_gives_transformers_tokens(load):
    model, eager = load("T5ForConditionalGeneration", level=1)
    for batch in (1, 3):
        inputs = tiny_inputs(eager, batch)
        assert model.generate(**inputs, max_new_tokens=4) == eager_tokens(eager, inputs, 4)
    beams = {"num_beams": 3, "max_new_tokens": 4, "no_repeat_ngram_size": 2}
    assert model.generate(**inputs, **beams) == eager_beams(eager, inputs, **beams)
    sampled = [model.generate(**inputs, **beams, temperature=50, top_k=30, seed=seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :3]
    assert_same_outputs(model, eager, inputs, 2e-3)
