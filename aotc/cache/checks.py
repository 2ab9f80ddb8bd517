"""What a manifest records of how each artifact was checked."""

from dataclasses import asdict, dataclass
from typing import Any

from aotc.cache.manifest import Manifest

RUN = "run"  # the artifact ran beside its steps
GRAPH = "graph"  # the builder could not run it, so the graph that it was made from ran on the CPU
NOT_CHECKED = "none"


@dataclass(frozen=True)
class Check:
    """How an artifact was checked, and `why` if it was not.

    `safer` says what was wrong with the first code, if the artifact had to be compiled with safer settings.
    """

    how: str
    why: str = ""
    safer: str = ""

    def record(self) -> dict[str, str]:
        """The fields that are set, as JSON data."""
        return {name: value for name, value in asdict(self).items() if value}

    @classmethod
    def of(cls, record: object) -> "Check":
        """The check that `record` wrote."""
        given = record if isinstance(record, dict) else {}
        return cls(str(given.get("how", NOT_CHECKED)), str(given.get("why", "")), str(given.get("safer", "")))


def artifact_checks(manifest: Manifest) -> dict[str, Check]:
    """The check of each of a bundle's artifacts, by file."""
    records = _section(manifest, "checks")
    return {file: Check.of(records.get(file)) for file in manifest.artifacts}


def rejected_pieces(manifest: Manifest) -> dict[str, str]:
    """The pieces that torch's kernels run because their code failed its check, each with how it failed."""
    return {piece: str(reason) for piece, reason in _section(manifest, "rejected").items()}


def _section(manifest: Manifest, name: str) -> dict[str, Any]:
    section = manifest.report.get(name)
    return section if isinstance(section, dict) else {}
