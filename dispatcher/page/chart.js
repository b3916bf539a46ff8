// One figure over time, since the page was opened.

import { fromTemplate, write } from "./text.js";

const MIN_SECONDS = 30;
const MAX_SECONDS = 600;
const GAP_SECONDS = 6;

/** The first of 1, 2, 3, 4, 6 and 8 times a power of ten that leaves room above `value`. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 0.1)));
  return [1, 2, 3, 4, 6, 8, 10, 20].find((step) => step * power >= value * 1.05) * power;
}

export class Chart {
  #points = [];

  /** With no `top`, the axis follows the values. */
  constructor(title, kind, format, formatAxis, top) {
    Object.assign(this, { format, formatAxis, top, element: fromTemplate("chart") });
    this.element.className = kind;
    write(this.element.querySelector("h3"), title);
  }

  add(time, value) {
    this.#points.push({ time, value });
    while (this.#points[0].time < time - MAX_SECONDS) this.#points.shift();
  }

  draw(aside = "") {
    const part = (selector) => this.element.querySelector(selector);
    const last = this.#points.at(-1);
    const span = Math.max(last.time - this.#points[0].time, MIN_SECONDS);
    const top = this.top ?? ceiling(Math.max(...this.#points.map((point) => point.value)));
    // A time in which nothing was heard stays blank.
    const runs = [];
    this.#points.forEach(({ time, value }, i) => {
      if (!i || time - this.#points[i - 1].time > GAP_SECONDS) runs.push([]);
      runs.at(-1).push([1 - (last.time - time) / span, 1 - value / top]);
    });
    const area = (run) => `M${run[0][0]},1L${run.join("L")}V1Z`;
    part(".line").setAttribute("d", runs.map((run) => `M${run.join("L")}h0`).join(""));
    part(".area").setAttribute("d", runs.map(area).join(""));
    write(part(".now"), this.format(last.value));
    write(part(".aside"), aside);
    write(part(".top"), this.formatAxis(top));
    write(part(".since"), span < 120 ? `${Math.round(span)} s ago` : `${Math.round(span / 60)} min ago`);
  }
}
