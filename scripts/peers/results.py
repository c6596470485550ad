"""The results file: one line of JSON for each start of the command, and one for each finished run."""

import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_SCENARIO_KEY, _ENGINES_KEY = "heat", "sides"  # as this version of the format spells them

Record = dict[str, Any]


class Results:
    """Lines are only ever added. One that a crash cut short is passed over, and its run is taken again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.conditions: Record = {}
        self.records: list[Record] = []
        data = path.read_bytes() if path.exists() else b""
        *lines, torn = data.split(b"\n")
        self._whole_bytes = len(data) - len(torn)
        for number, line in enumerate(lines or ([torn] if torn else []), 1):
            try:
                record = json.loads(line)
                if number == 1 and record["format_version"] != FORMAT_VERSION:
                    raise ValueError(f"its format is {record['format_version']}, not {FORMAT_VERSION}")
                self._read(record)
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(
                    f"{path}, line {number}: not a result of this script ({error}); use a new file"
                ) from None

    def begin(self, conditions: Record) -> None:
        """Results taken under other conditions cannot be continued."""
        for name, value in self.conditions.items():
            if conditions.get(name) != value:
                raise ValueError(
                    f"{self.path} was measured with {name} {value}, and this run has {conditions.get(name)}; "
                    "match it, or give a new file with --results"
                )
        self._append({"format_version": FORMAT_VERSION, "conditions": conditions})

    def forget(self, scenario: str) -> None:
        self._append({"forget": scenario})

    def add_run(self, scenario: str, replies: Record) -> None:
        self._append({_SCENARIO_KEY: scenario, _ENGINES_KEY: replies})

    def _append(self, record: Record) -> None:
        line = json.dumps(record).encode() + b"\n"
        with self.path.open("ab") as file:
            file.truncate(self._whole_bytes)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._whole_bytes += len(line)
        self._read(json.loads(line))

    def of(self, scenario: str) -> list[Record]:
        return [record for record in self.records if record["scenario"] == scenario]

    def _read(self, record: Record) -> None:
        if "conditions" in record:
            self.conditions = record["conditions"]
        elif "forget" in record:
            within = f"{record['forget']}/"
            self.records = [old for old in self.records if not f"{old['scenario']}/".startswith(within)]
        else:
            self.records.append({"scenario": record[_SCENARIO_KEY], "engines": record[_ENGINES_KEY]})
