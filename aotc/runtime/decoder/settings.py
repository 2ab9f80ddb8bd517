"""Reads what a decoder's generation config asks for: its end tokens, and rules that are not applied."""

from typing import TYPE_CHECKING

from aotc.bundle.errors import UsageError

if TYPE_CHECKING:
    from aotc.bundle.source import ModelFiles

# Settings with which transformers' greedy tokens are not the likeliest ones, and the values that mean off.
_RULES = {
    **dict.fromkeys(
        ("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beams"), (1,)
    ),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), (0,)),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"), ([],)),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty"), ([], {})),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),
}


def unapplied_rules(files: "ModelFiles | None") -> list[str]:
    """The settings in generation_config.json that change greedy tokens under transformers, and not here."""
    config = (files.json("generation_config.json") if files else None) or {}
    return [name for name, off in _RULES.items() if config.get(name) not in (None, *off)]


def end_tokens(files: "ModelFiles | None") -> frozenset[int]:
    """The ids that end a generation: those of generation_config.json, else those of config.json."""
    if files is None:
        return frozenset()
    for config in (files.json("generation_config.json"), files.config, files.config.get("text_config")):
        found = (config or {}).get("eos_token_id")
        if found is None:
            continue
        ids = found if isinstance(found, list) else [found]
        if not all(type(token) is int for token in ids):
            raise UsageError(
                f"the eos_token_id of {files.name} is {found!r}, not a token id or a list of them",
                "correct it in generation_config.json or config.json",
            )
        return frozenset(ids)
    return frozenset()
