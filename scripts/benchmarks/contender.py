"""One way of running a decoder, in a process of its own. `decoder.py` starts it and talks to it in JSON lines."""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Generate = Callable[[list[list[int]], int], None]


def say(value: Any) -> None:
    print("=" + json.dumps(value), flush=True)


def load_aotc(job: dict[str, Any]) -> Generate:
    import aotc

    weights = "random" if job["random"] else None
    model = aotc.load(job["model"], device=job["device"], weights=weights, **job["load"])
    return lambda prompts, count: model.generate(prompts, count, ignore_eos=True)


def load_transformers(job: dict[str, Any]) -> Generate:
    from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig

    dtype, device = getattr(torch, job["dtype"]), job["device"]
    if job["random"]:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job["model"]), dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype).to(device)
    model.eval().generation_config.eos_token_id = None
    options: dict[str, Any] = {"do_sample": False, "pad_token_id": 0}
    if job["kind"] != "eager":
        config = CompileConfig(mode=job["mode"])
        config._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": config}

    def generate(prompts: list[list[int]], count: int) -> None:
        model.generate(torch.tensor(prompts, device=device), max_new_tokens=count, **options).tolist()

    return generate


def load_floor(job: dict[str, Any]) -> Generate:
    """No model: only what any runtime must do before its first token."""
    from safetensors.torch import load_file

    tensors = [tensor for path in job["checkpoint"] for tensor in load_file(path).values()]
    weights = [tensor.to(job["device"], getattr(torch, job["dtype"])) for tensor in tensors]
    weights.append(torch.ones(1, device=job["device"]))
    return lambda prompts, count: [weight.sum().item() for weight in weights] and None


def profile(run: Callable[[], None], count: int) -> list[Any]:
    """The kernels that take longest: name, launches and microseconds, for each new token."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)[:24]
    return [[e.key[:70], round(e.count / count, 1), round(e.device_time_total / count, 1)] for e in events]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    job, before = json.loads(sys.argv[1]), resident_bytes()
    generate = {"aotc": load_aotc, "floor": load_floor}.get(job["kind"], load_transformers)(job)
    numbers = random.Random(0)
    say(torch.cuda.memory_allocated() if job["device"] == "cuda" else resident_bytes() - before)
    for line in sys.stdin:
        batch, length, count, profiled = json.loads(line)
        prompts = [numbers.choices(range(10, 1000), k=length) for _ in range(batch)]
        if profiled:
            say(profile(lambda prompts=prompts, count=count: generate(prompts, count), count))
            continue
        started = time.perf_counter()
        generate(prompts, count)
        say(time.perf_counter() - started)


if __name__ == "__main__":
    main()
