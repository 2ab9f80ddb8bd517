"""Compares a tiny random model of each of transformers' causal types with eager, and builds it in bfloat16.

    python scripts/sweep/run.py [--write] [MODEL_TYPE...]

It exits with 1 if any type gives a wrong result, or fails with anything but an aotc.Error.
"""

import argparse
import collections
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from apart import apart, prepare
from table import MATCHES, cause, with_results
from tiny import VOCAB, causal_types, save_tiny

import aotc

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
WRONG, CRASHES, NO_REFERENCE = (
    "differs from eager",
    "crashes",
    "not compared: its tiny model fails in eager mode",
)
LENGTHS, NEW_TOKENS, TOLERANCE = (21, 1, 6), 10, 1e-3


class Outcome(NamedTuple):
    """A row of the manual's table, and the details for the terminal."""

    result: str
    detail: str


@torch.no_grad()
def eager_answers(kind, folder, prompts):
    """The logits of the first prompt, and the tokens that follow each prompt when it is alone."""
    eager = save_tiny(kind, folder)
    eager.generation_config.eos_token_id = None
    logits = eager(input_ids=prompts[0][None], use_cache=False).logits
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    tokens = []
    for prompt in prompts:
        inputs = {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt)[None]}
        whole = eager.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        tokens.append(whole[0, len(prompt) :].tolist())
    return logits, tokens


def compare(kind, root):
    folder, cache = root / kind, root / "cache"
    generator = torch.Generator().manual_seed(0)
    # The first and the last ids may be special tokens.
    prompts = [torch.randint(8, VOCAB - 8, (length,), generator=generator) for length in LENGTHS]
    try:
        logits, tokens = eager_answers(kind, folder, prompts)
    except Exception as error:
        return Outcome(NO_REFERENCE, repr(error))
    refused = "refused"
    try:
        aotc.build(folder, cache_dir=cache, level=0, target="cpu", dtype="float32")
        with aotc.load(folder, cache_dir=cache, device="cpu") as model:
            distance = (model(input_ids=prompts[0][None]).logits - logits).abs().max() / logits.abs().max()
            generated = model.generate([each.tolist() for each in prompts], NEW_TOKENS, ignore_eos=True)
        detail = f"logits within {distance:.0e}, {'the same' if generated == tokens else 'other'} tokens"
        if not distance < TOLERANCE or generated != tokens:
            return Outcome(WRONG, detail)
        refused = "matches in float32, and is refused in bfloat16"
        aotc.build(folder, cache_dir=cache, level=0, target="cpu", dtype="bfloat16")
    except aotc.Error as error:
        message = error.message.replace(f"{root}/", "")
        return Outcome(f"{refused}: {cause(message)}", message)
    except Exception as error:
        return Outcome(CRASHES, repr(error))
    return Outcome(MATCHES, detail)


def compare_apart(kind):
    try:
        return apart(compare, kind)
    except ChildProcessError as error:
        return Outcome(CRASHES, str(error))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="by default, every causal type")
    parser.add_argument("--write", action="store_true", help="put each result into docs/families.md")
    arguments = parser.parse_args()
    if unknown := [kind for kind in arguments.kinds if kind not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no model type {unknown[0]!r}")
    prepare()
    kinds = arguments.kinds or causal_types()
    if len(kinds) > 1:
        # This does the imports once, for all the forks.
        with tempfile.TemporaryDirectory() as root:
            compare("llama", Path(root))
    counts = collections.Counter()
    for kind in kinds:
        result, detail = compare_apart(kind)
        verdict = result.partition(":")[0]
        counts[verdict] += 1
        print(f"{kind:28} {verdict}: {' '.join(detail.split())[:400]}", flush=True)
        if arguments.write:
            PAGE.write_text(with_results(PAGE.read_text(), {kind: result}))
    print("; ".join(f"{verdict}: {count}" for verdict, count in counts.most_common()))
    return 1 if counts[WRONG] or counts[CRASHES] else 0


if __name__ == "__main__":
    raise SystemExit(main())
