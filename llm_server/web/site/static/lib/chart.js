import { el } from "./dom.js";
import { compact } from "./format.js";

const HEIGHT = 60;

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach((pair) => node.setAttribute(...pair));
  node.append(...children);
  return node;
}

// Each bar is {label, value}. The last one's label is `last`. With `onPick`, a click on a bar's column gives its number.
export function barChart(title, bars, { last, format = compact, look = "", onPick, picked }) {
  const peak = Math.max(0, ...bars.map((bar) => bar.value));
  const shapes = bars.map(({ label, value }, at) => {
    const height = value ? Math.max(1, (HEIGHT * value) / peak) : 0;
    return svg("rect", { x: at * 10 + 1, y: HEIGHT - height, width: 8, height }, svg("title", {}, `${label}: ${format(value)}`));
  });
  const columns = !onPick ? [] : bars.map(({ label, value }, at) => {
    const column = svg("rect", { x: at * 10, y: 0, width: 10, height: HEIGHT, class: at === picked ? "column picked" : "column" }, svg("title", {}, `${label}: ${format(value)}`));
    column.onclick = () => onPick(at);
    return column;
  });
  const summary = peak ? `peak ${format(peak)}` : "none";
  const frame = { viewBox: `0 0 ${bars.length * 10} ${HEIGHT}`, preserveAspectRatio: "none", class: `chart ${look}` };
  return el("div.card",
    el("div.row", el("h3", title), el("span.muted", summary)),
    svg("svg", { ...frame, role: "img", "aria-label": `${title}: ${summary}` }, ...shapes, ...columns),
    el("div.row.muted", el("span", bars[0].label), el("span", last)));
}
