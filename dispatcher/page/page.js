// Asks the dispatcher for its overview each second, and keeps the page in step with it.

import { Chart } from "./chart.js";
import { drawPipeline } from "./pipeline.js";
import { Table } from "./table.js";
import { byteRate, compact, count, fromTemplate, percent, rate, write } from "./text.js";

const POLL_MS = 1000;
const PATIENCE_MS = 8000;
const OPEN_JOBS = 3;
const BADGES = { failed: "Failed", waiting: "Waiting", fed: "Not waiting", measuring: "Measuring", idle: "No consumer" };

const byId = (id) => document.getElementById(id);

class JobCard {
  constructor(open) {
    this.element = byId("jobs").appendChild(fromTemplate("job"));
    this.element.open = open;
    this.element.addEventListener("toggle", () => this.#draw());
    this.rate = new Chart("Elements per second", "rate", rate, compact);
    this.wait = new Chart("Time spent waiting", "wait", percent, percent, 1);
    this.#part(".charts").append(this.rate.element, this.wait.element);
    this.consumers = new Table(this.#part(".consumers"), [
      ["Consumer", (each) => each.name + (each.connected ? "" : " (disconnected)")],
      ["Host", (each) => each.host],
      ["Epoch", (each) => count(each.epoch), "number"],
      ["Position", (each) => count(each.position), "number"],
      ["Elements/s", (each) => rate(each.elements_per_second), "number"],
      ["Waiting", (each) => percent(each.wait_share), "number"],
    ]);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  show(job, time) {
    this.job = job;
    this.rate.add(time, job.elements_per_second);
    this.wait.add(time, job.wait_share);
    this.#draw();
  }

  #draw() {
    const { job } = this;
    const wanted = job.wanted_executors === null ? "" : `, wants ${count(job.wanted_executors)}`;
    const share = job.state === "waiting" && job.wait_share ? ` ${percent(job.wait_share)}` : "";
    this.element.dataset.state = job.state;
    write(this.#part(".name"), job.name);
    write(this.#part(".badge"), BADGES[job.state] + share);
    write(this.#part(".facts"), job.facts.join(" · "));
    write(this.#part(".supply"), `Has ${count(job.executors)} executor${job.executors === 1 ? "" : "s"}${wanted}`);
    if (!this.element.open) return;
    write(this.#part(".advice"), job.advice ?? "");
    drawPipeline(this.#part(".pipeline"), job.ops);
    this.rate.draw(byteRate(job.bytes_per_second));
    this.wait.draw(job.consumer_count > 1 ? "worst consumer" : "");
    this.consumers.show(job.consumers, job.consumer_count);
  }
}

const cards = new Map();
const workers = new Table(byId("workers"), [
  ["Worker", (each) => each.id, "id"],
  ["Host", (each) => each.host],
  ["Tags", (each) => each.tags.join(", ")],
  ["Python", (each) => each.python, "number"],
  ["Executors", (each) => count(each.executors), "number"],
]);

function showJobs(jobs) {
  const live = new Set(jobs.map((job) => job.id));
  for (const [id, card] of cards) {
    if (live.has(id)) continue;
    card.element.remove();
    cards.delete(id);
  }
  jobs.forEach((job, place) => {
    if (!cards.has(job.id)) cards.set(job.id, new JobCard(place < OPEN_JOBS));
    cards.get(job.id).element.style.order = place; // Moving the element would drop the focus.
    cards.get(job.id).show(job, Date.now() / 1000);
  });
}

function hintOf({ jobs: [first], state, worker_count }) {
  if (!worker_count) return "Start a worker with: feedline worker --dispatcher HOST:PORT";
  if (!first) return "A job appears here when a trainer starts to read.";
  if (state === "waiting" && first.slowest_op) return `The slowest op of ${first.name} is ${first.slowest_op}.`;
  return "";
}

function showWanted(id, wanted, present) {
  write(byId(id), wanted ? `${count(wanted)} wanted` : "");
  byId(id).classList.toggle("short", wanted > present);
}

function show(overview) {
  const unlisted = overview.job_count - overview.jobs.length;
  document.querySelector("main").hidden = false;
  byId("summary").dataset.state = overview.state;
  write(byId("headline"), overview.headline);
  write(byId("hint"), hintOf(overview));
  write(byId("executors"), count(overview.executors));
  write(byId("worker-count"), count(overview.worker_count));
  write(byId("consumer-count"), count(overview.consumer_count));
  write(byId("bytes"), overview.consumer_count ? byteRate(overview.bytes_per_second) : "");
  showWanted("wanted-executors", overview.wanted_executors, overview.executors);
  showWanted("wanted-workers", overview.wanted_workers, overview.worker_count);
  showJobs(overview.jobs);
  write(byId("more-jobs"), unlisted ? `${count(unlisted)} more jobs are listed in the JSON.` : "");
  byId("workers").hidden = !overview.worker_count;
  workers.show(overview.workers, overview.worker_count);
}

async function ask() {
  try {
    const reply = await fetch("overview.json", { signal: AbortSignal.timeout(PATIENCE_MS) });
    return reply.ok ? await reply.json() : null;
  } catch {
    return null;
  }
}

let heardAt = null;

async function poll() {
  const overview = await ask();
  setTimeout(poll, POLL_MS);
  document.body.dataset.link = overview ? "live" : "gone";
  document.title = `${overview?.headline ?? "No answer"} · Feedline`;
  write(byId("link"), overview ? "Live" : "No answer");
  byId("gone").hidden = Boolean(overview);
  if (overview) {
    heardAt = new Date();
    show(overview);
  } else {
    const stale = heardAt ? ` The figures below are from ${heardAt.toLocaleTimeString()}.` : "";
    write(byId("gone"), `The dispatcher does not answer.${stale} This page keeps trying.`);
  }
}

poll();
