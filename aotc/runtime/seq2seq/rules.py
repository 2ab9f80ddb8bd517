"""Applies what a model's generation config says about which tokens may come next."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from aotc.bundle.errors import UsageError
from aotc.bundle.source import ModelFiles

_TOKEN_SETTINGS = (
    "decoder_start_token_id", "bos_token_id", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id",
    "suppress_tokens", "begin_suppress_tokens",
)  # fmt: skip


def generation_config(files: ModelFiles, vocab_size: int) -> dict[str, Any]:
    """The settings in generation_config.json. Older checkpoints keep them in config.json."""
    found = files.json("generation_config.json")
    tokens = {name: files.config.get(name) for name in _TOKEN_SETTINGS[:3]}
    given = found if isinstance(found, dict) else files.config
    config = {name: value for each in (tokens, given) for name, value in each.items() if value is not None}
    for name in _TOKEN_SETTINGS:
        if not all(isinstance(token, int) for token in as_list(config.get(name))):
            raise UsageError(
                f"the {name} of {files.name} is {config[name]!r}, not a token id or a list of them",
                "correct it in generation_config.json or config.json",
            )
    config.setdefault("decoder_start_token_id", config.get("bos_token_id"))
    if config["decoder_start_token_id"] not in range(vocab_size):
        raise UsageError(
            f"{files.name} has no decoder_start_token_id within its vocabulary",
            "set it in generation_config.json",
        )
    return config


def as_list(tokens: Any) -> list[Any]:
    """A setting that is nothing, one token or a list, as a list."""
    return [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]


class Rules:
    """The rules of one generation, whose first `prefix` tokens are given and which ends at `length`."""

    def __init__(self, config: Mapping[str, Any], prefix: int, length: int, ignore_eos: bool) -> None:
        self._config, self._prefix, self._length = config, prefix, length
        self.ends = [] if ignore_eos else as_list(config.get("eos_token_id"))
        newest = config.get("min_new_tokens")
        self._shortest = prefix + newest if newest else config.get("min_length", 0)
        # transformers lets a word that is only the end token through.
        self._bad_words = [w for w in config.get("bad_words_ids", ()) if len(w) > 1 or w[0] not in self.ends]

    def apply(self, logits: torch.Tensor, rows: Sequence[list[int]]) -> torch.Tensor:
        """The scores of the token after each of `rows`, which are equally long."""
        config, count = self._config, len(rows[0])
        scores = logits.float()
        forced = as_list(config.get("forced_bos_token_id")) if count == 1 else []
        if count == self._length - 1 and self.ends:
            forced = as_list(config.get("forced_eos_token_id")) or forced
        if forced:
            return torch.full_like(scores, -torch.inf).index_fill_(1, _within(forced, scores), 0)
        banned = [
            *as_list(config.get("suppress_tokens")),
            *(as_list(config.get("begin_suppress_tokens")) if count == self._prefix else ()),
            *(self.ends if count < self._shortest else ()),
        ]
        penalty = config.get("repetition_penalty", 1)
        for row, own in zip(rows, scores, strict=True):
            if penalty != 1:
                seen = own[row]
                own[row] = torch.where(seen < 0, seen * penalty, seen / penalty)
            if words := [*self._bad_words, *self._ngrams(row)]:
                ending = [word[-1] for word in words if len(word) == 1 or row[1 - len(word) :] == word[:-1]]
                own.index_fill_(0, _within(ending, scores), -torch.inf)
        return scores.index_fill_(1, _within(banned, scores), -torch.inf) if banned else scores

    def _ngrams(self, row: list[int]) -> list[list[int]]:
        size = self._config.get("no_repeat_ngram_size", 0)
        return [row[start : start + size] for start in range(len(row) - size + 1)] if size else []


def _within(tokens: Sequence[int], scores: torch.Tensor) -> torch.Tensor:
    known = [token for token in tokens if 0 <= token < scores.shape[1]]
    return torch.tensor(known, dtype=torch.long, device=scores.device)
