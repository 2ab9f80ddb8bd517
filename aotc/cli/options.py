"""The flags that several commands share: build options, and what narrows a lookup."""

from collections.abc import Callable

import click

from aotc.cli import completion
from aotc.families import task_heads
from aotc.platform.target import LOCAL
from aotc.recipes.options import ATTENTION_BACKENDS
from aotc.recipes.recipe import Recipe
from aotc.recipes.weight_formats import FORMATS

Command = Callable[..., None]

# Values are left as text: flags, keywords and recipes are all checked in aotc.recipes.options.
_BUILD_OPTIONS = [
    click.option("--tp", metavar="N", help="Tensor-parallel ranks."),
    click.option("--pp", metavar="N", help="Pipeline stages."),
    click.option(
        "--batch-sizes",
        metavar="1,2,4,8",
        help="Batch sizes that get specialized code. Other sizes run on dynamic-shape code.",
    ),
    click.option(
        "--dtype", metavar="D", shell_complete=completion.dtypes, help="float32, bfloat16 or float16."
    ),
    click.option(
        "-O",
        "--level",
        metavar="0..3",
        help="0: trace only. 1: dynamic-shape code. 2 (default): also code for each batch size. "
        "3: also tune on the GPU.",
    ),
    click.option(
        "--task",
        metavar="T",
        shell_complete=completion.words(tuple(task_heads())),
        help=f"One of {', '.join(task_heads())}. Default: read from the config.",
    ),
    click.option(
        "--attention",
        metavar="B",
        shell_complete=completion.words(ATTENTION_BACKENDS),
        help="The attention backend: paged (default), sdpa, or one that you register.",
    ),
    click.option(
        "--quantize",
        metavar="Q",
        shell_complete=completion.words((*FORMATS, "none")),
        help=f"Store weights as {', '.join(FORMATS)} or none.",
    ),
    click.option("--lora-rank", metavar="R", help="Allow LoRA adapters up to this rank."),
    click.option(
        "--recipe",
        metavar="NAME|FILE",
        shell_complete=completion.recipes,
        help="A YAML file of build options, or cpu, gpu-latency or gpu-throughput. Flags override it.",
    ),
]
model_option = click.option(
    "--model",
    metavar="X",
    required=True,
    shell_complete=completion.files,
    help="A Hugging Face name, or a folder that holds config.json.",
)
trust_option = click.option(
    "--trust-remote-code", is_flag=True, help="Run the Python files that come with a Hugging Face model."
)
models_option = click.option(
    "--model",
    metavar="X",
    multiple=True,
    callback=lambda _context, _option, values: values or None,
    shell_complete=completion.files,
    help="A Hugging Face name, a folder that holds config.json, or file.py:func. May be repeated.",
)


def targets_option(text: str) -> Callable[[Command], Command]:
    """--target, which may be repeated or hold a list, as `--target a,b --target c` does."""
    return click.option(
        "--target",
        metavar="T",
        multiple=True,
        callback=lambda _context, _option, values: ",".join(values) if values else None,
        shell_complete=completion.targets,
        help=text,
    )


def build_options(command: Command) -> Command:
    """Adds the build options other than the model and the target, and --recipe."""
    for option in reversed(_BUILD_OPTIONS):
        command = option(command)
    return command


def pin_options(command: Command) -> Command:
    """Adds --device, --key and --digest."""
    command = click.option(
        "--digest", metavar="SHA256", help="Take only the bundle with this digest, which aotc build prints."
    )(command)
    command = click.option(
        "--key", metavar="KEY", shell_complete=completion.keys, help="Take only this bundle."
    )(command)
    return click.option(
        "--device",
        metavar="D",
        shell_complete=completion.words(LOCAL),
        help="cpu, cuda or cuda:N. Default: a GPU if a bundle matches it, else the CPU.",
    )(command)


def load_options(command: Command) -> Command:
    """Adds the flags of a command that loads a model: its weights, its context, and which bundle to take."""
    options: list[Callable[[Command], Command]] = [
        click.option(
            "--weights",
            metavar="DIR",
            shell_complete=completion.files,
            help="Take the weights, and any tokenizer and settings, from this folder.",
        ),
        click.option(
            "--lora",
            metavar="DIR",
            shell_complete=completion.files,
            help="Load this peft adapter. The bundle must have been built with --lora-rank.",
        ),
        click.option(
            "--max-model-len", metavar="N", type=click.IntRange(min=1), help="Cap the context length."
        ),
        targets_option("Take only a bundle that can run on this hardware."),
        build_options,
        pin_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def describe_recipe(recipe: Recipe) -> str:
    """A recipe in one line, without the options that are off."""
    parts = [recipe.dtype, f"-O{recipe.level}"]
    parts += [f"batch sizes {','.join(map(str, recipe.batch_sizes))}"] if recipe.batch_sizes else []
    parts += [f"{name} {getattr(recipe, name)}" for name in ("tp", "pp") if getattr(recipe, name) > 1]
    for name in ("quantize", "attention", "lora_rank", "cuts", "no_cuts", "compilable", "eager"):
        if value := getattr(recipe, name):
            parts.append(f"{name} {','.join(value) if isinstance(value, tuple) else value}")
    return ", ".join(parts)
