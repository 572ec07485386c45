"""What a report and a cleaning cost as a batch grows, against the run that they are about."""

import shutil
import statistics
import time
from pathlib import Path

from harness import BATCHYARD, timed


def _in_a_browser(file: Path, count: int) -> str:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"],
        )
        page = browser.new_page(offline=True)
        acts = {
            "opens": lambda: page.goto(file.as_uri()),
            "sorts": lambda: page.locator("#list th", has_text="Ran").dispatch_event("click"),
            "searches": lambda: page.fill("#search", str(count - 1)),
        }
        seconds: dict[str, list[float]] = {name: [] for name in acts}
        for name in list(acts) * 3:
            began = time.perf_counter()
            acts[name]()
            page.evaluate("new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))")
            seconds[name].append(time.perf_counter() - began)
        if not page.inner_text("#range").endswith(" of 1"):
            raise SystemExit("wrong result: the search")
    return ", ".join(f"{name} in {statistics.median(s):.2f} s" for name, s in seconds.items())


def report(folder: Path, count: int, run: float) -> None:
    """`folder` has a run of `count` jobs, which took `run` seconds."""
    timings = [timed([BATCHYARD, "report", "-o", "run.html"], folder) for _ in range(3)]
    seconds = statistics.median(timing.seconds for timing in timings)
    size = (folder / "run.html").stat().st_size / 1e6
    cleaning = timed([BATCHYARD, "clean", "--yes"], folder).seconds
    print(
        f"  a report of {count:,} jobs: written in {seconds:.1f} s ({seconds / run:.2f}x the run) with"
        f" {timings[0].megabytes:.0f} MB; {size:.1f} MB; cleaned in {cleaning / run:.2f}x the run",
        flush=True,
    )
    try:
        print(f"    Chromium {_in_a_browser(folder / 'run.html', count)}", flush=True)
    except ImportError:
        print("    not opened: playwright, of the dev extra, is not installed")
