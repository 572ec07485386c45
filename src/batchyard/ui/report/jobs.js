// The table of jobs, of which only one page is ever in the document, and a job's attempts.
function showJob(job) {
  const row = (kind, cells) =>
    element(
      "tr",
      cells.map((cell) => element(kind, [cell])),
    );
  const rows = [];
  attempts.job.forEach((owner, attempt) => {
    if (owner !== job) return;
    const times = [attempts.submitted, attempts.queued, attempts.ran].map((c) =>
      duration(c[attempt]),
    );
    const ending = badge(endingOf(attempt), data.colours[stateOf(attempt)]);
    const id = attempts.id[attempt] && `, job ${attempts.id[attempt]}`;
    const place = [attempts.run[attempt], texts[attempts.target[attempt]] + id];
    rows.push(row("td", [...place, ending, ...times, coresText(attempt), memoryText(attempt)]));
  });
  const headings = [
    "Run",
    "Target",
    "Attempt",
    "Submitted at",
    "Queued",
    "Ran",
    "Cores",
    "Peak memory",
  ];
  const table = element("table", [element("thead", [row("th", headings)]), element("tbody", rows)]);
  const [why, message] = [texts[jobs.why[job]], texts[jobs.message[job]]];
  $("#job div").replaceChildren(
    element("h2", [jobs.name[job]]),
    element("p", [texts[jobs.call[job]]]),
    element("p", [badge(texts[jobs.state[job]]), message && `: ${message}`]),
    element("p", why ? [`Why: ${why}`] : [], { className: "note" }),
    element("div", rows.length ? [table] : [], { className: "scroll" }),
  );
  $("#job").showModal();
}

{
  const PAGE = 25;
  const ofAttempt = (read, otherwise) => (job) =>
    jobs.attempt[job] === null ? otherwise : read(jobs.attempt[job]);
  const measured = (title, value, text) => ({
    title,
    key: ofAttempt((attempt) => -(value(attempt) ?? -1), 1),
    cell: ofAttempt(text, NONE),
  });
  const timed = (title, times) =>
    measured(
      title,
      (a) => times[a],
      (a) => duration(times[a]),
    );
  const remark = (job) => texts[jobs.message[job]] || texts[jobs.why[job]];
  const link = (job) =>
    element("button", [jobs.name[job]], { className: "link", onclick: () => showJob(job) });
  const columns = [
    { title: "Job", key: (job) => jobs.name[job], cell: link },
    {
      title: "State",
      key: (job) => texts[jobs.state[job]],
      cell: (job) => badge(texts[jobs.state[job]]),
    },
    timed("Queued", attempts.queued),
    timed("Ran", attempts.ran),
    measured("Cores", coresUsed, coresText),
    measured("Peak memory", (attempt) => attempts.peak[attempt], memoryText),
    { title: "Why", key: remark, cell: remark },
  ];
  const call = (job) => texts[jobs.call[job]];
  if (jobs.call.some((text) => texts[text])) {
    columns.splice(1, 0, { title: "Arguments", key: call, cell: call });
  }
  const hasFailed = (job) => texts[jobs.state[job]] === "failed";
  const order = jobs.name.map((_, job) => job).sort((a, b) => hasFailed(b) - hasFailed(a));
  let found, first;

  function turnTo(start) {
    first = start;
    const page = found.slice(first, first + PAGE);
    const cells = (job) => columns.map((column) => element("td", [column.cell(job)]));
    $("#list tbody").replaceChildren(...page.map((job) => element("tr", cells(job))));
    const range = `${count(first + 1)}\u2013${count(first + page.length)} of ${count(found.length)}`;
    $("#range").textContent = page.length ? range : "no such job";
    $("#previous").disabled = !first;
    $("#next").disabled = first + PAGE >= found.length;
  }

  function filter() {
    const [search, group, state] = ["#search", "#group", "#state"].map((id) => $(id).value);
    const has = (text) => text.toLowerCase().includes(search.toLowerCase());
    const hits = texts.map(has);
    found = order.filter(
      (job) =>
        (!group || texts[jobs.group[job]] === group) &&
        (!state || texts[jobs.state[job]] === state) &&
        ([jobs.message, jobs.why, jobs.call].some((column) => hits[column[job]]) ||
          has(jobs.name[job])),
    );
    turnTo(0);
  }

  // Measures begin with the largest, and a second click turns the order round.
  function sortBy(column, heading) {
    const sign = heading.dataset.sign === "1" ? -1 : 1;
    const keys = jobs.name.map((_, job) => column.key(job));
    order.sort((a, b) => sign * ((keys[a] > keys[b]) - (keys[a] < keys[b])) || a - b);
    for (const other of heading.parentNode.children) {
      delete other.dataset.sign;
      other.removeAttribute("aria-sort");
    }
    const isRising = sign > 0 === (typeof keys[0] === "string");
    heading.dataset.sign = sign;
    heading.setAttribute("aria-sort", isRising ? "ascending" : "descending");
    filter();
  }

  function follow({ target }) {
    const { job, group, state } =
      target.closest("[data-job], [data-group], [data-state]")?.dataset ?? {};
    if (job) showJob(+job);
    if (!group && !state) return;
    [$("#search").value, $("#group").value, $("#state").value] = ["", group ?? "", state ?? ""];
    filter();
    $("#jobs").scrollIntoView();
  }

  for (const column of columns) {
    const heading = element("th", [element("button", [column.title], { className: "link" })]);
    heading.onclick = () => sortBy(column, heading);
    $("#list thead tr").append(heading);
  }
  const option = (value) => element("option", [value], { value });
  $("#group").append(...data.groups.map(option));
  $("#state").append(...[...new Set(jobs.state)].map((state) => option(texts[state])));
  $("#search").oninput = $("#group").onchange = $("#state").onchange = filter;
  $("#previous").onclick = () => turnTo(first - PAGE);
  $("#next").onclick = () => turnTo(first + PAGE);
  $("#job").addEventListener("click", ({ target }) => {
    if (target === $("#job")) target.close();
  });
  document.addEventListener("click", follow);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.matches(".box")) follow(event);
  });
  filter();
}
