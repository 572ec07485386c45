"""`batchyard report`, read in a real browser."""

import os
import shutil

import pytest
from click.testing import CliRunner

from batchyard import Batch, Temp
from batchyard.cli import main
from support import Project, needs, wait_for

pytestmark = [pytest.mark.slow, needs("chromium"), pytest.mark.xdist_group("browser")]

HOSTILE = """</script><img src=x onerror="document.title='run'"><!-- & 'q' $x$"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"],
            env=os.environ | {"XDG_CONFIG_HOME": str(tmp_path_factory.mktemp("browser"))},
        )


@pytest.fixture
def opened(browser, project):
    """Writes the report and opens it. It must ask for nothing, and its script must not fail."""
    page, troubles = browser.new_page(offline=True), []
    page.set_default_timeout(60_000)
    url = (project / "run.html").as_uri()
    page.on("pageerror", troubles.append)
    page.on("console", troubles.append)
    page.on("request", lambda request: request.url == url or troubles.append(request.url))

    def opened(*flags):
        result = CliRunner().invoke(main, ["report", "-o", "run.html", *flags])
        assert result.exit_code == 0, (result.stderr, result.exception)
        page.goto(url)
        return page

    yield opened
    page.close()
    assert not troubles


def rows(page, where):
    script = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.locator(f"{where} tbody tr").evaluate_all(script)


def diamond():
    batch = Batch("diamond", memory="1GiB")

    def add(name, script, *parents):
        inputs = {"i": [parent["t"] for parent in parents]}
        return batch.shell(
            f'{script}; echo > "$t"', name=name, inputs=inputs, outputs={"t": Temp("t")}
        )

    top = add("top", "true")
    sides = [add("side/long", "sleep 1.5", top), add("side/short", "true", top)]
    add("bottom", "true", *sides)
    batch.python(lambda: len(bytes(range(256)) * 600_000), name="hungry", after=[top], cpu=2)
    return batch


def test_it_shows_the_graph_the_critical_path_the_timeline_and_what_would_have_fitted(opened):
    diamond().run(parallel=4)
    page = opened()
    assert page.locator(".box .name").all_text_contents() == ["top", "side", "hungry", "bottom"]
    assert page.locator(".edge").count() == 3
    assert [row[1] for row in rows(page, "#critical-path")] == ["top", "side/long", "bottom"]
    [hungry] = [row for row in rows(page, "#resources") if row[0] == "hungry"]
    assert hungry[2].endswith(" of 2") and hungry[3].endswith("MiB of 1GiB")
    assert "memory: 256MiB" in hungry[5]

    canvas = page.locator("canvas")
    middle_of_side = {"x": canvas.bounding_box()["width"] / 2, "y": 60}
    for y in (60, 74):  # Its two lanes.
        canvas.hover(position=middle_of_side | {"y": y})
        if "side/long" in page.inner_text("#tip"):
            break
    assert "side/long\nsucceeded: queued" in page.inner_text("#tip")
    page.mouse.down()
    page.mouse.up()
    assert rows(page, "#job")[0][:3] == ["1", "local", "succeeded"]
    page.keyboard.press("Escape")
    whole = canvas.evaluate("canvas => canvas.toDataURL()")
    canvas.drag_to(canvas, source_position={"x": 200, "y": 30}, target_position=middle_of_side)
    assert canvas.evaluate("canvas => canvas.toDataURL()") != whole
    page.click("#whole")
    assert canvas.evaluate("canvas => canvas.toDataURL()") == whole

    diamond().run(parallel=4, force="bottom")
    page = opened()
    assert page.locator("#run option").all_inner_texts() == [
        "run 2: 1 attempt",
        "run 1: 5 attempts",
    ]
    assert [row[2] for row in rows(page, "#critical-path")] == ["reused", "reused", "succeeded"]


def test_users_text_stays_text_and_a_failure_comes_with_the_end_of_its_logs(opened):
    batch = Batch(HOSTILE)
    script = r'seq 100000; printf "%s \033[31mred\377\n" "$text" >&2; exit 3'
    failing = batch.shell(script, name=HOSTILE[2:], params={"text": HOSTILE}, retries=1)
    batch.shell("true", name="next", after=[failing])
    batch.run(check=False)
    page = opened()
    assert page.inner_text("h1") == HOSTILE
    assert page.inner_text("summary") == f"{failing.name}: exit code 3, after 2 attempts"
    stderr, stdout = page.locator("pre").all_text_contents()
    assert stderr == f"{HOSTILE} red\ufffd\n"
    assert stdout.endswith("\n100000\n") and len(stdout) == 16384
    assert rows(page, "#jobs")[1][-1] == f'"{failing.name}" failed'
    page.locator(".box").first.click()
    page.click("#list td button")
    assert [row[2] for row in rows(page, "#job")] == ["failed (exit)"] * 2
    assert page.inner_text("#job h2") == failing.name
    page.click("#job form button")
    assert page.is_hidden("#job")
    assert (page.locator("img").count(), page.title()) == (0, f"{HOSTILE}, run 1")


def test_many_jobs_groups_and_failures_are_paged_cut_down_and_searched(opened):
    batch = Batch("many")
    jobs = [batch.shell("exit 1", name=f"bad/{n}") for n in range(120)]
    batch.shell("exit 2", name="bad/odd")
    for n in range(150):  # The groups need each other in circles.
        jobs.append(batch.shell("true", name=f"g{n % 50}x/{n}", after=jobs[120:][-3:]))
    batch.run(check=False)
    page = opened()
    assert page.locator(".box").count() == 41
    assert page.locator("summary").nth(1).inner_text() == "bad/odd: exit code 2"
    assert "has 21 more" in page.inner_text("#failures")
    assert "150 jobs" in page.inner_text("#critical-path")
    page.click("#next")
    assert (page.inner_text("#range"), len(rows(page, "#jobs"))) == ("26\u201350 of 271", 25)
    page.locator("#search").press_sequentially("CODE 2")
    assert [row[0] for row in rows(page, "#jobs")] == ["bad/odd"]
    page.click("[data-state=succeeded]")
    assert page.inner_text("#range").endswith(" of 150")
    for first in ("g0x/0", "g9x/9"):
        page.click("#list th >> text=Job")
        assert rows(page, "#jobs")[0][0] == first


def test_a_batch_is_reported_while_it_runs_and_after_its_driver_has_died(project, opened):
    text = f"""
    from batchyard import Batch
    batch = Batch("live")
    first = batch.shell('''echo >> "$LEDGER"; {Project.WAIT}''', name="first")
    batch.shell("true", name="second", after=[first])
    batch.run()
    """
    driver = project.start("run", project.write("live.py", text))
    project.wait_for_ledger(1)
    assert "It is still running" in opened().inner_text("header")
    driver.kill()
    driver.wait()
    page = opened()
    assert "Its driver is gone" in page.inner_text("header")
    assert [row[:2] for row in rows(page, "#jobs")] == [["first", "running"], ["second", "waiting"]]
    assert "running" in page.inner_text("#legend")
    project.open_gate()
    wait_for(lambda: project.states("status")["first"] == "succeeded")
    page = opened()
    assert [row[1] for row in rows(page, "#critical-path")] == ["first"]
    assert [row[0] for row in rows(page, "#resources")] == ["first"]


def test_the_latest_batch_is_reported_even_an_empty_one_and_a_bad_place_is_refused(project, opened):
    assert "no batch has run" in project.cli("report", "-o", "x", status=2).stderr
    for name in ("one", "two"):
        Batch(name).run()
    assert (opened().inner_text("h1"), opened("-b", "one").inner_text("h1")) == ("two", "one")
    assert "cannot write the report" in project.cli("report", "-o", "no/x.html", status=2).stderr
