"""One HTML file about a batch's last run. It loads nothing, and runs only its own script."""

import time
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

import batchyard
from batchyard.core.states import State
from batchyard.journal.layout import Layout
from batchyard.ui.markup import COLOURS, Markup, joined, tag

from . import sections
from .data import script_data
from .diagram import diagram
from .facts import Facts
from .sections import duration, note


def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _header(facts: Facts) -> Markup:
    run, total = facts.run, facts.total()
    end, standing = run.ended, ""
    if end is None:
        # Jobs may have outlasted their driver.
        endings = (a.ending for a in facts.attempts if a.ending and a.run == run.id)
        ends = [e.started + e.seconds for e in endings if e.started and e.seconds]
        end = facts.now if facts.has_driver else max([run.active, *ends])
        standing = " It is still running." if facts.has_driver else " Its driver is gone."
    counts = [
        tag("button", tag("b", f"{count:,}"), state, data_state=state, style=f"--state:{colour}")
        for state, colour in COLOURS.items()
        if (count := total.count(state))
    ]
    times = {
        "elapsed": end - run.started,
        "critical path": sum(job.ending.seconds or 0.0 for job in facts.critical_path),
        "run time of all jobs": total.seconds,
    }
    figures = [tag("span", tag("b", duration(seconds)), name) for name, seconds in times.items()]
    reused = " A reused job has the times of the attempt that was reused."
    began = f"Run {run.id}, begun {_moment(run.started)} on {run.host}."
    return tag(
        "header",
        tag("h1", run.batch),
        note(began, standing, reused * bool(total.count(State.REUSED))),
        tag("div", counts, figures, class_="figures"),
    )


def _body(facts: Facts) -> list[Markup]:
    graph = None
    if facts.jobs:
        path = [job.group for job in facts.critical_path]
        graph = tag("div", diagram(facts.groups, facts.edges(), path), class_="scroll")
    parts: dict[str, object] = {
        "Graph": graph,
        "Failures": sections.failures(facts),
        "Timeline": _asset("timeline.html"),
        "Critical path": sections.critical_path(facts),
        "Resources": sections.resources(facts),
        "Jobs": _asset("jobs.html"),
    }
    return [
        tag("section", tag("h2", title), part, id=title.lower().replace(" ", "-"))
        for title, part in parts.items()
        if part
    ]


def page(layout: Layout) -> str:
    facts = Facts(layout)
    scripts = ("common.js", "timeline.js", "jobs.js")
    script = joined(map(_asset, scripts))
    digest = b64encode(sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = [
        Markup('<meta charset="utf-8">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("title", f"{facts.run.batch}, run {facts.run.id}"),
        tag("style", _asset("page.css")),
    ]
    body = [
        tag("main", _header(facts), _body(facts)),
        tag("footer", note(f"Written by batchyard {batchyard.__version__}, {_moment(facts.now)}.")),
        tag("script", script_data(facts), type="application/json", id="data"),
        tag("script", script),
    ]
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"
