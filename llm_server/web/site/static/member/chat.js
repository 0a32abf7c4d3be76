import { byId, el, fill } from "../lib/dom.js";
import { duration, withoutAdvice } from "../lib/format.js";
import { send } from "../lib/session.js";

const ENDINGS = {
  length: "The reply was cut: it reached a limit on its length.",
  stopped: "You stopped the reply.",
  broken: "The reply was cut: the connection broke.",
};

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const whole = (rest + piece.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

// One reply, as it grows.
class Answer {
  content = "";
  ending = "broken";
  #thoughts = el("p");
  #reasoning = el("details", { hidden: true }, el("summary", "Reasoning"), this.#thoughts);
  #text = el("p");
  #status = el("p.muted", "…");
  node = el("div.turn.assistant", this.#reasoning, this.#text, this.#status);

  get begun() {
    return Boolean(this.content || this.#thoughts.textContent);
  }

  set status(text) {
    this.#status.textContent = text ?? "";
  }

  async read(response) {
    for await (const line of lines(response)) {
      if (line.startsWith(": ") && !this.begun) this.status = line.slice(2);
      if (!line.startsWith("data: {")) continue;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      if (chunk.choices[0]) this.#add(chunk.choices[0]);
    }
  }

  #add({ delta, finish_reason: ending }) {
    this.#thoughts.textContent += delta.reasoning ?? delta.reasoning_content ?? "";
    this.#reasoning.hidden = !this.#thoughts.textContent;
    if (!this.content) this.#reasoning.open = !delta.content;
    this.#text.textContent = this.content += delta.content ?? "";
    if (this.begun) this.status = "";
    this.ending = ending ?? this.ending;
  }
}

// The page's own chat. It is kept only in memory.
export class Chat {
  #form = byId("chat");
  #messages = [];
  #stopper = null;
  #countdown;
  #afterReply;

  constructor(afterReply) {
    this.#afterReply = afterReply;
    const { message } = this.#form.elements;
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      if (!this.#stopper) this.#ask(message.value);
    };
    message.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && this.#form.requestSubmit());
    byId("stop").onclick = () => this.#stopper?.abort();
    byId("new-chat").onclick = () => this.#clear();
  }

  offer(models) {
    const picker = this.#form.elements.model;
    const names = models.filter((model) => model.chat).map((model) => model.id);
    if (String(names) !== String([...picker.options].map((option) => option.value))) {
      fill(picker, names.map((name) => new Option(name, name, false, name === picker.value)));
    }
    picker.hidden = !names.length;
    byId("no-model").hidden = names.length > 0;
  }

  #clear() {
    this.#stopper?.abort();
    this.#messages = [];
    fill(byId("conversation"));
    this.#showProblem();
    this.#form.elements.message.focus();
  }

  async #ask(content) {
    const { model, message } = this.#form.elements;
    const [messages, question, answer] = [this.#messages, { role: "user", content }, new Answer()];
    const asked = el("div.turn.user", content);
    byId("conversation").append(asked, answer.node);
    message.value = "";
    this.#showProblem();
    this.#setStopper(new AbortController());
    try {
      const body = { model: model.value, messages: [...messages, question], stream: true };
      await answer.read(await send("/v1/chat/completions", body, { signal: this.#stopper.signal }));
    } catch (error) {
      if (error.name === "AbortError") answer.ending = "stopped";
      else if (!answer.begun || error.name !== "TypeError") this.#showProblem(error);
    }
    this.#setStopper(null);
    if (answer.begun || !["broken", "stopped"].includes(answer.ending)) {
      messages.push(question, { role: "assistant", content: answer.content });
      answer.status = ENDINGS[answer.ending];
    } else if (message.value) {
      answer.status = "This message was not answered."; // it stays above, so their new draft can too
    } else if (messages === this.#messages) {
      asked.remove();
      answer.node.remove();
      message.value = content;
    }
    this.#afterReply().catch(() => null); // the page's own polling reports an outage
  }

  #setStopper(stopper) {
    this.#stopper = stopper;
    byId("send").disabled = Boolean(stopper);
    byId("stop").hidden = !stopper;
  }

  #showProblem(error) {
    const node = byId("chat-problem");
    clearInterval(this.#countdown);
    node.hidden = !error;
    if (!error) return;
    const [end, advice] = [Date.now() + error.retryAfter * 1000, el("span", { ariaLive: "off" })];
    const tick = () => {
      const seconds = Math.ceil((end - Date.now()) / 1000);
      advice.textContent = seconds > 0 ? ` Try again in ${duration(seconds)}.` : " You can try again now.";
    };
    fill(node, withoutAdvice(error.message), advice);
    if (error.retryAfter) {
      tick();
      this.#countdown = setInterval(tick, 1000);
    }
    node.scrollIntoView({ block: "nearest" });
  }
}
