import { ask } from "../lib/dialog.js";
import { badge, button, byId, download, el } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { batchCounts, batchStatus, moment, number, size, withoutAdvice } from "../lib/format.js";
import { poll, showProblem } from "../lib/notices.js";
import { Pager } from "../lib/pager.js";
import { call, send } from "../lib/session.js";
import { Table } from "../lib/table.js";

const ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/completions", "/v1/embeddings"];
const SHOWN_ERRORS = 5;

const isOpen = ({ status }) => ["validating", "in_progress"].includes(status);
const save = (id, name) => send(`/v1/files/${id}/content`).then(async (reply) => download(name, await reply.blob())).catch(showProblem);

function progress({ status, request_counts: counts, expected_end_at: end }) {
  const { done, total, failures } = batchCounts({ status, ...counts });
  return total > 0 && [
    el("span.nowrap", `${number(done)} of ${number(total)}`), el("progress", { max: total, value: done, ariaHidden: "true" }),
    failures && el("small.refused", failures), end && el("small", `likely done ${moment(end)}`),
  ];
}

function outlook({ resumes_at: resumes, expires_at: expires }) {
  if (!resumes) return `It goes on by itself, if it can before ${moment(expires)}.`;
  return resumes < expires ? `It goes on by itself at ${moment(resumes)}.` : `That lasts until ${moment(resumes)}, and the batch expires at ${moment(expires)}.`;
}

async function readList(path) {
  const rows = [];
  for (let page = { has_more: true }; page.has_more; rows.push(...page.data)) {
    page = await call(`${path}?limit=100${rows.length ? `&after=${rows.at(-1).id}` : ""}`);
  }
  return rows;
}

// The route that a file's first line names, if any. Only its start is read, since a file can be very large.
async function routeIn(file) {
  const named = [...(await file.slice(0, 65536).text()).matchAll(/"url"\s*:\s*"([^"]*)"/g)].map((match) => match[1]);
  return named.find((url) => ROUTES.includes(url));
}

// The member's batches: files of requests, which run while the GPU has time.
export class Batches {
  #started = false;
  #found = { batches: [], files: [] };
  #pagers = { batches: new Pager(20, () => this.#draw()), files: new Pager(20, () => this.#draw()) };
  #table = new Table("batches", {
    Batch: (batch) => [
      el("span.name", batch.input_file_name ?? batch.metadata?.file ?? batch.endpoint), el("small", moment(batch.created_at)), el("small.id.name", batch.id),
    ],
    Status: (batch) => [
      badge(batchStatus({ ...batch, ...batch.request_counts })),
      batch.paused && [el("small.warn", withoutAdvice(batch.paused)), el("small", outlook(batch))],
      !batch.errors && batch.end_cause && el("small.refused", batch.status === "completed" ? `The commonest error: ${batch.end_cause}` : batch.end_cause),
      batch.errors?.data.slice(0, SHOWN_ERRORS).map(({ line, message }) => el("small.refused", line ? `Line ${line}: ${message}` : message)),
      batch.errors?.data.length > SHOWN_ERRORS && el("small.refused", "More lines have mistakes."),
    ],
    Progress: progress,
    "": (batch) => [
      isOpen(batch) && button("Cancel", () => this.#cancel(batch)),
      this.#result("Results", batch.output_file_id, `${batch.id}.jsonl`),
      this.#result("Errors", batch.error_file_id, `${batch.id}-errors.jsonl`),
    ],
  }, { key: (batch) => batch.id, empty: "Hand in a file of requests, and collect the results here. They run while the GPU has time." });
  #files = new Table("files", {
    File: (file) => el("span.name", file.filename), Size: (file) => size(file.bytes), "Kept until": (file) => moment(file.expires_at),
    "": (file) => button("Delete", () => this.#delete(file)),
  }, { key: (file) => file.id, empty: "No files." });

  start() {
    if (this.#started) return;
    this.#started = true;
    byId("batch-list").append(this.#table.node, this.#pagers.batches.node, el("details", el("summary", "Your files"), this.#files.node, this.#pagers.files.node));
    byId("new-batch").onclick = () => this.#create();
    byId("batch-section").hidden = false;
    poll(() => this.#refresh(), 3);
  }

  async #refresh() {
    // Batches first: a result that one of them names is then among the files, unless it is gone.
    const batches = await readList("/v1/batches");
    const files = await readList("/v1/files");
    this.#found = { batches, files };
    this.#draw();
  }

  #draw() {
    this.#table.show(this.#pagers.batches.slice(this.#found.batches));
    this.#files.show(this.#pagers.files.slice(this.#found.files));
  }

  #result(label, id, name) {
    if (!id) return null;
    return this.#found.files.some((file) => file.id === id) ? button(label, () => save(id, name)) : el("small", `${label}: no longer kept`);
  }

  #create() {
    const file = fields.text("file", "File, with one request a line (JSONL)", { type: "file", required: true });
    const route = fields.choice("endpoint", "Route", ROUTES.map((one) => [one, one]));
    const status = el("p.muted", { role: "status" });
    let uploaded; // kept for a second try, which would otherwise use up their room with a copy
    file.input.onchange = async () => {
      uploaded = null;
      route.input.value = (file.input.files[0] && (await routeIn(file.input.files[0]))) ?? route.input.value;
    };
    const upload = (signal) => {
      const form = new FormData();
      form.append("purpose", "batch");
      form.append("file", file.input.files[0]);
      status.textContent = `Uploading ${size(file.input.files[0].size)}. Keep this page open.`;
      return call("/v1/files", form, { signal }).finally(() => (status.textContent = ""));
    };
    ask({
      title: "New batch", verb: "Upload and start",
      text: 'Each line is like {"custom_id": "1", "body": {"messages": […]}}. The file and its results are kept on the server\'s disk for some days.',
      fields: [{ node: file.node, read: () => ({}) }, route, { node: status, read: () => ({}) }],
      act: async ({ endpoint }, signal) => {
        // After a lost reply the batch may be there already, and a second one would be charged too.
        const isMade = uploaded && (await call("/v1/batches", undefined, { signal })).data.some((batch) => batch.input_file_id === uploaded.id);
        uploaded ??= await upload(signal);
        if (!isMade) await call("/v1/batches", { input_file_id: uploaded.id, endpoint, metadata: { file: uploaded.filename } }, { signal });
        this.#refresh().catch(() => null);
      },
    });
  }

  #delete({ id, filename }) {
    ask({
      title: `Delete ${filename}`, verb: "Delete", danger: true, text: "This cannot be undone.",
      act: () => call(`/v1/files/${id}`, undefined, { method: "DELETE" }).then(() => this.#refresh()),
    });
  }

  #cancel({ id }) {
    ask({
      title: "Cancel this batch", verb: "Cancel the batch", danger: true, text: "You keep what has been answered, and pay only for that.",
      act: () => call(`/v1/batches/${id}/cancel`, {}).then(() => this.#refresh()),
    });
  }
}
