"""Every result, written as it arrives, so that a killed run resumes and nothing is measured twice."""

import json
import sqlite3
import threading
import uuid
from collections.abc import Mapping
from typing import Self

from kernelctl.compiler.pool import CompilerPool
from kernelctl.device.context import DeviceInfo
from kernelctl.errors import InputError, MachineError
from kernelctl.files import cache_folder, digest, locked
from kernelctl.measure.results import METHOD, Fault, Result, Timing, result_from_json, result_to_json
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.measure.worker.inputs import SEED
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.tuner.journal_key import verification_inputs

FORMAT = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS results (
    setting TEXT, build TEXT, stage TEXT, heat TEXT,
    kernel TEXT, gpu TEXT, problem TEXT, variant TEXT, config TEXT, result TEXT,
    PRIMARY KEY (setting, stage, build)
);
PRAGMA user_version = {FORMAT};
"""


class Journal:
    def __init__(self, fresh: bool = False) -> None:
        """A fresh journal reads nothing that earlier runs wrote, and writes over it."""
        self.fresh = fresh
        self.lock = threading.Lock()  # each GPU has a thread
        path = cache_folder() / "journal.sqlite"
        try:
            with locked(path.parent):
                self.database = sqlite3.connect(path, timeout=60, check_same_thread=False)
                if (found := self.database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                    raise InputError(f"{path}: format {found} is newer than this kernelctl reads (format {FORMAT})")
                self.database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
        except (sqlite3.Error, OSError) as error:
            raise MachineError(f"{path}: {error}; move it away, or set KERNELCTL_CACHE to another folder") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.database.close()


class CaseJournal:
    """The journal's results for one case on one card."""

    def __init__(self, journal: Journal, case: Case, card: DeviceInfo, pool: CompilerPool, deadline: float) -> None:
        self._database, self._lock, self._deadline = journal.database, journal.lock, deadline
        self._about = (case.manifest.name, card.gpu.name, json.dumps(case.problem))
        self._setting = digest(json.dumps([self._about, card.driver, METHOD, SEED, verification_inputs(case, pool)]))
        query = "SELECT stage, build, heat, result FROM results WHERE setting = ?"
        with self._lock:
            rows = [] if journal.fresh else self._database.execute(query, [self._setting]).fetchall()
        self._rows = {(stage, build): (heat, json.loads(result)) for stage, build, heat, result in rows}

    def read(self, stage: str, builds: Mapping[Candidate, CompiledConfig]) -> dict[Candidate, Result] | None:
        """Results for all of them, if all were measured together."""
        rows = [self._rows.get((stage, build_key(build)), (None, {})) for build in builds.values()]
        if len({heat for heat, _ in rows}) != 1 or rows[0][0] is None:
            return None
        results = {}
        for candidate, (_, fields) in zip(builds, rows, strict=True):
            result = results[candidate] = result_from_json(fields["result"])
            if isinstance(result, Timing) and result.disturbed:
                return None
            if isinstance(result, Fault) and (
                result.cause == "environment" or (result.cause == "timeout" and fields["deadline"] < self._deadline)
            ):
                return None
        return results

    def write(
        self, stage: str, builds: Mapping[Candidate, CompiledConfig], results: Mapping[Candidate, Result]
    ) -> None:
        heat = uuid.uuid4().hex
        with self._lock, self._database:
            for candidate, build in builds.items():
                fields = {"result": result_to_json(results[candidate]), "deadline": self._deadline}
                self._rows[stage, build_key(build)] = (heat, fields)
                row = (self._setting, build_key(build), stage, heat, *self._about, candidate.variant.name)
                values = (*row, json.dumps(candidate.config), json.dumps(fields))
                self._database.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)


def build_key(build: CompiledConfig) -> str:
    """Configs with the same cubins, entries and launch are one and the same to the GPU."""
    symbols = digest(" ".join(cubin.resources.symbol for cubin in build.cubins))[:8]
    return " ".join([*(cubin.hash for cubin in build.cubins), symbols, build.plan.hash])
