import { byId, copyButton } from "./lib/dom.js";
import { poll } from "./lib/notices.js";

for (const snippet of document.querySelectorAll(".snippet")) snippet.querySelector(".row").append(copyButton(snippet.querySelector("pre")));

async function refresh() {
  const reply = await fetch("/").catch(() => null);
  if (!reply?.ok) throw new Error("The server does not answer.");
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").getElementById("live");
  if (!fresh.isEqualNode(byId("live"))) byId("live").replaceWith(fresh);
}

setTimeout(() => poll(refresh, 10), 10_000);
