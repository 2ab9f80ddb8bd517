"""A trace says nothing of size 1, so a model is served only if it computes the same way there."""

import pytest

import aotc
from tests.support.decoders import tiny_config
from tests.support.encoders import assert_same_outputs, save_tiny, tiny_inputs


def build_with_pooler(forward, folder, monkeypatch):
    """A BERT whose pooler gives `forward` of the hidden states, which are [batch, length, width]."""
    monkeypatch.setattr("transformers.models.bert.modeling_bert.BertPooler.forward", forward)
    eager = save_tiny(folder, "BertModel", num_hidden_layers=0)
    aotc.build(folder, level=0)
    return aotc.load(folder), eager


def adds_in_place_to_one_row(self, x):
    x = x.sin()
    if len(x) == 1:
        x[:, 0].add_(1)
    return x


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: x * (2 if len(x) == 1 else 3), "another way for a batch size of 1"),
        (lambda self, x: x - x.mean(1, True) if x.shape[1] > 1 else x, "another way for .*a length of 1"),
        (lambda self, x: -x if len(x) == 1 and x.shape[1] > 20 else x * 1, "another way"),
        (lambda self, x: -x if len(x) == 1 and x.shape[1] > 1 else x * 1, "another way"),
        (adds_in_place_to_one_row, "another way"),
        (lambda self, x: x[0, :2].mean(0), r"does not hold .*slice.* in pooler gives \[1, 32\]"),
        (lambda self, x: x + x.squeeze().sum(0).max(), "does not hold .*squeeze"),
    ],
)
def test_a_model_that_computes_in_another_way_at_size_1_is_refused(forward, cause, tmp_path, monkeypatch):
    with pytest.raises(aotc.BuildError, match=cause):
        build_with_pooler(forward, tmp_path / "model", monkeypatch)


def test_a_condition_that_size_1_is_excused_from_still_holds_for_other_sizes(tmp_path, monkeypatch):
    def forward(self, x):
        return -x if x.shape[1] % 8 == 1 and x.shape[1] > 1 else x * 2

    model, eager = build_with_pooler(forward, tmp_path / "model", monkeypatch)
    for length in (1, 2, 8):
        assert_same_outputs(model, eager, tiny_inputs(eager, 2, length))
    with pytest.raises(aotc.InputMismatch):
        model(**tiny_inputs(eager, 2, 9))


def test_a_decoder_that_computes_in_another_way_for_one_token_is_refused(tmp_path, monkeypatch):
    mlp = "transformers.models.llama.modeling_llama.LlamaMLP.forward"
    monkeypatch.setattr(mlp, lambda self, x: x * (2 if x.shape[1] == 1 else 3))
    tiny_config("llama", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    with pytest.raises(aotc.BuildError, match="another way for one token"):
        aotc.build(tmp_path / "model", level=0)
