import { byId, copyButton } from "./lib/dom.js";
import { poll } from "./lib/notices.js";

for (const snippet of document.querySelectorAll(".snippet")) snippet.querySelector(".row").append(copyButton(snippet.querySelector("pre")));

async function refreshModels() {
  const reply = await fetch("/").catch(() => null);
  if (!reply?.ok) throw new Error("The server does not answer.");
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").getElementById("models");
  if (!fresh.isEqualNode(byId("models"))) byId("models").replaceWith(fresh);
}

setTimeout(() => poll(refreshModels, 10), 10_000);
