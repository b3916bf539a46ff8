// Everything from the dispatcher enters the page through `write`, and so only ever as text.

export function write(element, text) {
  // Writing the same again would clear what the reader has selected.
  if (element.textContent !== text) element.textContent = text;
}

export function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

/** Gives `parent` exactly `count` children, and returns them. */
export function children(parent, count, make) {
  while (parent.childElementCount > count) parent.lastElementChild.remove();
  for (let i = parent.childElementCount; i < count; i++) parent.append(make());
  return [...parent.children];
}

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (value) => (value === null ? "–" : WHOLE.format(value));
export const rate = (value) => (value >= 100 ? WHOLE : SHORT).format(Math.round(value * 100) / 100);
export const percent = (share) => `${Math.round(share * 100)}%`;
export const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

function scaled(value, units) {
  const step = Math.max(0, Math.min(Math.floor(Math.log10(value) / 3), units.length - 1));
  return `${SHORT.format(value / 1000 ** step)} ${units[step]}`;
}

export const duration = (seconds) => scaled(Math.round(seconds * 1e9), ["ns", "µs", "ms", "s"]);
export const byteRate = (value) => scaled(Math.round(value), ["B/s", "kB/s", "MB/s", "GB/s"]);
