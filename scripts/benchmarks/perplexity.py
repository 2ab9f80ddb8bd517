"""Measures a decoder's perplexity with each value of `--quantize`, beside that of its unquantized bundle."""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from harness import print_table

import aotc


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's language reference")
    parser.add_argument("--formats", default="int8,fp8,int4")
    parser.add_argument("--windows", type=int, default=8, help="how many, spread evenly over the text")
    parser.add_argument("--tokens", type=int, default=512, help="in each window")
    parser.add_argument("-O", dest="level", type=int, default=0)
    parser.add_argument("--cache-dir", type=Path, help="build here, and not in a new folder")
    return parser.parse_args()


def windows_of(ids: list[int], count: int, tokens: int) -> torch.Tensor:
    if len(ids) < count * tokens:
        raise SystemExit(f"the text has {len(ids)} tokens, and the windows need {count * tokens}")
    return torch.tensor(ids).unfold(0, tokens, len(ids) // count)[:count]


def main() -> None:
    arguments = parse()
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    found, windows = {}, None
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("none", *arguments.formats.split(",")):
            options = {"cache_dir": arguments.cache_dir or scratch, "quantize": name}
            aotc.build(arguments.model, target=arguments.device, level=arguments.level, **options)
            model = aotc.load(arguments.model, device=arguments.device, **options)
            if windows is None:
                windows = windows_of(model.encode(text), arguments.windows, arguments.tokens)
            losses = [
                torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1].float().cpu(), ids[1:])
                for ids in windows
            ]
            found[name] = math.exp(sum(losses) / len(losses))
            del model
    rows = [(name, f"{value:.2f}", f"{value / found['none'] - 1:+.1%}") for name, value in found.items()]
    title = f"{arguments.model}, on {arguments.windows} windows of {arguments.tokens} tokens"
    print_table(title, ("--quantize", "perplexity", "change"), rows)


if __name__ == "__main__":
    main()
