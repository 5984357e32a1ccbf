#!/usr/bin/env python3
"""Floods real servers through no proxy, nginx's limits and ours, and shows what the quiet tenants got.

It needs nginx, and `pip install -r scripts/requirements.txt`. It fails if our proxy loses a request in the calm,
or serves under 95% of the quiet tenants' requests in the flood on time.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import servers
from sites import ROWS, SITES, Site

CALM_SECONDS = 10
# The quiet tenants' load, in parts of one core, for the expensive requests, and a second for the cheap ones.
QUIET_LOAD = 0.1
QUIET_RATE = 12
# One quiet tenant loads a page of this many cheap requests at once, every so many seconds.
PAGE_REQUESTS, PAGE_SECONDS = 6, 2

Proxy = Callable[[int], contextlib.AbstractContextManager[int]]


@dataclass
class Call:
    at: float
    tenant: str
    is_expensive: bool
    # It is infinite if the request failed.
    latency: float = float("inf")


async def fetch(site: Site, port: int, call: Call, number: int, patience: float) -> Call:
    await asyncio.sleep(call.at)
    path = (site.expensive if call.is_expensive else site.cheap).format(number)
    headers = f"Host: shop\r\nX-Tenant: {call.tenant}\r\nCookie: {site.cookie}\r\nConnection: close"
    start = time.monotonic()
    with contextlib.suppress(OSError, TimeoutError):
        async with asyncio.timeout(patience):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(f"GET {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
                if (await reader.read()).startswith(b"HTTP/1.1 200"):
                    call.latency = time.monotonic() - start
    return call


async def expensive_seconds(site: Site, port: int) -> float:
    """Warms the server up, and measures an expensive request that runs alone."""
    await asyncio.gather(*(fetch(site, port, Call(0, "setup", n < 4), n + 1, 60) for n in range(24)))
    seconds = statistics.median([(await fetch(site, port, Call(0, "setup", True), n, 10)).latency for n in range(3)])
    if seconds > 10:
        raise RuntimeError("the site does not answer")
    return seconds


@dataclass
class Outcome:
    lost_in_calm: int
    on_time: float
    median: float
    flood_served: int


async def run(site: Site, port: int, work: float, arguments: argparse.Namespace) -> Outcome:
    rng, end = random.Random(arguments.seed), CALM_SECONDS + arguments.seconds

    def arrivals(rate: float, at: float) -> list[float]:
        times = []
        while (at := at + rng.expovariate(rate)) < end:
            times.append(at)
        return times

    quiet = [Call(at, f"quiet-{rng.randrange(4)}", False) for at in arrivals(QUIET_RATE, 0)]
    quiet += [Call(at, f"quiet-{rng.randrange(4)}", True) for at in arrivals(QUIET_LOAD / work, 0)]
    quiet += [Call(at, "pages", False) for at in range(1, end, PAGE_SECONDS) for _ in range(PAGE_REQUESTS)]
    flood = [Call(at, "noisy", True) for at in arrivals(arguments.load / work, CALM_SECONDS)]
    await asyncio.gather(
        *(fetch(site, port, call, rng.randint(1, ROWS), 3) for call in quiet),
        *(fetch(site, port, it, rng.randint(1, ROWS), min(arguments.patience, end + 1 - it.at)) for it in flood),
    )
    calm = [call for call in quiet if call.at < CALM_SECONDS - 1]
    judged = [call for call in quiet if call.at >= CALM_SECONDS]
    return Outcome(
        lost_in_calm=sum(call.latency == float("inf") for call in calm),
        on_time=statistics.mean(call.latency <= max(1, 2 * work * call.is_expensive) for call in judged),
        median=statistics.median(call.latency for call in judged),
        flood_served=sum(call.latency < float("inf") for call in flood),
    )


def rivals() -> dict[str, Proxy]:
    limits = {
        f"limit_conn {count}": f"limit_conn_zone $http_x_tenant zone=z:1m; limit_conn z {count};" for count in (2, 4, 6)
    } | {
        f"limit_req {rate}/s": f"limit_req_zone $http_x_tenant zone=z:1m rate={rate}r/s; limit_req zone=z burst=12;"
        for rate in (4, 8, 16)
    }
    proxies: dict[str, Proxy] = {name: partial(servers.nginx_proxy, limits=text) for name, text in limits.items()}
    return {"no proxy": contextlib.nullcontext, **proxies}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--site", choices=SITES, action="append", help="[default: all]")
    parser.add_argument("--program", type=Path, help="the program to try [default: build it]")
    parser.add_argument("--alone", action="store_true", help="leave out the rivals")
    parser.add_argument("--load", type=float, default=6, help="the flood, as the cores that it would keep busy")
    parser.add_argument("--patience", type=float, default=5, help="the seconds after which the flood's clients hang up")
    parser.add_argument("--seconds", type=int, default=20, help="the length of the flood")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    ours: Proxy = partial(servers.fair_proxy, arguments.program or servers.build())
    has_failed = False
    for name in arguments.site or SITES:
        print(f"{name:18}{'lost in calm':>14}{'on time in flood':>18}{'median':>10}{'flood served':>14}")
        with tempfile.TemporaryDirectory() as folder:
            site = SITES[name](Path(folder))
            for label, proxy in (({} if arguments.alone else rivals()) | {"fair-admission": ours}).items():
                with site.start() as upstream, proxy(upstream) as port:
                    work = asyncio.run(expensive_seconds(site, upstream))
                    it = asyncio.run(run(site, port, work, arguments))
                row = f"{it.lost_in_calm:14}{it.on_time:18.1%}{it.median * 1000:7.0f} ms{it.flood_served:14}"
                print(f"{label:18}{row}   (a search takes {work * 1000:.0f} ms)", flush=True)
                has_failed |= proxy is ours and (it.lost_in_calm > 0 or it.on_time < 0.95)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
