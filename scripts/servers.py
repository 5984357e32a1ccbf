"""Starts the servers and proxies that the other scripts compare, on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
START_SECONDS = 60


def build() -> Path:
    """Builds the program, and returns its path."""
    command = ["cargo", "build", "--quiet", "--release", "--package", "fair-admission"]
    subprocess.run(command, cwd=CHECKOUT, check=True)
    return CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "fair-admission"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


@contextlib.contextmanager
def running(command: Sequence[str | Path], port: int) -> Iterator[int]:
    """Runs a server until the block ends, which begins once the server listens on the port."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield port
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def pinned(core: int | None) -> list[str]:
    return [] if core is None else ["taskset", "--cpu-list", str(core)]


def fair_proxy(program: Path, upstream: int, core: int | None = None) -> contextlib.AbstractContextManager[int]:
    port = free_port()
    line = [str(program), "proxy", f"http://127.0.0.1:{upstream}", "--tenant-header", "x-tenant"]
    return running([*pinned(core), *line, f"--listen=127.0.0.1:{port}", "--admin-listen=127.0.0.1:0"], port)


@contextlib.contextmanager
def nginx(location: str, context: str = "", core: int | None = None) -> Iterator[int]:
    """Runs one worker. `context` goes in its `http` block."""
    port = free_port()
    folders = " ".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(f"""
            daemon off; master_process off; pid pid; error_log stderr crit;
            events {{ worker_connections 8192; }}
            http {{
                access_log off; keepalive_requests 100000000; {folders} {context}
                server {{ listen 127.0.0.1:{port} backlog=4096; location / {{ {location} }} }}
            }}""")
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        with running([*pinned(core), program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port):
            yield port


def nginx_proxy(upstream: int, limits: str = "", core: int | None = None) -> contextlib.AbstractContextManager[int]:
    """Like ours, it keeps its connections open and adds the forwarding headers."""
    return nginx(
        """proxy_pass http://service; proxy_http_version 1.1; proxy_set_header Connection "";
        proxy_set_header Host $http_host; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;""",
        f"upstream service {{ server 127.0.0.1:{upstream}; keepalive 256; keepalive_requests 100000000; }} {limits}",
        core,
    )
