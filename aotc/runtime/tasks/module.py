"""Runs a module that traced whole, with no need of its source."""

from typing import Any

from aotc.cache.miss import phrase
from aotc.errors import CacheMiss
from aotc.ir.specs.programs import ModuleSpec
from aotc.modules.facts import changed_facts
from aotc.modules.modes import DEFAULT_DTYPE
from aotc.modules.signature import Signature
from aotc.modules.watch import Watch
from aotc.runtime.attach.live import Answers
from aotc.runtime.closing import Closable
from aotc.runtime.execute.inference import refuse_autocast, refuse_gradient, refuse_transforms
from aotc.runtime.execute.steps import bind_arg
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.family import FamilyRuntime


class Standalone(Closable):
    """A program that takes the eager module's arguments and gives its results."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.stats, self.manifest, self.device = rank.stats, rank.manifest, rank.device
        spec = rank.program("forward").spec_as(ModuleSpec)
        defaults = {key: bind_arg(value, rank.device)({}) for key, value in spec.defaults.items()}
        self._signature = Signature(spec.positional, defaults)
        facts = rank.manifest.identity.parts["forward"].facts
        _check_environment(facts)
        # A plan states its dtypes, so with no module to agree with it needs no default.
        self._answers = Answers({fact: built for fact, built in facts.items() if fact != DEFAULT_DTYPE})
        self._executor = rank.executor("forward", {}, replay=True)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        arguments = self._signature.bind(args, kwargs)
        refuse_autocast(self.device)
        refuse_transforms()
        refuse_gradient(arguments)
        self._answers.check()
        return self._executor.call(arguments)

    def warmup(self) -> None:
        """Opens every artifact. A CUDA graph is captured by the first call of its size."""
        self._rank.open_all()


def _check_environment(facts: dict[str, Any]) -> None:
    """Raises if an environment variable that the trace read is another here."""
    read = {fact: built for fact, built in facts.items() if "(module('os').environ._data[" in fact}
    if found := list(changed_facts(None, "", read, Watch())):
        raise CacheMiss(
            f"the environment is not as it was for the build, in {', '.join(map(phrase, found[:5]))}",
            "set it as it was, or build again",
        )


RUNTIME = FamilyRuntime(Standalone)
