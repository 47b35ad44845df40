"""The files that `kernelctl replay` reads: T4 results, Kernel Tuner's caches, and CSV as people save it."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest
from support import PLANTED, copy_kernel

from kernelctl.errors import InputError
from kernelctl.tuner.search.recorded_space import read_recorded_space
from kernelctl.tuner.search.replay import replay

ENTRIES = [
    {"x": 1, "how": "row", "time": 2.5},
    {"x": 2, "how": "row", "time": "InvalidConfig"},
    {"x": 4, "how": "row", "time": "CompilationFailedConfig"},
    {"x": 1, "how": "column", "time": 0.5, "GFLOPS": 3},
    {"x": 2, "how": "column", "__error__": "RuntimeFailedConfig"},
]
CACHE = {"device_name": "A100", "tune_params_keys": ["x", "how"], "objective": "time"}
CACHE["cache"] = {f"{entry['x']},{entry['how']}": entry for entry in ENTRIES}


def read(content, name="space.json"):
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return read_recorded_space(Path(name))


def t4(*results, **metadata):
    sound = {"configuration": {"x": 1}, "invalidity": "correct", "correctness": 1, "times": {"runtimes": [1, 3]}}
    return {"metadata": metadata, "results": [sound | result for result in results]}


@pytest.mark.public_spaces
def test_the_t4_sample_has_the_times_of_the_space_that_it_was_taken_from(public_spaces):
    sample = read_recorded_space(public_spaces / "sample_T4_results.json")
    whole = read_recorded_space(public_spaces / "convolution_milo_A100.csv.gz")
    times = dict(zip(zip(*whole.columns, strict=True), whole.times, strict=True))
    assert (len(sample.times), sample.times.count(None)) == (20, 3)
    recorded = [times[config[:7]] or 0 for config in zip(*sample.columns, strict=True)]
    assert [time or 0 for time in sample.times] == pytest.approx(recorded, rel=1e-5)


def test_t4_times_come_from_the_measurement_or_the_samples_in_the_files_unit():
    measured = {"measurements": [{"name": "energy", "value": 9}, {"name": "time", "value": 500}]}
    results = [{}, measured, {"correctness": 0}, {"invalidity": "timeout"}, {"invalidity": "constraints"}]
    found = read(t4(*results, timeunit="microseconds"))
    assert (found.times, found.legal) == ([0.002, 0.5, None, None, None], [0, 1, 2, 3])


def measured(name, unit, **others):
    return {"measurements": [{"name": name, "value": 250, "unit": unit}], **others}


@pytest.mark.parametrize(
    ("result", "metadata", "ms"),
    [
        (measured("time", "us"), {}, 0.25),
        (measured("Time", "\N{GREEK SMALL LETTER MU}s"), {"timeunit": "miliseconds"}, 0.25),
        (measured("time", ""), {"timeunit": "s"}, 250_000),
        (measured("TotalDuration", "Nanoseconds", objectives=["TotalDuration"]), {}, 0.00025),
        (measured("KernelDuration", "Microseconds"), {}, 0.002),
        (measured("overhead", "s"), {"timeunit": "ms"}, 2),
        (measured("energy", "J", objectives=["energy"]), {}, 2),
    ],
)
def test_a_t4_measurements_own_unit_is_honoured(result, metadata, ms):
    assert read(t4(result, **metadata)).times == [pytest.approx(ms)]


def test_a_small_file_is_read_in_little_memory():
    tracemalloc.start()
    try:
        assert read(gzip.compress(b"a,time_ms\n1,2\n"), "space.csv.gz").times == [2]
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_what_export_writes_is_replayed(cli):
    kernel = copy_kernel(PLANTED, params={"FAULT": {"values": ["wrong", "none"], "scope": "template"}})
    [tuned] = cli("tune", kernel, "-p", "n=2000", "--json").json["rows"]
    cli("export", kernel, "-o", "t4.json")
    found = cli("replay", "t4.json", "--json").json
    assert (found["configs"], found["optimum_ms"]) == (2, pytest.approx(tuned["us"] / 1e3, rel=1e-3))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text[:-2] + b",\n",  # as an interrupted run leaves it
        lambda text: gzip.compress(b"\xef\xbb\xbf" + text),
    ],
    ids=["whole", "interrupted", "gzipped"],
)
def test_a_kernel_tuner_cache_is_read_and_its_illegal_configs_are_never_tried(save):
    found = read(save(json.dumps(CACHE).encode()))
    assert found.columns == [[1, 2, 4, 1, 2], ["row"] * 3 + ["column"] * 2]
    assert found.times == [2.5, None, None, 0.5, None]
    assert replay(found, 9, 0) == [0, 2, 3, 4]
    assert {row for seed in range(8) for row in replay(found, 3, seed)} == {0, 2, 3, 4}


@pytest.mark.parametrize("delimiter", [b",", b";", b"\t"])
def test_a_spreadsheets_empty_rows_and_columns_are_no_configs(delimiter):
    found = read(b"\r\na, Time_ms,\r\n1,2.5,\r\n  \r\n,,\r\n2,,\r\n".replace(b",", delimiter), "space.csv")
    assert (found.columns, found.times) == ([[1, 2]], [2.5, None])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"ConfigurationSpace": {}}, "neither T4"),
        (b'{"results": [', "line 1: not JSON"),
        (t4({}, timeunit="hours"), "metadata.timeunit: unknown unit 'hours'"),
        (t4(measured("time", "cycles")), "unit: unknown unit 'cycles'"),
        (t4({"measurements": [{"unit": "s"}, {"unit": "us"}]}), "several units of time"),
        (t4({"times": {}}), r"results\[0\]: a correct result needs"),
        (t4({"times": {"runtimes": [10**400]}}), r"runtimes\[0\]: expected a number"),
        (t4({"configuration": None}), "configuration: expected the tunables' values"),
        (CACHE | {"cache": {"1": {"x": 1, "time": 1}}}, "cache.1.how: expected a value"),
        (CACHE | {"cache": {"1": ENTRIES[0] | {"time": -1}}}, "cache.1.time: expected a positive time"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_message(content, message):
    with pytest.raises(InputError, match=f"^space.json: .*{message}"):
        read(content)


KTT_RUNS = [(1, "Ok", 400), (2, "Ok", 240), (2, "Ok", 250), (2, "Ok", 900), (4, "ValidationFailed", 100), (8, "Ok", 90)]
KTT_RUNS += [(8, "ComputationFailed", 0)]


def test_ktts_own_json_and_xml_give_the_same_space():
    results = [
        {"KernelName": "k", "Status": status, "TotalDuration": us, "Configuration": [{"Name": "x", "Value": x}]}
        for x, status, us in KTT_RUNS
    ]
    elements = "".join(
        f'<KernelResult KernelName="k" Status="{status}" TotalDuration="{us}.000">'
        f'<Configuration><Pair ValueType="UnsignedInt" Name="x" Value="{x}"/></Configuration></KernelResult>'
        for x, status, us in KTT_RUNS
    )
    xml = f'<?xml version="1.0"?><TuningData><Metadata TimeUnit="Microseconds"/><Results>{elements}</Results>'
    space = read({"Metadata": {"TimeUnit": "Microseconds"}, "Results": results})
    assert (space.columns, space.times) == ([[1, 2, 4, 8]], [0.4, 0.25, None, None])
    assert read(f"\ufeff{xml}</TuningData>\r\n".encode(), "space.xml") == space
    for bad, message in [
        (xml.encode(), "no element found"),
        (b"<!DOCTYPE a []><TuningData/>", "no DOCTYPE"),
        ({"Results": [results[0], results[1] | {"KernelName": "other"}]}, "several kernels: k, other"),
    ]:
        with pytest.raises(InputError, match=message):
            read(bad)
