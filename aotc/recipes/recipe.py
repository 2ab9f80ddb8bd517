"""The resolved options of one build."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """Every option of a build but its model and target, with the defaults filled in.

    `cuts` and `no_cuts` name operators to add to and take from the cuts. `compilable` and `eager` name
    classes. A `task` of None is read from the model's config.
    """

    dtype: str
    tp: int = 1
    pp: int = 1
    batch_sizes: tuple[int, ...] = (1,)
    level: int = 2
    task: str | None = None
    attention: str | None = None
    quantize: str | None = None
    lora_rank: int = 0
    cuts: tuple[str, ...] = ()
    no_cuts: tuple[str, ...] = ()
    compilable: tuple[str, ...] = ()
    eager: tuple[str, ...] = ()

    @property
    def ranks(self) -> int:
        """How many processes run the bundle."""
        return self.tp * self.pp
