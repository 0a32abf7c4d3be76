// Text reaches a page only as text nodes, never as HTML.

export const byId = (id) => document.getElementById(id);

const isShown = (child) => child !== null && child !== undefined && child !== false;

// `kind` is a tag with any classes, such as "p.muted". A plain object after it sets properties.
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  node.append(...children.flat(2).filter(isShown));
  return node;
}

export const fill = (node, ...children) => node.replaceChildren(...children.flat(2).filter(isShown));

export const button = (label, onclick, look = "quiet") => el(`button.${look}`, { type: "button", onclick }, label);

export const badge = (word) => el(`span.badge.${word.replaceAll(" ", "-")}`, word);

export const heading = (tag, title, ...tools) => el("div.row.heading", el(tag, title), el("div.tools", tools));

// A list of names and values. Those without a value are left out.
export const facts = (pairs) =>
  el("dl", Object.entries(pairs).filter(([, value]) => isShown(value) && value !== "").map(([name, value]) => [el("dt", name), el("dd", value)]));

export function copyButton(source) {
  const node = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(source.textContent);
      node.textContent = "Copied";
      setTimeout(() => (node.textContent = "Copy"), 1500);
    } catch {
      getSelection().selectAllChildren(source); // without HTTPS there is no clipboard
    }
  });
  return node;
}

export function download(name, blob) {
  el("a", { href: URL.createObjectURL(blob), download: name }).click();
}
