import pytest
import torch

from aotc.errors import InputMismatch, UsageError
from aotc.layers.attention import user_backend
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.toy_decoder import CONTEXT, PLAIN, VOCAB, Toy, ToyRank, plain_attention, prompt


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_logits_equal_plain_attention_and_survive_later_calls(toy):
    model = Decoder(ToyRank(toy))
    ids = torch.tensor([prompt(30, 1), prompt(30, 2)])
    logits = model(input_ids=ids, use_cache=False, past_key_values=None).logits
    model(ids.flip(0))
    model.generate(prompt(4), 3)
    assert_close(logits, torch.stack([toy.logits(row) for row in ids]))
    assert_close(model(ids, logits_to_keep=2).logits, logits[:, -2:])


def test_padded_rows_keep_the_positions_that_eager_gives_them(toy):
    model = Decoder(ToyRank(toy))
    ids = prompt(9)
    batch = [[0] * 3 + ids, ids + [0] * 3, [0] * 12, [0] * 11 + ids[:1]]
    mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 9 + [0] * 3, [0] * 12, [0] * 11 + [1]])
    logits = model(batch, mask).logits
    assert_close(logits[0, 3:], toy.logits(ids, range(3, 12)))
    assert_close(logits[1, :9], toy.logits(ids))
    assert_close(logits[3, 11:], toy.logits(ids[:1], [11]))
    assert not logits[mask == 0].any()
    renumbered = model(batch, mask.bool(), position_ids=mask.cumsum(1) - 1).logits
    assert_close(renumbered[0, 3:], toy.logits(ids))


def test_a_gap_in_the_mask_is_honoured_without_a_window():
    toy = Toy([PLAIN])
    logits = Decoder(ToyRank(toy))([[4, 5, 6]], [[1, 0, 1]]).logits
    assert_close(logits[0, [0, 2]], toy.logits([4, 6], [0, 2]))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"input_ids": None}, "missing"),
        ({"input_ids": [1, 2]}, "2-D"),
        ({"input_ids": [[1, 2], [3]]}, "not an array"),
        ({"input_ids": torch.ones(1, 2)}, "torch.float32"),
        ({"input_ids": torch.zeros(0, 2, dtype=torch.int64)}, "empty"),
        ({"input_ids": [[VOCAB]]}, "vocabulary"),
        ({"input_ids": [[1] * (CONTEXT + 1)]}, "context length"),
        ({"attention_mask": [[1, 1]]}, "shape"),
        ({"attention_mask": [[1, 2, 2]]}, "other than 0 and 1"),
        ({"attention_mask": [[0, 0, 0]]}, "every token"),
        ({"attention_mask": [[1, 0, 1]]}, "gap"),
        ({"position_ids": [[0, 1, 0]]}, "count up"),
        ({"position_ids": [[198, 199, 200]]}, "holds 200"),
        ({"labels": [[1, 2, 3]]}, "labels"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"atention_mask": None}, "atention_mask"),
    ],
)
def test_a_call_that_cannot_be_honoured_is_refused(toy, arguments, says):
    with pytest.raises(InputMismatch, match=says):
        Decoder(ToyRank(toy))(**{"input_ids": [[1, 2, 3]], **arguments})


def test_autocast_is_refused(toy):
    with torch.autocast("cpu"), pytest.raises(InputMismatch, match="autocast"):
        Decoder(ToyRank(toy))([[1]])


def test_step_runs_whole_sequences_on_a_flat_batch(toy):
    model = Decoder(ToyRank(toy))
    first, second = prompt(20), prompt(3)
    logits = model.step(
        torch.tensor(first + second), torch.tensor([*range(20), *range(3)]), torch.tensor([22, 5])
    )
    assert_close(logits, torch.stack([toy.logits(second)[2], toy.logits(first)[5]]))
    assert model.step([1], [0], []).shape == (0, VOCAB)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (([1], [3], [0]), "count up from 0"),
        (([1, 2], [0], [0]), "2 token_ids"),
        (([1], [0], [1]), "logits_at"),
    ],
)
def test_step_refuses_a_bad_batch(toy, arguments, says):
    with pytest.raises(InputMismatch, match=says):
        Decoder(ToyRank(toy)).step(*arguments)


def test_an_engine_can_drive_step_with_its_own_kv_cache(toy):
    cache = {}

    def own(q, k, v, site, number, layout, sinks=None):
        assert layout.positions[0] == len(cache.get(number, [[]])[0])
        new = (q, k, v)
        cache[number] = (
            [torch.cat(pair) for pair in zip(cache[number], new, strict=True)] if number in cache else new
        )
        return plain_attention(*cache[number], sinks, site)[-len(q) :]

    model = Decoder(ToyRank(toy), attention=own)
    ids = prompt(12)
    model.step(ids[:10], range(10), [9])
    assert_close(model.step(ids[10:], [10, 11], [0, 1]), toy.logits(ids)[10:])


def test_a_registered_backend_serves_generate_from_the_store(toy, monkeypatch):
    def paged(q, k, v, site, number, layout, sinks=None):
        keys, values = layout.store.layers[number]
        parts = []
        for span in layout.spans:
            rows, slots = slice(span.row, span.row + span.length), layout.slots(span)
            keys[slots[span.cached :]], values[slots[span.cached :]] = k[rows], v[rows]
            queries = torch.cat([q.new_zeros(span.cached, *q.shape[1:]), q[rows]])
            parts.append(plain_attention(queries, keys[slots], values[slots], sinks, site)[span.cached :])
        return torch.cat(parts)

    monkeypatch.setattr(user_backend, "_registered", {})
    user_backend.register_attention("mine", paged)
    model = Decoder(ToyRank(toy), attention="mine")
    prompts = [prompt(3), prompt(18)]
    assert model.generate(prompts, 5) == [toy.greedy(ids, 5) for ids in prompts]
    assert_close(model([prompts[1]]).logits[0], toy.logits(prompts[1]))


def test_a_wrong_backend_is_named(toy):
    with pytest.raises(UsageError, match="paged, sdpa"):
        Decoder(ToyRank(toy), attention="flash")
    with pytest.raises(UsageError, match="'sdpa'"):
        user_backend.register_attention("sdpa", print)
    with pytest.raises(InputMismatch, match=r"\[1, 2, 8\].*not.*\[1, 4, 8\]"):
        Decoder(ToyRank(toy), attention=lambda q, k, *rest: k).generate([1])
