// The timeline: a band for each group, in which attempts that overlap get lanes of their own.
{
  const [LABELS, AXIS, GAP, LANE, TALLEST] = [130, 24, 10, 14, 140];
  const canvas = $("#chart canvas");
  const critical = new Set(data.critical.map((job) => jobs.attempt[job]));
  const lanes = new Int32Array(attempts.job.length);
  let bands, whole, from, to, width, height, dragged;

  const isOpen = (attempt) => texts[attempts.status[attempt]] === "open";
  const startOf = (attempt) => attempts.submitted[attempt] + (attempts.queued[attempt] ?? 0);
  const xOf = (time) => LABELS + ((time - from) / (to - from)) * (width - LABELS - 8);
  const timeAt = (x) => from + ((x - LABELS) / (width - LABELS - 8)) * (to - from);

  function endOf(attempt) {
    const isUnderWay = isOpen(attempt) && ["queued", "running"].includes(stateOf(attempt));
    return isUnderWay
      ? data.now[attempts.run[attempt]]
      : startOf(attempt) + (attempts.ran[attempt] ?? 0);
  }

  // Gives each attempt the lane that has been free longest, and returns how many it took.
  function pack(members) {
    const byEnd = members.slice().sort((a, b) => endOf(a) - endOf(b) || a - b);
    let [used, freed] = [0, 0];
    for (const attempt of members) {
      const other = byEnd[freed];
      const isFree = other < attempt && endOf(other) <= attempts.submitted[attempt] + 1;
      lanes[attempt] = isFree ? lanes[byEnd[freed++]] : used++;
    }
    return used;
  }

  function arrange() {
    const run = +$("#run").value;
    const members = new Map(data.groups.map((name) => [name, []]));
    whole = 1;
    attempts.job.forEach((job, attempt) => {
      if (attempts.run[attempt] !== run) return;
      members.get(texts[jobs.group[job]]).push(attempt);
      whole = Math.max(whole, endOf(attempt));
    });
    [bands, height] = [[], AXIS];
    for (const [name, own] of members) {
      if (!own.length) continue;
      const used = pack(own);
      const lane = Math.min(LANE, TALLEST / used);
      bands.push({ name, own, lane, top: height + GAP / 2, size: used * lane });
      height += used * lane + GAP;
    }
    const states = new Set(bands.flatMap((band) => band.own.map(stateOf)));
    $("#legend").replaceChildren(
      ...Object.keys(data.colours)
        .filter((state) => state === "queued" || states.has(state))
        .map((state) => badge(state)),
      badge("critical path", "var(--critical)"),
    );
    zoom(0, whole);
  }

  function zoom(start, end) {
    [from, to] = [start, end];
    $("#whole").hidden = from === 0 && to === whole;
    draw();
  }

  function drawAxis(pen, colour) {
    const minutes = [1, 2, 5, 10, 30, 60, 120, 360, 720, 1440].map((n) => n * 60000);
    const steps = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 3e4, ...minutes];
    const least = ((to - from) * 90) / (width - LABELS);
    const step = steps.find((each) => each >= least) ?? Math.ceil(least / 864e5) * 864e5;
    pen.textAlign = "center";
    for (let time = Math.ceil(from / step) * step; time <= to; time += step) {
      const isFine = to >= 1000 && (step < 1000 || (step < 60000 && to >= 36e5));
      const label = !time ? "0" : isFine ? `${time / 1000}s` : duration(time);
      pen.fillStyle = colour("--line");
      pen.fillRect(Math.round(xOf(time)), AXIS - 4, 1, height);
      pen.fillStyle = colour("--muted");
      pen.fillText(label, Math.min(xOf(time), width - pen.measureText(label).width / 2), 10);
    }
  }

  function drawBand(pen, band, colour) {
    const thickness = Math.max(band.lane - (band.lane > 4 ? 2 : 0), 1);
    const bar = (attempt, start, end, least, rise = 0) => {
      if (end < from || start > to) return;
      const left = xOf(Math.max(start, from));
      const length = xOf(Math.min(end, to)) - left;
      const y = band.top + lanes[attempt] * band.lane + rise;
      const tall = Math.max(thickness - rise, least);
      pen.fillRect(left, y, Math.max(length - (length > 3), least), tall);
    };
    pen.fillStyle = data.colours.queued;
    for (const attempt of band.own) {
      if (attempts.queued[attempt]) bar(attempt, attempts.submitted[attempt], startOf(attempt), 0);
    }
    // Failures come last, so that thousands of successes cannot paint over one.
    const byState = new Map(Object.keys(data.colours).map((state) => [state, []]));
    for (const attempt of band.own) byState.get(stateOf(attempt)).push(attempt);
    for (const [state, own] of [...byState].sort(
      (a, b) => (a[0] === "failed") - (b[0] === "failed"),
    )) {
      pen.fillStyle = data.colours[state];
      for (const attempt of own)
        bar(attempt, startOf(attempt), endOf(attempt), state === "failed" ? 4 : 1);
    }
    pen.fillStyle = colour("--critical");
    for (const attempt of band.own.filter((each) => critical.has(each))) {
      bar(attempt, startOf(attempt), endOf(attempt), 2, Math.max(thickness - 3, 0));
    }
    let label = band.name;
    while (label.length > 1 && pen.measureText(label).width > LABELS - 14) {
      label = label.slice(0, Math.min(label.length - 2, 40)) + "\u2026";
    }
    pen.fillStyle = colour("--text");
    pen.textAlign = "left";
    pen.fillText(label, 0, band.top + band.size / 2);
    pen.fillStyle = colour("--line");
    pen.fillRect(0, Math.round(band.top - GAP / 2) - 1, width, 1);
  }

  function draw() {
    width = Math.max($("#chart").clientWidth, 2 * LABELS);
    const scale = window.devicePixelRatio;
    Object.assign(canvas, { width: width * scale, height: height * scale });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const style = getComputedStyle(canvas);
    const colour = (name) => style.getPropertyValue(name);
    const pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    Object.assign(pen, { font: `12px ${style.fontFamily}`, textBaseline: "middle" });
    drawAxis(pen, colour);
    for (const band of bands) drawBand(pen, band, colour);
  }

  // The nearest within a few pixels, as many are thinner than one.
  function attemptAt({ offsetX: x, offsetY: y }) {
    const band = bands.find((each) => y >= each.top && y < each.top + each.size);
    let [best, least] = [undefined, 4];
    for (const attempt of band && x >= LABELS ? band.own : []) {
      const top = band.top + lanes[attempt] * band.lane;
      const across = Math.max(xOf(attempts.submitted[attempt]) - x, x - xOf(endOf(attempt)), 0);
      const distance = across + Math.max(top - y, y - top - band.lane, 0);
      if (distance < least) [best, least] = [attempt, distance];
    }
    return best;
  }

  function point(event) {
    const [x, tip] = [event.offsetX, $("#tip")];
    const attempt = dragged === undefined ? attemptAt(event) : undefined;
    $("#selection").hidden = dragged === undefined;
    $("#selection").style.left = `${Math.min(x, dragged)}px`;
    $("#selection").style.width = `${Math.abs(x - dragged)}px`;
    tip.hidden = attempt === undefined;
    canvas.style.cursor = tip.hidden ? "crosshair" : "pointer";
    if (tip.hidden) return;
    const times = `queued ${duration(attempts.queued[attempt])}, ran ${duration(attempts.ran[attempt])}`;
    const text = isOpen(attempt) ? endingOf(attempt) : `${endingOf(attempt)}: ${times}`;
    tip.replaceChildren(element("b", [jobs.name[attempts.job[attempt]]]), element("div", [text]));
    tip.style.left = `${Math.max(Math.min(x + 12, width - tip.offsetWidth), 0)}px`;
    tip.style.top = `${event.offsetY + 16}px`;
  }

  function release(event) {
    if (dragged === undefined) return;
    const [left, right] = [dragged, event.offsetX].sort((a, b) => a - b);
    dragged = undefined;
    $("#selection").hidden = true;
    if (right - left > 5) {
      const start = Math.min(Math.max(timeAt(left), from), to - 1);
      zoom(start, Math.max(Math.min(timeAt(right), to), start + 1));
    } else if (attemptAt(event) !== undefined) {
      showJob(attempts.job[attemptAt(event)]);
    }
  }

  const runs = new Map();
  for (const run of attempts.run) runs.set(run, (runs.get(run) ?? 0) + 1);
  for (const [run, number] of [...runs].sort((a, b) => b[0] - a[0])) {
    const text = `run ${run}: ${count(number)} attempt${number === 1 ? "" : "s"}`;
    $("#run").append(element("option", [text], { value: run }));
  }
  if (runs.size) {
    $("#run").onchange = arrange;
    $("#whole").onclick = () => zoom(0, whole);
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      dragged = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = point;
    canvas.onpointerup = release;
    canvas.onpointerleave = canvas.onpointercancel = () => {
      dragged = undefined;
      $("#tip").hidden = $("#selection").hidden = true;
    };
    window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = draw;
    arrange();
  } else {
    $("#timeline").hidden = true;
  }
}
