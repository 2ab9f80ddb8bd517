"""Names the files that belong together beside a model's weights, and says whose a fine-tune uses."""

from dataclasses import dataclass, field
from pathlib import Path

from aotc.hf.files import ModelFiles

# transformers looks for these whatever the tokenizer's class.
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# Each class of tokenizer reads a few of these.
VOCABULARIES = (
    "vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
    "sentencepiece.model", "spm.model", "spm_char.model", "source.spm", "target.spm", "target_vocab.json",
    "vocab-src.json", "vocab-tgt.json", "bpe.codes", "dict.txt", "tekken.json", "tiktoken.model",
    "prophetnet.tokenizer", "entity_vocab.json", "emoji.json", "normalizer.json", "byte_maps.json",
    "word_shape.json", "word_pronunciation.json",
)  # fmt: skip
NAMED_TEMPLATE = "additional_chat_templates/default.jinja"
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_TEMPLATE = "chat_template.json"
GENERATION = "generation_config.json"


@dataclass(frozen=True)
class TunedFiles(ModelFiles):
    """The files beside other weights for the model `base`. A part that is not among them is `base`'s."""

    base: ModelFiles = field(kw_only=True)

    def find(self, filename: str) -> Path | None:
        find_here = super().find
        if path := find_here(filename):
            return path
        return None if any(map(find_here, _signs_of_part(filename))) else self.base.find(filename)


def _signs_of_part(filename: str) -> tuple[str, ...]:
    """The files that show that a folder holds the part to which `filename` belongs."""
    if filename in (*TOKENIZER, *VOCABULARIES, NAMED_TEMPLATE) or filename.startswith("tokenizer."):
        return ("tokenizer.json", *VOCABULARIES)
    if filename == PROCESSOR_TEMPLATE:
        return ("chat_template.jinja",)
    if filename in PROCESSOR:
        return PROCESSOR
    if filename in (GENERATION, "config.json"):
        return ("config.json",)
    return ("modules.json",)
