"""What the simulator finds in a foreign kernel."""

import json
from dataclasses import dataclass, fields
from typing import Any, Literal


@dataclass(frozen=True)
class ReportLine:
    """What some threads did, and where. `file` is "the PTX" if that has no line information."""

    file: str
    line: int
    text: str
    block: int
    role: str

    def __str__(self) -> str:
        who = repr(self.role) if self.role else "a thread"
        return f"{self.file}:{self.line}: {who} of block {self.block} {self.text}"


@dataclass(frozen=True)
class Report:
    """One finding. `kind` is such as "global-race", and `seed` replays its schedule."""

    kind: str
    level: Literal["error", "warning"]
    headline: str
    lines: tuple[ReportLine, ...]
    advice: str
    kernel: str
    seed: int | None

    def __str__(self) -> str:
        parts = [f"{self.level}: {self.kind}: {self.headline}", *map(str, self.lines), self.advice]
        return "\n  ".join(filter(None, parts))


def _members(kind: Any, found: dict[str, Any]) -> dict[str, Any]:
    return {member.name: found.get(member.name) for member in fields(kind)}


def parse_reports(text: str) -> list[Report]:
    reports = []
    for found in json.loads(text)["reports"]:
        found["lines"] = tuple(ReportLine(**_members(ReportLine, line)) for line in found["lines"])
        reports.append(Report(**_members(Report, found)))
    return reports
