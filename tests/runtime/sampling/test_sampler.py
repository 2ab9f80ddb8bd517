import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from aotc.runtime.device import Cpu
from aotc.runtime.sampling.nucleus import ValueCounts, lowest_on_host
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.sampler import Mode, Sampler, greatest, noise_key
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.capture import Capturing
from tests.support.toy_decoder import ToyRank, prompt

PROBABILITIES = torch.tensor([0.1, 0.4, 0.02, 0.25, 0.0, 0.15, 0.08])
DRAWS = 40_000


def draw(sampling, mode, probabilities=PROBABILITIES):
    sampler = Sampler(Cpu(torch.device("cpu")), 1, len(probabilities))
    sampler.assign(1, sampling, noise_key(5, np.arange(3)))
    slots = torch.ones(DRAWS, dtype=torch.int64)
    return sampler.choose(probabilities.log().expand(DRAWS, -1), slots, torch.arange(DRAWS), mode)


@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        (SamplingParams(1.0), range(7)),
        (SamplingParams(0.5), range(7)),
        (SamplingParams(2.0, top_k=3), [1, 3, 5]),
        (SamplingParams(1.0, top_k=1000), range(7)),
        (SamplingParams(1.0, top_p=0.7), [1, 3, 5]),
        (SamplingParams(1.0, top_k=3, top_p=0.7), [1, 3]),
        (SamplingParams(1.0, top_p=1e-9), [1]),
        (SamplingParams(1.0, min_p=0.3), [1, 3, 5]),
        (SamplingParams(0.5, min_p=0.3), [1, 3]),
        (SamplingParams(1.0, top_k=4, min_p=0.1), [0, 1, 3, 5]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(sampling, kept):
    expected = torch.zeros(7)
    expected[list(kept)] = PROBABILITIES[list(kept)] ** (1 / sampling.temperature)
    expected /= expected.sum()
    seen = draw(sampling, Mode.of(sampling)).bincount(minlength=7) / DRAWS
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()


def test_draws_at_neighbouring_positions_are_independent():
    tokens = draw(SamplingParams(1.0), Mode.RANDOM, torch.full((16,), 1 / 16))
    pairs = (tokens[:-1] * 16 + tokens[1:]).bincount(minlength=256)
    chi_square = ((pairs - DRAWS / 256) ** 2 / (DRAWS / 256)).sum()
    assert abs(chi_square - 255) < 4 * (2 * 255) ** 0.5


def test_a_row_is_unaffected_by_the_mode_that_other_rows_need():
    assert (draw(SamplingParams(), Mode.FILTERED) == 1).all()
    assert torch.equal(draw(SamplingParams(1.0), Mode.RANDOM), draw(SamplingParams(1.0), Mode.FILTERED))


FILTERS = [(k, p) for k in (1, 7, 900, 5000) for p in (1e-9, 0.3, 0.9, 0.995, 2.0)]


def varied_logits(spread, dtype):
    logits = torch.randn(len(FILTERS), 5000, generator=torch.Generator().manual_seed(0)) * spread
    logits[::3, ::2] = -torch.inf
    return logits.to(dtype)


@pytest.mark.parametrize("spread", [0.05, 1.0, 6.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_filters_keep_the_tokens_that_transformers_keeps_and_their_ties(spread, dtype):
    logits, temperature = varied_logits(spread, dtype), torch.full((len(FILTERS), 1), 0.7)
    best = logits.amax(1, keepdim=True)
    scores = (logits.float() - best) / temperature
    top_k, top_p = (torch.tensor(column)[:, None] for column in zip(*FILTERS, strict=True))
    found = [lowest_on_host(scores, top_k, top_p.double())]
    if dtype != torch.float32:
        found.append(ValueCounts(dtype, logits.device).lowest(logits, best, temperature, top_k, top_p))
    for row, (k, p) in enumerate(FILTERS):
        theirs = TopKLogitsWarper(k)(None, scores[row, None].double())
        theirs = TopPLogitsWarper(p)(None, theirs) if p < 1 else theirs
        expected = scores[row] >= theirs[theirs.isfinite()].min()
        for lowest in found:
            assert torch.equal((scores[row] >= lowest[row]) & scores[row].isfinite(), expected), (k, p)


@pytest.mark.parametrize("spread", [1.0, 6.0])
def test_every_way_of_filtering_draws_the_tokens_that_sorting_does(spread):
    logits, slots = varied_logits(spread, torch.bfloat16), torch.arange(len(FILTERS))
    logits[1, 0] = torch.nan  # That row's token means nothing, but it must not disturb the others.
    drawn = []
    for device, given in ((Capturing, logits.float()), (Capturing, logits), (Cpu, logits)):
        sampler = Sampler(device(torch.device("cpu")), len(FILTERS), logits.shape[1])
        for slot, (k, p) in enumerate(FILTERS):
            sampler.assign(slot, SamplingParams(1.3, top_k=k, top_p=p), noise_key(slot, np.arange(3)))
        steps = [sampler.choose(given, slots, torch.full_like(slots, at), Mode.FILTERED) for at in range(8)]
        drawn.append(torch.stack(steps)[:, slots != 1])
    assert torch.equal(drawn[0], drawn[1]) and torch.equal(drawn[0], drawn[2])
    assert len(drawn[0].unique()) > 20


def test_a_seed_fixes_the_tokens_and_without_one_they_differ(toy):
    model = Decoder(ToyRank(toy))

    def sample(prompts, **options):
        return model.generate(prompts, 12, temperature=3.0, **options)

    assert sample(prompt(4), seed=1) == sample([prompt(7), prompt(4)], seed=1)[1] != sample(prompt(4), seed=2)
    samples = [*sample([prompt(4)] * 2), sample(prompt(4))]
    assert len(set(map(tuple, samples))) == 3


@pytest.mark.parametrize("options", [{"temperature": 0, "top_k": 5}, {"temperature": 1e-300}, {"top_k": 1}])
def test_sampling_with_no_room_for_chance_is_greedy(toy, options):
    assert Decoder(ToyRank(toy)).generate(prompt(4), 8, **options) == toy.greedy(prompt(4), 8)


@pytest.mark.parametrize("width", [128, 1024, 1001])
def test_two_passes_find_the_first_greatest_logit(width):
    logits = torch.randint(40, (9, width), generator=torch.Generator().manual_seed(0)).bfloat16()
    best = logits.new_empty(9)
    assert torch.equal(greatest(logits, best), logits.argmax(-1))
    assert torch.equal(best, logits.amax(-1))
