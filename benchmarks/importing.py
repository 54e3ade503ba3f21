"""Times `import` for each row, on SQLite and through a server, near and distant.

python -m benchmarks.importing [CHECKOUT...]

Each CHECKOUT is the folder of another version, which is timed in turn with this one. Start-up is not counted.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.fit_speed import simulated_study
from benchmarks.timing import print_table

ROWS, REPEATS = 300, 2
ROUND_TRIP_MS = 100
TIMED_IMPORT = """
import sys, time, uuid
from sl_tracker.tracking.importer import import_points

folder, uri = sys.argv[1:]
import_points(f"{folder}/few.csv", uuid.uuid4().hex, tracking_uri=uri)
started, spent = time.perf_counter(), time.process_time()
import_points(f"{folder}/many.csv", uuid.uuid4().hex, tracking_uri=uri)
print(time.perf_counter() - started, time.process_time() - spent)
"""


@contextmanager
def server(folder: str) -> Iterator[int]:
    """The port of `mlflow server`, with SQLite behind it and a worker for each of two cores."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --workers 2 --backend-store-uri sqlite:///served.db"
    process = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *flags.split()],
        cwd=folder,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        while process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.5)
        yield port
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def delayed(port: int, round_trip_ms: int) -> int:
    """Open a port that leads to `port` as a network would, and give its number."""
    loop = asyncio.new_event_loop()

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(2**16):
                loop.call_later(round_trip_ms / 2000, writer.write, data)
        loop.call_later(round_trip_ms / 2000, writer.close)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    listener = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return listener.sockets[0].getsockname()[1]


def milliseconds_a_row(checkout: Path, folder: str, uri: str) -> list[float]:
    """The time that passed, and the client's CPU time."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "SL_TRACKER_SPOOL": f"{folder}/spool"}
    command = [sys.executable, "-c", TIMED_IMPORT, folder, uri]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [1000 * float(seconds) / ROWS for seconds in done.stdout.split()[-2:]]


def main() -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    checkouts = [Path(__file__).parents[1], *(Path(name).resolve() for name in sys.argv[1:])]
    with TemporaryDirectory() as folder, server(folder) as port:
        simulated_study(ROWS).to_csv(f"{folder}/many.csv", index=False)
        simulated_study(ROWS).head(12).to_csv(f"{folder}/few.csv", index=False)
        stores = {"SQLite": f"sqlite:///{folder}/local.db", "HTTP on loopback": f"http://127.0.0.1:{port}"}
        stores[f"HTTP, {ROUND_TRIP_MS} ms away"] = f"http://127.0.0.1:{delayed(port, ROUND_TRIP_MS)}"
        rows = []
        for name, uri in stores.items():
            times = [[milliseconds_a_row(each, folder, uri) for each in checkouts] for _ in range(REPEATS)]
            best = map(min, zip(*times, strict=True))
            rows.append((name, *(f"{passed:.2f} ms ({cpu:.2f} ms of CPU)" for passed, cpu in best)))
    print_table((f"A row of {ROWS}", "This version", *sys.argv[1:]), rows)


if __name__ == "__main__":
    main()
