import { byId, copyButton, el, fill } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { showProblem } from "../lib/notices.js";
import { call } from "../lib/session.js";

// Ready settings for the member's tools, with this site's address and a model's limits filled in.
export class Settings {
  #tool = fields.choice("tool", "Tool", []);
  #model = fields.choice("settings_model", "Model", []);
  #where = el("span.muted");
  #text = el("pre", { id: "settings-text" });
  #shortfalls = el("div", { id: "shortfalls" });
  #body = el("div", el("div.filters", this.#tool.node, this.#model.node), this.#shortfalls, el("div.row", this.#where, copyButton(this.#text)), this.#text,
    el("p.muted", "Your key is not in there. Put it in place of YOUR_KEY, or where the text has LLM_KEY, first run: ", el("code", "export LLM_KEY=YOUR_KEY")));
  #none = el("p.muted", { hidden: true }, "No chat model is on offer to you right now.");
  #found;

  constructor() {
    byId("settings").append(this.#body, this.#none);
    this.#tool.input.onchange = () => this.#draw();
    this.#model.input.onchange = () => this.#load().catch(showProblem);
  }

  async offer(models) {
    const picker = this.#model.input;
    const names = models.filter((model) => model.task === "Text").map((model) => model.id);
    if (String(names) !== String([...picker.options].map((option) => option.value))) {
      fill(picker, names.map((name) => new Option(name, name, false, name === picker.value)));
    }
    this.#body.hidden = !names.length;
    this.#none.hidden = names.length > 0;
    if (names.length) await this.#load();
  }

  async #load() {
    const model = this.#model.input.value;
    const found = await call(`/member/api/settings?${new URLSearchParams({ model })}`);
    if (model !== this.#model.input.value || JSON.stringify(found) === JSON.stringify(this.#found)) return;
    this.#found = found;
    if (!this.#tool.input.options.length) fill(this.#tool.input, found.tools.map(({ tool }) => new Option(tool, tool)));
    this.#draw();
  }

  #draw() {
    const { where, text, is_agent: isAgent } = this.#found.tools.find(({ tool }) => tool === this.#tool.input.value);
    this.#where.textContent = where.replaceAll("`", "");
    this.#text.textContent = text;
    fill(this.#shortfalls, isAgent && this.#found.shortfalls.map((line) => el("p.warn", line)));
  }
}
