"""Tuning on several GPUs."""

import random
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import H100, sizes, small_transpose

from kernelctl.errors import MachineError
from kernelctl.measure.interference import InterferenceLog
from kernelctl.measure.local_runner import DeviceLost
from kernelctl.measure.results import Fault, Timing
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.threads import parallel_map

TUNE = ["tune", "--json", "--tables"]


class SimulatedRunner:
    """This runner's times are its number, and it is lost after `lasts` calls."""

    card, deadline, log = SimpleNamespace(gpu=H100), 1, InterferenceLog()

    def __init__(self, number, lasts=None):
        self.name, self.lasts, self.cases, self._alone = number, lasts, [], threading.Lock()

    def screen(self, case, build, cutoff, dump=None):
        assert self._alone.acquire(blocking=False)
        time.sleep(0.001)
        self._alone.release()
        if len(self.cases) == self.lasts:
            raise DeviceLost("unplugged")
        self.cases.append(case)
        return Timing((self.name,))

    def compare(self, case, configs_or_peers, rounds, sampling):
        return dict.fromkeys(configs_or_peers, self.screen(case, None, 0))

    def close(self):
        pass


def tune(runner_pool, problems, configs=12):
    def one(case, problems_left):
        with runner_pool.reserving(case):
            screened = list(
                runner_pool.each_config(lambda build: (build, runner_pool.screen(case, build, 0))[0], range(configs))
            )
            return case, screened, runner_pool.compare(case, dict.fromkeys("abc"), 1, None)

    return list(runner_pool.each_problem(one, range(1, problems + 1), problems))


@pytest.mark.parametrize("seed", range(20))
def test_whichever_gpus_are_lost_all_the_work_is_done_once_and_each_heat_on_one(seed):
    rng, lines = random.Random(seed), []
    runners = [
        SimulatedRunner(0),
        *(SimulatedRunner(n, rng.choice([None, rng.randrange(20)])) for n in range(1, rng.randint(1, 6))),
    ]
    problems = rng.randint(1, 7)
    runner_pool = RunnerPool(rng.sample(runners, len(runners)), lines.append)
    results = tune(runner_pool, problems)
    assert [(case, screened) for case, screened, _ in results] == [(n + 1, [*range(12)]) for n in range(problems)]
    assert all(heat.keys() == {*"abc"} and len(set(heat.values())) == 1 for *_, heat in results)
    assert Counter(case for runner in runners for case in runner.cases) == dict.fromkeys(range(1, problems + 1), 13)
    workers = runner_pool.to_json()
    assert (sum(w["screened"] for w in workers), sum(w["heats"] for w in workers)) == (12 * problems, problems)
    assert len(lines) == sum(worker["lost"] for worker in workers)
    for runner in runners:  # none goes back to a problem, which would make its inputs and reference again
        assert runner.cases == sorted(runner.cases, key=runner.cases.index)


def test_the_loss_of_the_last_gpu_is_an_error_unless_another_joins():
    with pytest.raises(MachineError, match="was lost; the same command resumes"):
        tune(RunnerPool([SimulatedRunner(0, lasts=3), SimulatedRunner(1, lasts=5)], print), 3)
    runner_pool = RunnerPool(
        [SimulatedRunner(0, lasts=3)],
        lambda _: threading.Timer(0.01, runner_pool.join, [SimulatedRunner(1)]).start(),
        60,
    )
    assert tune(runner_pool, 1)[0][2]["a"].us == 1


def test_a_failure_of_the_environment_gets_one_more_try():
    answers = [Fault("environment", "killed"), Timing((1,)), *[Fault("environment", "full")] * 2, Fault("crash", "")]
    runner = SimulatedRunner(0)
    runner.screen = lambda *_: answers.pop(0)
    runner_pool = RunnerPool([runner], print)
    assert [getattr(runner_pool.screen(1, None, 0), "cause", None) for _ in range(3)] == [None, "environment", "crash"]


def test_an_error_in_one_thread_does_not_wait_for_the_others():
    never = threading.Event()
    with pytest.raises(ZeroDivisionError):
        list(parallel_map(lambda n: never.wait() if n else 1 / n, [1, 0, 1], lambda: 2))
    never.set()


@pytest.mark.parametrize("options", [sizes(m="70,71,72", n=50), [*sizes(m=70, n=50), "--budget", "3"]])
def test_all_devices_of_one_model_share_the_work_and_give_the_table_that_one_does(cli, options):
    kernel = small_transpose()
    alone = cli(*TUNE, "one", kernel, *options).json
    shared = cli(*TUNE, "all", kernel, *options, "--devices", "all", "--fresh", others=["NVIDIA H200", None])
    assert "leaving out GPU 1, which is h200-132sm" in shared.stderr
    workers = shared.json["workers"]
    assert [(worker["name"], worker["screened"] > 0) for worker in workers] == [("GPU 0", True), ("GPU 2", True)]
    assert sum(worker["screened"] for worker in workers) == sum(row["measured"] for row in alone["rows"])
    tables = [Path(folder, H100.name, "transpose.yaml").read_text() for folder in ("one", "all")]
    assert tables[0] == tables[1]


def test_devices_are_chosen_by_model_or_by_number(cli):
    command = [*TUNE, "tables", small_transpose(), *sizes(m=70, n=50), "--fast", "--devices"]
    for choice in (["ALL", "--gpu", "h200-132sm", "--target", "90"], ["1"]):
        [worker] = cli(*command, *choice, others=["NVIDIA H200"]).json["workers"]
        assert (worker["name"], worker["gpu"]) == ("GPU 1", "h200-132sm")
    assert "there is no GPU 5: this machine has 2" in cli(*command, "0,5", status=3).stderr
    assert "no usable GPU" in cli(*command, "all", status=3, present=False).stderr
    assert "expected `all`, or numbers" in cli(*command, "first", status=2).stderr
