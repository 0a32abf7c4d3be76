// What a page says outside its content: the result of an action, and that the server is away.

import { button, byId, el, fill } from "./dom.js";

let timer;

export function say(text, look = "good") {
  clearTimeout(timer);
  fill(byId("notice"), text && el(`div.toast.${look}`, el("span", text), button("Close", () => say(""))));
  if (look === "good") timer = setTimeout(() => fill(byId("notice")), 6000);
}

export const showProblem = (error) => say(error.message, "bad");

// Runs `task` now, and again after each pause while the page is in view. Returns what stops it.
export function poll(task, seconds) {
  let stopped = false;
  async function round(first) {
    if (stopped) return;
    try {
      if (first || !document.hidden) {
        await task();
        byId("outage").hidden = true;
      }
    } catch (error) {
      if (!stopped) Object.assign(byId("outage"), { textContent: `${error.message} Trying again…`, hidden: false });
    }
    setTimeout(round, seconds * 1000);
  }
  round(true);
  return () => {
    stopped = true;
  };
}

// Runs a form's handler once at a time, and shows its failure in the form.
export function onSubmit(form, handler) {
  const problem = el("p.problem", { role: "alert", hidden: true });
  const submit = form.querySelector("button:not([type=button])");
  (submit.closest(".tools") ?? submit).before(problem);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    problem.hidden = true;
    try {
      await handler();
    } catch (error) {
      Object.assign(problem, { textContent: error.message, hidden: false }).scrollIntoView({ block: "nearest" });
    } finally {
      form.ariaBusy = "false";
    }
  });
}
