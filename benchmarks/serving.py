"""Load `minidl serve` on loopback, with bad requests mixed in, and check every response against `predict`.

python benchmarks/serving.py RUN INPUT [--requests N] [--clients N] [--max-rows N]

INPUT is a CSV file, whose rows are sent as JSON records, or a directory, whose files are uploaded. The script
starts its own server, and reads that process's resident memory from /proc.
"""

import argparse
import csv
import gzip
import http.client
import io
import json
import math
import os
import random
import subprocess
import sys
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MINIDL_COMMAND = [sys.executable, "-m", "minidl"]
MAX_INPUT_COUNT = 200
BAD_REQUEST_FRACTION = 0.1
ROUND_COUNT = 5  # after one round of warm-up; memory is read after each
TOLERANCE = 1e-5  # the size of a batch changes the order of float32 sums
JSON_HEADERS = {"Content-Type": "application/json"}


class Probe(NamedTuple):
    url: str
    body: bytes
    headers: dict[str, str]
    expected_rows: list[dict[str, str]] | None = None
    """None for a bad request."""


BAD_PROBES = [
    Probe("/predict", b'[{"truncated": ', JSON_HEADERS),
    Probe("/predict", b'[{"unknown column": 1}]', JSON_HEADERS),
    Probe("/predict", b"[" * 1000, JSON_HEADERS),
    Probe("/predict?filename=damaged.png", b"\x89PNG\r\n\x1a\n" + bytes(100), {}),
    Probe("/predict", b"not gzip", {"Content-Encoding": "gzip"}),
    Probe("/predict?unknown=1", b"[1]", JSON_HEADERS),
]
OVERSIZED_PROBE = Probe("/predict", gzip.compress(bytes(2**26)), {"Content-Encoding": "gzip"})


def run_predict(run: str, paths: list[Path]) -> list[dict[str, str]]:
    output = subprocess.check_output([*MINIDL_COMMAND, "predict", run, *paths], text=True)
    return list(csv.DictReader(io.StringIO(output)))


def create_probes(run: str, input_path: Path, max_row_count: int, rng: random.Random) -> list[Probe]:
    """Return valid requests, each with the rows that `minidl predict` gives for its inputs."""
    if input_path.is_dir():
        paths = sorted(path for path in input_path.rglob("*.*") if path.suffix != ".txt")[:MAX_INPUT_COUNT]
        return [
            Probe(f"/predict?force=1&filename=new{path.suffix}", path.read_bytes(), {}, [row])
            for path, row in zip(paths, run_predict(run, paths), strict=True)
        ]
    with input_path.open(newline="") as file:
        records = list(csv.DictReader(file))
    rows = run_predict(run, [input_path])
    probes = []
    for _ in range(MAX_INPUT_COUNT):
        indices = rng.sample(range(len(records)), rng.randint(1, max_row_count))
        body = json.dumps([records[index] for index in indices]).encode()
        probes.append(Probe("/predict?force=1", body, JSON_HEADERS, [rows[index] for index in indices]))
    return probes


def is_equal(value: Any, cell: str) -> bool:
    if isinstance(value, float):
        return math.isclose(value, float(cell), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return str(value) == cell


def is_correct(probe: Probe, status: int, content: Any) -> bool:
    if probe.expected_rows is None:
        return 400 <= status < 500 and bool(content["error"])
    return status == 200 and all(
        list(record) == list(row)
        and all(is_equal(record[name], row[name]) for name in row if name != "input")
        for record, row in zip(content, probe.expected_rows, strict=True)
    )


def send_probes(port: int, probes: list[Probe]) -> list[tuple[Probe, int, bytes, float]]:
    """Send `probes` in turn on one connection. Return each with its status, its body and its seconds."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    results = []
    for probe in probes:
        start_time = time.perf_counter()
        connection.request("POST", probe.url, probe.body, probe.headers)
        response = connection.getresponse()
        results.append((probe, response.status, response.read(), time.perf_counter() - start_time))
    connection.close()
    return results


def read_resident_mb(process_id: int) -> float:
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def read_cpu_seconds(process_id: int) -> float:
    user_ticks, system_ticks = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def apply_load(port: int, process_id: int, probes: list[Probe], options: argparse.Namespace) -> int:
    """Print the figures of the load, and return the number of wrong responses."""
    rng = random.Random(0)
    request_count = options.requests // ROUND_COUNT // options.clients
    latencies = []
    throughputs = []
    memory_sizes = []
    cpu_seconds = []
    wrong_count = 0
    for round_index in range(ROUND_COUNT + 1):
        workloads = [
            [
                rng.choice(BAD_PROBES if rng.random() < BAD_REQUEST_FRACTION else probes)
                for _ in range(request_count)
            ]
            for _ in range(options.clients)
        ]
        workloads[0][0] = OVERSIZED_PROBE
        start_time = time.perf_counter()
        with ThreadPoolExecutor(options.clients) as pool:
            results = [
                result
                for batch in pool.map(lambda batch: send_probes(port, batch), workloads)
                for result in batch
            ]
        seconds = time.perf_counter() - start_time
        wrong_count += sum(
            not is_correct(probe, status, json.loads(body)) for probe, status, body, _ in results
        )
        cpu_seconds.append(read_cpu_seconds(process_id))
        if round_index:
            latencies += [latency for probe, _, _, latency in results if probe.expected_rows]
            throughputs.append(len(results) / seconds)
            memory_sizes.append(read_resident_mb(process_id))
    median, tail = np.percentile(latencies, [50, 99]) * 1e3
    print(f"{np.median(throughputs):,.0f} requests/s; median {median:.1f} ms, 99th percentile {tail:.1f} ms")
    print(f"server CPU time: {np.mean(np.diff(cpu_seconds)) / len(results) * 1e3:.1f} ms a request")
    print(f"resident MB after each round: {', '.join(f'{size:.1f}' for size in memory_sizes)}")
    print(f"wrong responses: {wrong_count}")
    return wrong_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("input", type=Path)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--max-rows", type=int, default=1, help="the most records in a request")
    options = parser.parse_args()
    probes = create_probes(options.run, options.input, options.max_rows, random.Random(0))
    command = [*MINIDL_COMMAND, "serve", options.run, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = urllib.parse.urlsplit(server.stdout.readline().split()[-1]).port
            wrong_count = apply_load(port, server.pid, probes, options)
        finally:
            server.terminate()
    sys.exit(bool(wrong_count))


if __name__ == "__main__":
    main()
