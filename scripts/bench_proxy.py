#!/usr/bin/env python3
"""Measures the proxy's requests a second beside nginx's. It needs nginx, wrk and two cores.

Each proxy has one core. wrk and the service, which is another nginx, share the other.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import servers

TENANTS = """
local requests, count = {}, 0
function init()
    for n = 1, 100 do requests[n] = wrk.format("GET", "/items/" .. n, { ["x-tenant"] = "tenant-" .. n }) end
end
function request() count = count % 100 + 1; return requests[count] end
"""


def requests_a_second(port: int, seconds: int) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(TENANTS)
        script.flush()
        wrk = ["wrk", "-t1", "-c64", f"-d{seconds}", "-s", script.name, f"http://127.0.0.1:{port}"]
        report = subprocess.check_output([*servers.pinned(1), *wrk], text=True)
    rate = re.search(r"Requests/sec:\s*([\d.]+)", report)
    if not rate or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"some requests failed:\n{report}")
    return float(rate[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="the program to measure [default: build it]")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=5)
    arguments = parser.parse_args()
    program = arguments.program or servers.build()
    with (
        servers.nginx('return 200 "hello";', core=1) as service,
        servers.nginx_proxy(service, core=0) as theirs,
        servers.fair_proxy(program, service, core=0) as ours,
    ):
        ratios = []
        for _ in range(arguments.rounds):
            nginx, fair = (requests_a_second(port, arguments.seconds) for port in (theirs, ours))
            print(f"nginx {nginx:8.0f}   fair-admission {fair:8.0f}   {fair / nginx:.0%}", flush=True)
            ratios.append(fair / nginx)
    print(f"The median is {statistics.median(ratios):.0%} of nginx.")


if __name__ == "__main__":
    main()
