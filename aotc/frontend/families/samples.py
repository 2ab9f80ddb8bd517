"""The samples on which `aotc verify` compares a loaded model with the eager one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from aotc.hf.files import ModelFiles

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

LENGTH = 9
TEXT = "Name three rivers."


@dataclass(frozen=True)
class ModelPair:
    """What `aotc.load` returned, and transformers' model. With no `tokenizer`, they are given no text."""

    loaded: Any
    eager: "PreTrainedModel"
    tokenizer: "PreTrainedTokenizerBase | None"
    files: ModelFiles


@dataclass(frozen=True)
class SampleInputs:
    """The keyword arguments of one call of both models. Every output that both give is compared."""

    tensors: dict[str, torch.Tensor]


@dataclass(frozen=True)
class SamplePrompt:
    """Token ids that both models continue greedily.

    If they came from `text`, the loaded model must encode that to the same ids, in its template if `chat`.
    """

    ids: list[int]
    text: str | None = None
    chat: bool = False


@dataclass(frozen=True)
class SampleResult:
    """What one of the loaded model's methods gave, and what it should have. `what` names it to the user."""

    what: str
    actual: torch.Tensor
    expected: torch.Tensor


Sample: TypeAlias = SampleInputs | SamplePrompt | SampleResult


def batch_sizes(pair: ModelPair) -> list[int]:
    """A size that only the dynamic code serves, and then each size that was compiled for."""
    sizes = pair.loaded.manifest.recipe.batch_sizes
    return [next(size for size in range(2, len(sizes) + 3) if size not in sizes), *sizes]


def random_tokens(pair: ModelPair, batch: int, length: int) -> torch.Tensor:
    """Token ids that mean nothing special to the model."""
    config = pair.eager.config
    special = [value for name, value in vars(config).items() if name.endswith(("token_id", "token_index"))]
    plain = [token for token in range(min(config.get_text_config().vocab_size, 4096)) if token not in special]
    return torch.tensor(plain)[torch.randint(len(plain), (batch, length))]


def token_batches(pair: ModelPair) -> Iterator[torch.Tensor]:
    """Ids for a decoder, whose batch size counts tokens: whole prompts first, and then one token a row."""
    dynamic, *fixed = batch_sizes(pair)
    yield random_tokens(pair, dynamic, LENGTH)
    for size in fixed:
        yield random_tokens(pair, size, 1)


def padded_inputs(pair: ModelPair, batch: int) -> dict[str, torch.Tensor]:
    """An encoder's inputs. Where they are tokens, every row but the first is padded."""
    main = pair.eager.main_input_name
    if main != "input_ids":
        return {main: torch.randn(batch, *pair.loaded.input_shape[1:])}
    length = min(LENGTH, pair.loaded.max_length or LENGTH)
    ids, mask = random_tokens(pair, batch, length), torch.ones(batch, length, dtype=torch.long)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def text_prompts(
    pair: ModelPair, content: object = TEXT, template: str | None = None
) -> Iterator[SamplePrompt]:
    """`TEXT` as it is, and as the `content` of a message, in `template` or else in the tokenizer's."""
    tokenizer = pair.tokenizer
    if tokenizer is None or pair.eager.main_input_name != "input_ids":
        return
    yield SamplePrompt(tokenizer(TEXT)["input_ids"], TEXT)
    if template or tokenizer.chat_template:
        messages = [{"role": "user", "content": content}]
        chat = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, return_dict=True
        )
        if ids := chat["input_ids"]:
            yield SamplePrompt(ids, TEXT, chat=True)
