"""What the simulator finds in a foreign kernel."""

import json
from dataclasses import dataclass, fields
from typing import Any, Literal


@dataclass(frozen=True)
class ReportLine:
    """What some threads did, and where. `file` is "the PTX" if that has no line information.

    `warp` and `thread` count within the block, and are -1 where the line is about several.
    `callers` has the file and line of each call that it was inlined at, innermost first.
    """

    file: str
    line: int
    text: str
    block: int
    warp: int
    thread: int
    callers: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        who = f"warp {self.warp}" if self.warp >= 0 else "a thread"
        who = f"thread {self.thread}" if self.thread >= 0 else who
        calls = "".join(f"\n    called from {file}:{line}" for file, line in self.callers)
        return f"{self.file}:{self.line}: {who} of block {self.block} {self.text}{calls}"


@dataclass(frozen=True)
class Report:
    """One finding. `kind` is such as "global-race", and `seed` replays its schedule.

    `place` tells in words which memory it is about, if any.
    """

    kind: str
    level: Literal["error", "warning"]
    headline: str
    lines: tuple[ReportLine, ...]
    place: str
    advice: str
    kernel: str
    seed: int | None

    def __str__(self) -> str:
        parts = [f"{self.level}: {self.kind}: {self.headline}", *map(str, self.lines)]
        parts += [self.place and f"at {self.place}", self.advice]
        return "\n  ".join(filter(None, parts))


def _members(kind: Any, found: dict[str, Any]) -> dict[str, Any]:
    return {member.name: found.get(member.name) for member in fields(kind)}


def _line(found: dict[str, Any]) -> ReportLine:
    found["callers"] = tuple((call["file"], call["line"]) for call in found.get("callers", ()))
    return ReportLine(**_members(ReportLine, found))


def parse_reports(text: str) -> list[Report]:
    reports = []
    for found in json.loads(text)["reports"]:
        found["lines"] = tuple(map(_line, found["lines"]))
        found["place"] = found.get("place", {}).get("text", "")
        reports.append(Report(**_members(Report, found)))
    return reports
