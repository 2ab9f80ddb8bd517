"""One way of running a decoder, in a separate process. `race` starts it and talks to it in JSON lines."""

import json
import os
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

import torch

import aotc
from aotc.bench import answers
from aotc.bench.compat import COMPILE_ON_ANY_DEVICE
from aotc.bench.race import Job, KernelTime
from aotc.bench.timing import seconds_per_call
from aotc.compat.patches import install
from aotc.errors import Error
from aotc.platform.parent import end_with_parent

Generate: TypeAlias = Callable[[list[list[int]], int], object]
# Ids that even the smallest vocabulary has.
_TOKENS = range(3, 64)


def _load_aotc(job: Job) -> Generate:
    options = {"weights": "random", **job["load"]} if job["random"] else job["load"]
    model = aotc.load(job["model"], device=job["device"], **options)
    return partial(model.generate, temperature=0, ignore_eos=True)


def _load_transformers(job: Job) -> Generate:
    import transformers

    transformers.logging.disable_progress_bar()
    dtype, device = getattr(torch, job["dtype"]), job["device"]
    name, _, revision = (job["model"], "", "") if Path(job["model"]).is_dir() else job["model"].partition("@")
    trust = {"trust_remote_code": job["trusted"]}
    config = transformers.AutoConfig.from_pretrained(name, revision=revision or None, **trust)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    if job["random"]:
        with torch.device(device):
            model = auto.from_config(config, dtype=dtype, **trust)
    else:
        model = auto.from_pretrained(name, revision=revision or None, dtype=dtype, **trust).to(device)
    model.eval().generation_config.eos_token_id = None
    options: dict[str, object] = {"do_sample": False, "num_beams": 1, "pad_token_id": 0}
    if job["kind"] == "compile":
        install([COMPILE_ON_ANY_DEVICE])
        compiling = transformers.CompileConfig(mode=job["mode"])
        options |= {"cache_implementation": "static", "compile_config": compiling}
    return lambda prompts, count: model.generate(
        torch.tensor(prompts, device=device), max_new_tokens=count, **options
    ).tolist()


def _load_floor(job: Job) -> Generate:
    """No model: only what any runtime must do before its first token, which is to read every weight."""
    from safetensors.torch import load_file

    tensors = [tensor for path in job["checkpoint"] for tensor in load_file(path).values()]
    weights = [tensor.to(job["device"]).reshape(-1) for tensor in (*tensors, torch.ones(1))]
    return lambda prompts, count: [weight.view(torch.uint8).amax().item() for weight in weights]


def _kernels(run: Callable[[], object], count: int) -> list[KernelTime]:
    """The GPU kernels that take longest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)[:24]
    return [
        KernelTime(e.key[:70], round(e.count / count, 1), round(e.device_time_total / count, 1))
        for e in events
    ]


def _bytes_in_use(device: str, reserved: bool = False) -> int:
    if device == "cuda":
        return torch.cuda.memory_reserved() if reserved else torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _serve(job: Job) -> None:
    before, numbers = _bytes_in_use(job["device"]), random.Random(0)
    generate = {"aotc": _load_aotc, "floor": _load_floor}.get(job["kind"], _load_transformers)(job)
    loaded_bytes = _bytes_in_use(job["device"]) - before
    for line in sys.stdin:
        batch, length, count, shared, profiled = json.loads(line)
        start = numbers.choices(_TOKENS, k=shared)
        prompts = [start + numbers.choices(_TOKENS, k=length - shared) for _ in range(batch)]
        call = partial(generate, prompts, count)
        result = _kernels(call, count) if profiled else seconds_per_call(call, 1)
        used_bytes = _bytes_in_use(job["device"], reserved=True) - before
        # A weight that is mapped from its file counts only once it has been read.
        sizes = {
            "loaded_bytes": used_bytes if job["device"] == "cpu" else loaded_bytes,
            "used_bytes": used_bytes,
        }
        answers.send(result=result, **sizes)


if __name__ == "__main__":
    end_with_parent()
    try:
        _serve(json.loads(sys.argv[1]))
    except Exception as error:
        message = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        answers.send(error=message, hint=getattr(error, "hint", None))
