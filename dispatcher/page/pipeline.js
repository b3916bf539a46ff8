// A job's ops from the sources down, each with its share of the time, and lines that join them.

import { children, count, duration, fromTemplate, percent, write } from "./text.js";

const ROW = 30; // As in page.css.
const COLUMN = 14;
const MAX_COLUMNS = 6;

/** An op stays in the column of its first input, and frees those of its other inputs. */
function columnsOf(ops) {
  const columns = [];
  const taken = new Set();
  for (const { inputs } of ops) {
    inputs.forEach((input) => taken.delete(columns[input]));
    let column = columns[inputs[0]] ?? 0;
    while (taken.has(column)) column++;
    taken.add(column);
    columns.push(column);
  }
  return columns.map((column) => Math.min(column, MAX_COLUMNS - 1));
}

function shape(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

export function drawPipeline(section, ops) {
  const columns = columnsOf(ops);
  const x = (i) => columns[i] * COLUMN + 14;
  const y = (i) => (i + 0.5) * ROW;
  const edge = (from, to) => `M${x(from)},${y(from)}V${y(to) - 14}Q${x(from)},${y(to)} ${x(to)},${y(to)}`;
  const svg = section.querySelector("svg");
  svg.replaceChildren(
    shape("path", { d: ops.flatMap((op, i) => op.inputs.map((input) => edge(input, i))).join("") }),
    ...ops.map((op, i) => shape("circle", { cx: x(i), cy: y(i), r: 4, class: op.slowest ? "slowest" : "" })),
  );
  svg.setAttribute("height", ops.length * ROW);
  section.style.setProperty("--gutter", `${Math.max(0, ...columns) * COLUMN + 28}px`);
  section.querySelector(".empty").hidden = ops.length > 0;
  children(section.querySelector(".ops"), ops.length, () => fromTemplate("op")).forEach((row, i) => {
    const op = ops[i];
    row.classList.toggle("slowest", op.slowest);
    row.title = `${op.name}: ${count(op.elements)} elements in ${duration(op.seconds)}`;
    row.querySelector("i").style.width = `${op.share * 100}%`;
    write(row.querySelector("code"), op.name);
    write(row.querySelector(".share"), percent(op.share));
    write(row.querySelector(".each"), op.elements ? duration(op.seconds / op.elements) : "–");
  });
}
