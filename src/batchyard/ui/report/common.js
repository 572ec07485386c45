// The report's data, and how its values are shown. Users' text only ever becomes text nodes.
"use strict";

const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const { jobs, attempts, texts } = data;
const NONE = "\u2013";

function element(name, children = [], properties = {}) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

const count = (number) => number.toLocaleString("en");

function duration(milliseconds) {
  if (milliseconds === null) return NONE;
  if (milliseconds < 1000) return `${Math.round(milliseconds)}ms`;
  if (milliseconds < 10000) return `${+(milliseconds / 1000).toFixed(1)}s`;
  const seconds = Math.round(milliseconds / 1000);
  const minutes = Math.floor(seconds / 60);
  const two = (number) => String(number % 60).padStart(2, "0");
  if (minutes >= 60) return `${Math.floor(minutes / 60)}h${two(minutes)}m`;
  return minutes ? `${minutes}m${two(seconds)}s` : `${seconds}s`;
}

function size(bytes) {
  if (!bytes) return NONE;
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 4);
  return +(bytes / 1024 ** power).toFixed(1) + ["B", "KiB", "MiB", "GiB", "TiB"][power];
}

function coresUsed(attempt) {
  const [cpu, ran] = [attempts.cpu[attempt], attempts.ran[attempt]];
  return cpu === null || !ran ? null : cpu / ran;
}

const coresText = (attempt) =>
  `${coresUsed(attempt)?.toFixed(2) ?? NONE} of ${attempts.cores[attempt] / 1000}`;

const memoryText = (attempt) =>
  size(attempts.peak[attempt]) +
  (attempts.memory[attempt] ? ` of ${size(attempts.memory[attempt])}` : "");

// An attempt's end in the words of a job's states.
function stateOf(attempt) {
  const status = texts[attempts.status[attempt]];
  if (status === "open") return texts[jobs.state[attempts.job[attempt]]];
  return { ok: "succeeded", cancelled: "cancelled" }[status] ?? "failed";
}

function endingOf(attempt) {
  const [state, status] = [stateOf(attempt), texts[attempts.status[attempt]]];
  return state === "failed" && status !== "open" ? `failed (${status})` : state;
}

function badge(text, colour = data.colours[text]) {
  const made = element("span", [text], { className: "badge" });
  made.style.setProperty("--state", colour);
  return made;
}

for (const log of document.querySelectorAll("details")) {
  const toEnd = () => log.querySelectorAll("pre").forEach((p) => (p.scrollTop = p.scrollHeight));
  log.addEventListener("toggle", toEnd);
  if (log.open) toEnd();
}
