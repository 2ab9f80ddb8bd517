"""A transformers model under its own `generate` has its layers compiled, around cache and attention."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer

import aotc
from aotc.ir.plan import Call, Op
from tests.support import plans
from tests.support.gpu import build_for_gpu, need_gpu

pytestmark = pytest.mark.filterwarnings("error::aotc.FallbackWarning", "ignore:.*past_key_values")
TOKENS = 8


def decoder():
    """Its window is shorter than any answer here, so the cache drops keys and a mask appears."""
    torch.manual_seed(0)
    config = transformers.MistralConfig(
        vocab_size=64, hidden_size=32, intermediate_size=40, num_hidden_layers=3, num_attention_heads=4,
        num_key_value_heads=2, sliding_window=7, initializer_range=0.3, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    return transformers.MistralForCausalLM(config).eval()


def translator():
    torch.manual_seed(0)
    config = transformers.BartConfig(
        vocab_size=64, d_model=16, encoder_layers=1, decoder_layers=2, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=24, decoder_ffn_dim=24, init_std=0.5, pad_token_id=0,
        eos_token_id=None, forced_eos_token_id=None, decoder_start_token_id=1,
    )  # fmt: skip
    return transformers.BartForConditionalGeneration(config).eval()


def prompt(rows, length, padded=0, device="cpu"):
    ids = torch.randint(2, 64, (rows, length), generator=torch.Generator().manual_seed(length))
    ids[0, :padded] = 0
    return {"input_ids": ids.to(device), "attention_mask": ids.ne(0).long().to(device)}


def generate(model, inputs, **options):
    torch.manual_seed(1)
    settings = {"max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, **settings | options)


def assert_same(actual, expected, tolerance=1e-4):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=tolerance, rtol=tolerance)


def calls(model):
    return sum(aotc.stats(model)["calls"].values())


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    cache, model = tmp_path_factory.mktemp("decoder"), decoder()
    with aotc.record(model, cache_dir=cache, level=0) as recording:
        generate(model, prompt(1, 3), max_new_tokens=2)
    return cache, recording.result.builds[0].outcome


@pytest.fixture
def attached(recorded):
    return aotc.attach(decoder(), cache_dir=recorded[0])


def test_all_layers_share_one_program_of_two_pieces(recorded):
    cache, outcome = recorded
    parts = outcome.manifest.identity.parts
    (name,) = [name for name in parts if parts[name].at == tuple(f"model.layers.{i}" for i in range(3))]
    steps = plans.program(cache, outcome, name).variants[0].steps
    kept = [step for step in steps if isinstance(step, Call) or "callback" in getattr(step, "op", "")]
    names = [step.args[0] if isinstance(step, Op) else "piece" for step in kept]
    assert names == ["piece", "update", "attention", "piece"]


CALLS = {
    "greedy": (prompt(1, 5), {}),
    "one token": (prompt(1, 1), {}),
    "left padding": (prompt(3, 9, padded=4), {}),
    "sampling": (prompt(2, 4), {"do_sample": True}),
    "beams": (prompt(2, 6, padded=1), {"num_beams": 3}),
    "no cache": (prompt(2, 4), {"use_cache": False}),
    "a static cache": (prompt(2, 5, padded=2), {"cache_implementation": "static"}),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls_that_were_never_recorded_run_compiled(attached, name):
    inputs, options = CALLS[name]
    assert_same(generate(attached, inputs, **options), generate(decoder(), inputs, **options))
    # For each token: the embedding, the rotation, three layers, the norm and the head.
    assert calls(attached) == 7 * TOKENS


def test_an_assistants_wrong_guesses_are_cropped_from_the_cache(attached):
    assistant = decoder()
    nn.init.normal_(assistant.lm_head.weight)
    # Some releases of transformers fail in eager too, if an assistant outgrows the window.
    options = {"assistant_model": assistant, "max_new_tokens": 4}
    results = [generate(model, prompt(1, 2), **options) for model in (attached, decoder())]
    assert_same(*results)
    assert calls(attached) > 7 * 2


def test_a_callers_cache_is_filled_and_can_be_used_again(attached):
    def two_turns(model):
        cache = DynamicCache(config=model.config)
        first = generate(model, prompt(1, 4), past_key_values=cache)
        ids = torch.cat([first.sequences, prompt(1, 3)["input_ids"]], dim=1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return generate(model, inputs, past_key_values=cache), [layer.keys for layer in cache.layers]

    (actual, keys), (expected, expected_keys) = two_turns(attached), two_turns(decoder())
    assert_same(actual, expected)
    torch.testing.assert_close(keys, expected_keys, atol=1e-4, rtol=1e-4)


class Forgetful(DynamicCache):
    """Rounds what it stores, and keeps fewer keys the deeper a layer is."""

    def update(self, keys, values, layer_idx, *args, **kwargs):
        result = super().update(keys, (values * 2).round() / 2, layer_idx, *args, **kwargs)
        layer = self.layers[layer_idx]
        layer.keys, layer.values = (each[:, :, layer_idx - 4 :] for each in result)
        return result


def test_a_users_cache_runs_its_own_code(attached):
    actual, expected = (generate(m, prompt(1, 4), past_key_values=Forgetful()) for m in (attached, decoder()))
    assert_same(actual, expected)
    assert not torch.allclose(expected.logits[1], generate(decoder(), prompt(1, 4)).logits[1], atol=0.01)
    assert calls(attached) == 7 * TOKENS


def test_hidden_states_are_collected_around_compiled_layers(attached):
    actual, expected = (generate(m, prompt(2, 3), output_hidden_states=True) for m in (attached, decoder()))
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states, atol=1e-4, rtol=1e-4)
    with pytest.warns(aotc.FallbackWarning, match="asks for attentions"):
        attached(**prompt(1, 3), output_attentions=True)
    assert_same(generate(attached, prompt(2, 3)), expected)


def test_a_hook_of_the_users_is_still_noticed(attached):
    attached.model.layers[1].self_attn.register_forward_hook(lambda module, args, result: None)
    with pytest.raises(aotc.CacheMiss, match=r"layers\.1\.self_attn\._forward_hooks"):
        generate(attached, prompt(1, 3))


def test_a_form_of_call_that_was_not_built_runs_in_python(attached):
    with pytest.warns(aotc.FallbackWarning, match="is_causal"), torch.no_grad():
        actual = attached(**prompt(1, 3), is_causal=False).logits
    torch.testing.assert_close(actual, decoder()(**prompt(1, 3), is_causal=False).logits)


def test_generate_does_not_hand_an_attached_model_to_torch_compile(attached):
    assert attached.get_compiled_call(None) == attached.__call__
    for plain in (copy.copy(attached), copy.deepcopy(attached), aotc.detach(attached)):
        assert "get_compiled_call" not in vars(plain)


def test_an_encoder_decoder_built_from_one_forward_generates(tmp_path):
    example = prompt(2, 5) | {"decoder_input_ids": torch.ones(2, 3, dtype=torch.long)}
    outcome = plans.build(translator(), example, tmp_path)
    assert ["model.decoder.layers.0", "model.decoder.layers.1"] in plans.places(outcome)
    model = aotc.attach(translator(), cache_dir=tmp_path)
    for inputs, options in CALLS.values():
        assert_same(generate(model, inputs, **options), generate(translator(), inputs, **options))


class Layer(nn.Module):
    def __init__(self, layer_idx, work):
        super().__init__()
        self.layer_idx, self.work = layer_idx, work

    def forward(self, x, cache, extra=None):
        return self.work(self, x, cache, extra)


class Stack(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.layers = nn.ModuleList(Layer(index, work) for index in range(2))
        self.head = nn.Linear(4, 4)
        self.eval()

    def forward(self, x, cache, extra=None):
        for layer in self.layers:
            x = layer(x, cache, extra)
        return self.head(x) * len(cache.layers)


def attend(layer, x, cache):
    keys, values = cache.update(x[:, None].sin(), x[:, None].cos(), layer.layer_idx)
    return x + (keys * values).sum(2)


def by_number(layer, x, cache, extra):
    return attend(layer, x, cache) * {0: 2.0}.get(layer.layer_idx, 3.0)


def by_presence(layer, x, cache, extra):
    return attend(layer, x, cache) * (3.0 if None in [extra] else 2.0)


def by_length(layer, x, cache, extra):
    return attend(layer, x, cache) + cache.get_seq_length(layer.layer_idx)


def in_place(layer, x, cache, extra):
    return x + cache.update(x[:, None] * 1, x[:, None] * 1, layer.layer_idx)[0].mul_(2).sum(2)


def by_class(layer, x, cache, extra):
    return attend(layer, x, cache) * isinstance(cache.layers[layer.layer_idx], DynamicLayer)


def cropping(layer, x, cache, extra):
    result = attend(layer, x, cache)
    cache.crop(0)
    return result


@pytest.mark.filterwarnings("ignore:.*left in Python")
@pytest.mark.parametrize(
    ("work", "places", "reason"),
    [
        (by_number, [["layers.0"], ["layers.1"]], ""),
        (by_presence, [["layers.0", "layers.1"]], ""),
        (by_length, [["layers.0", "layers.1"]], ""),
        (in_place, [], "changes in place a tensor that it shares with its KV cache"),
        (by_class, [], "needs its KV cache's class"),
        (cropping, [], "needs its KV cache's crop"),
    ],
)
@torch.no_grad()
def test_a_layer_that_looks_at_what_it_is_given_gets_the_real_thing(work, places, reason, tmp_path):
    torch.manual_seed(0)
    model, steps = Stack(work), [torch.randn(2, length, 4) for length in (3, 1, 1, 2)]

    def run():
        cache = DynamicCache()
        return [model(x, cache) for x in steps], [layer.keys for layer in cache.layers]

    expected = run()
    outcome = plans.build(
        model, (steps[0], DynamicCache()), tmp_path, eager=["Stack"], compilable=["Layer", "Linear"]
    )
    assert plans.places(outcome) == [["head"], *places]
    assert reason in " ".join(outcome.notes)
    aotc.attach(model, cache_dir=tmp_path)
    torch.testing.assert_close(run(), expected)


@pytest.mark.filterwarnings("ignore:.*left in Python")
@torch.no_grad()
def test_compiled_code_is_never_given_what_a_cache_should_not_have_returned(tmp_path):
    class Narrowing(DynamicCache):
        def update(self, *args, **kwargs):
            return tuple(each[..., :2] for each in super().update(*args, **kwargs))

    model, x = Layer(0, by_length).eval(), torch.randn(2, 3, 4)
    plans.build(model, (x, DynamicCache()), tmp_path)
    with pytest.raises(aotc.Error, match=r"update gave a layer float32\[2, 1, 3, 2\], where its code needs"):
        aotc.attach(model, cache_dir=tmp_path)(x, Narrowing())


@pytest.mark.gpu
@pytest.mark.compiled
def test_steps_of_any_length_run_the_code_for_their_batch_size_on_a_gpu(gpu_cache):
    key = build_for_gpu(decoder(), gpu_cache, prompt(2, 5))
    need_gpu()
    model, eager = aotc.attach(decoder().cuda(), cache_dir=gpu_cache, key=key), decoder().cuda()
    for length, options in ((4, {}), (9, {}), (6, {"cache_implementation": "static"})):
        inputs = prompt(2, length, padded=1, device="cuda")
        expected = generate(eager, inputs, disable_compile=True, **options)
        assert_same(generate(model, inputs, **options), expected, 1e-3)
    assert (aotc.stats(model)["calls"]["2"], aotc.stats(model)["graph_captures"]) == (3 * 3 * (TOKENS - 1), 0)
