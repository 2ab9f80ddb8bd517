"""Times a vision tower the size of Qwen2.5-VL-3B's, with random weights, beside eager and torch.compile."""

import argparse
import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import add_cache, add_gate, pass_gate, print_table

import aotc
from aotc.bench.timing import in_turns, seconds_per_call

_CONFIG = Path(__file__).parents[1] / "configs/qwen2.5-vl-3b-tower"


def one_call_attention(module: Any, q: Any, k: Any, v: Any, **options: Any) -> Any:
    """All windows in one call of the kernel that aotc uses, as transformers does with flash-attn."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    bounds, longest = options["cu_seq_lens_q"], int(options["max_length_q"])
    out = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, False, False, scale=options["scaling"]
    )
    return out[0][None], None


def peers(tower: Any, has_gpu: bool, compiled: bool) -> dict[str, Any]:
    """transformers' tower, as it is and as users speed it up."""
    towers = {"eager": tower}
    if compiled:
        towers["torch.compile"] = copy.deepcopy(tower)
        # Block by block: the tower's own forward reads the grid on the host, so it does not trace whole.
        for block in towers["torch.compile"].blocks:
            block.compile(dynamic=False)
    if has_gpu:
        flash = towers["eager, variable-length attention"] = copy.deepcopy(tower)
        transformers.AttentionInterface.register("flash_in_one_call", one_call_attention)
        flash.config._attn_implementation = "flash_in_one_call"
    return towers


@torch.no_grad()
def measure(args: argparse.Namespace, cache: str, key: str) -> None:
    """Warms every contender up, and then times them in turns."""
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if has_gpu else "cpu")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(args.model)
    with device:
        eager = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    tower, vision = eager.model.visual, config.vision_config
    side = args.side // (vision.patch_size * vision.spatial_merge_size) * vision.spatial_merge_size
    grid = torch.tensor([[1, side, side]] * args.images, device=device)
    pixels = torch.randn(args.images * side**2, tower.patch_embed.proj.weight[0].numel(), device=device)
    calls: dict[str, Callable[[], Any]] = {
        name: lambda peer=peer: peer(pixels, grid_thw=grid).pooler_output
        for name, peer in peers(tower, has_gpu, not args.no_torch_compile).items()
    }
    model = aotc.load(args.model, cache_dir=cache, key=key, weights=eager.state_dict())
    calls["aotc"] = partial(model.image_features, pixels, image_grid_thw=grid)
    results = {name: call() for name, call in calls.items()}
    exact = copy.deepcopy(tower).float()(pixels, grid_thw=grid).pooler_output

    wait = torch.cuda.synchronize if has_gpu else lambda: None
    for call in calls.values():
        seconds_per_call(call, 2, wait)
    pass_gate(args.wait_for)
    seconds = in_turns({name: partial(seconds_per_call, call, 3, wait) for name, call in calls.items()}, 5)
    errors = {name: (result.float() - exact).norm() / exact.norm() for name, result in results.items()}
    print_table(
        f"Vision tower, bfloat16, {args.images} x {side * vision.patch_size}² pixels, {len(pixels)} patches, "
        f"on {torch.cuda.get_device_name() if has_gpu else 'the CPU'}",
        ["", "ms", "times eager", "distance from float32"],
        [
            [n, f"{1000 * s:.1f}", f"{seconds['eager'] / s:.2f}", f"{errors[n]:.4f}"]
            for n, s in seconds.items()
        ],
    )


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(_CONFIG), help="a folder with a qwen2_5_vl config.json")
    parser.add_argument("--side", type=int, default=896, help="each image's width and height, in pixels")
    parser.add_argument("--images", type=int, default=1)
    add_cache(parser)
    parser.add_argument("--no-torch-compile", action="store_true", help="leave out the peer that compiles")
    add_gate(parser)
    args = parser.parse_args()
    if args.build_for and not args.cache_dir:
        parser.error("--build-for needs --cache-dir")
    with tempfile.TemporaryDirectory() as temporary:
        cache = args.cache_dir or temporary
        # The tower has only dynamic code, which is all that -O1 builds.
        (key,) = aotc.build(
            args.model, cache_dir=cache, dtype="bfloat16", level=1, target=args.build_for
        ).keys
        if not args.build_for:
            measure(args, cache, key)


if __name__ == "__main__":
    main()
