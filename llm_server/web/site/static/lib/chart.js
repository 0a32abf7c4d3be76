import { el } from "./dom.js";
import { compact } from "./format.js";

const HEIGHT = 60;

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach((pair) => node.setAttribute(...pair));
  node.append(...children);
  return node;
}

// Each bar is {label, value}. The last one's label is `last`.
export function barChart(title, bars, { last, format = compact, look = "" }) {
  const peak = Math.max(0, ...bars.map((bar) => bar.value));
  const shapes = bars.map(({ label, value }, at) => {
    const height = value ? Math.max(1, (HEIGHT * value) / peak) : 0;
    return svg("rect", { x: at * 10 + 1, y: HEIGHT - height, width: 8, height }, svg("title", {}, `${label}: ${format(value)}`));
  });
  const summary = peak ? `peak ${format(peak)}` : "none";
  const frame = { viewBox: `0 0 ${bars.length * 10} ${HEIGHT}`, preserveAspectRatio: "none", class: `chart ${look}` };
  return el("div.card",
    el("div.row", el("h3", title), el("span.muted", summary)),
    svg("svg", { ...frame, role: "img", "aria-label": `${title}: ${summary}` }, ...shapes),
    el("div.row.muted", el("span", bars[0].label), el("span", last)));
}
