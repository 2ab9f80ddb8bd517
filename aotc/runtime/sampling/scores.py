"""Narrows scores to the tokens that may be sampled, and refuses scores from which none can be chosen."""

import math

import torch

from aotc.errors import Error, UsageError
from aotc.runtime.sampling.params import SamplingParams


def narrow(scores: torch.Tensor, params: SamplingParams, keep: int = 1) -> torch.Tensor:
    """`scores` at the temperature of `params`, with -inf for the tokens that its filters drop.

    At least `keep` tokens of each row stay, as sampled beams need.
    """
    scores = scores / params.temperature
    rows, width = scores.shape
    top_k = min(max(params.top_k or width, keep), width)
    top_p = params.top_p if params.top_p < 1 else math.inf
    lowest = lowest_kept(
        scores, scores.new_full((rows, 1), top_k, dtype=torch.long), scores.new_full((rows, 1), top_p)
    )
    likeliest = scores.topk(min(keep, width)).values
    lowest = lowest.maximum(likeliest[:, :1] + log_min_p(params)).minimum(likeliest[:, -1:])
    return scores.masked_fill(scores < lowest, -torch.inf)


def lowest_kept(scores: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Each row's lowest score that passes `top_k` and then `top_p`, in transformers' order."""
    ranked = scores.sort(-1, descending=True).values
    ranked = ranked.masked_fill(ranked < ranked.gather(1, top_k - 1), -torch.inf)
    short_of_p = (ranked.softmax(-1).cumsum(-1) < top_p.float()).sum(-1, keepdim=True)
    return ranked.gather(1, torch.minimum(short_of_p, top_k - 1))


def log_min_p(params: SamplingParams) -> float:
    """How far below the best score `min_p` lets a token's be, as a negative number."""
    return math.log(params.min_p) if params.min_p else -math.inf


def check_scores(scores: torch.Tensor) -> None:
    """Raises unless a token can be chosen from each row. It waits for the device."""
    for best in scores.amax(-1).tolist():
        if not math.isfinite(best):
            raise no_choice(best)


def no_choice(best: float) -> Error:
    """The error for a row of scores whose greatest, `best`, is not finite."""
    if best == -math.inf:
        return UsageError(
            "no token can come next: the score of every one is -inf, as it is when the settings ban them all",
            "loosen no_repeat_ngram_size, bad_words_ids, suppress_tokens or min_new_tokens",
        )
    return Error(
        f"no token can be chosen: the model's logits hold {'NaN' if math.isnan(best) else 'inf'}",
        "look for NaN or inf in the weights and the input; if float16 overflows, build with --dtype bfloat16",
    )
