"""Times attached models of timm and diffusers, and their cold builds, beside torch.compile and eager.

The weights are random. Each build, and each first call of torch.compile, has a new process and empty caches.
"""

import argparse
import copy
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from harness import add_gate, pass_gate, print_table

import aotc
from aotc.bench.timing import in_turns, seconds_per_call

Case: TypeAlias = tuple[torch.nn.Module, dict[str, torch.Tensor]]
CONFIGS = Path(__file__).parents[1] / "configs"
# aotc's result may be this many times as far from float32's as eager's own is.
MOST_ERROR = 2


def classifier(name: str) -> Case:
    import timm

    # By default each residual branch starts as zero, which would hide a wrong one.
    options = {"zero_init_last": False} if name.startswith("resnet") else {"ls_init_value": 0.5}
    return timm.create_model(name, **options), {"x": torch.randn(8, 3, 224, 224)}


def unet() -> Case:
    from diffusers import UNet2DConditionModel

    call = {
        "sample": torch.randn(2, 4, 64, 64),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(2, 77, 768),
    }
    return UNet2DConditionModel(**config("sd-1.5-unet")), call


def flux() -> Case:
    """One step of an image of 1,024 by 1,024 pixels."""
    from diffusers import FluxTransformer2DModel

    call = {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(64.0), torch.arange(64.0)),
        "txt_ids": torch.zeros(512, 3),
    }
    return FluxTransformer2DModel(**config("flux-12-blocks")), call


MODELS: dict[str, Callable[[], Case]] = {
    "resnet50": partial(classifier, "resnet50"),
    "convnext_base": partial(classifier, "convnext_base"),
    "unet": unet,
    "flux": flux,
}


def config(name: str) -> dict[str, Any]:
    return json.loads((CONFIGS / name / "config.json").read_text())


def make(name: str, device: str) -> Case:
    torch.manual_seed(0)
    with torch.device(device):
        model, call = MODELS[name]()
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return model.eval().to(dtype), cast(call, dtype)


def cast(call: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in call.items()}


def result_of(model: Callable[..., Any], call: dict[str, torch.Tensor]) -> torch.Tensor:
    result = model(**call)
    return getattr(result, "sample", result).to(torch.float32, copy=True)


def build_seconds(name: str, device: str, folder: str) -> float:
    model, call = make(name, device)
    started = time.perf_counter()
    aotc.build(model, call, cache_dir=Path(folder, "cache"))
    return time.perf_counter() - started


@torch.no_grad()
def time_calls(name: str, device: str, folder: str, gate: Path | None) -> tuple[float, dict[str, float]]:
    """The seconds of torch.compile's first call, and then those of each contender's calls."""
    model, call = make(name, device)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    exact = result_of(copy.deepcopy(model).float(), cast(call, torch.float32))
    model(**call)  # so that torch.compile does not pay for starting the device's libraries
    started = time.perf_counter()
    compiled = torch.compile(model, mode="reduce-overhead" if device == "cuda" else None)
    compiled(**call)
    wait()
    first_call = time.perf_counter() - started
    attached = aotc.attach(copy.deepcopy(model), cache_dir=Path(folder, "cache"))
    models = {"aotc": attached, "torch.compile": compiled, "eager": model}
    errors = {
        title: max(float((result_of(each, call) - exact).norm() / exact.norm()) for _ in range(4))
        for title, each in models.items()
    }
    print(f"{name}'s distance from float32:", *[f"{title} {error:.2g}" for title, error in errors.items()])
    if not errors["aotc"] <= MOST_ERROR * errors["eager"] + 1e-4:
        raise SystemExit(f"aotc's result for {name} is wrong")
    if fallbacks := aotc.stats(attached)["fallbacks"]:
        raise SystemExit(f"{name} fell back to eager: {fallbacks}")
    pass_gate(gate)
    count = max(int(0.2 / seconds_per_call(partial(model, **call), 1, wait)), 2)
    timers = {
        title: partial(seconds_per_call, partial(m, **call), count, wait) for title, m in models.items()
    }
    return first_call, in_turns(timers, 7)


def in_new_process(function: Callable[..., Any], folder: str, *args: object) -> Any:
    """Every cache of both compilers, and aotc's precompiled headers, go to `folder`."""
    os.environ |= {"TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add_gate(parser)
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            given = name, arguments.device, folder
            build = in_new_process(build_seconds, folder, *given)
            print(f"\n{name} was built in {build:.1f} s", flush=True)
            first_call, seconds = in_new_process(time_calls, folder, *given, arguments.wait_for)
        ours, theirs, eager = (1e3 * each for each in seconds.values())
        rows = [
            ("ms a call", f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}", f"{eager:.3f}"),
            (
                "s to build, or to make a first call",
                f"{build:.1f}",
                f"{first_call:.1f}",
                f"{build / first_call:.2f}",
                "",
            ),
        ]
        print_table(f"{name}, on {arguments.device}", ("", "aotc", "torch.compile", "ratio", "eager"), rows)


if __name__ == "__main__":
    main()
