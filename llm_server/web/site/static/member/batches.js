import { ask } from "../lib/dialog.js";
import { badge, button, byId, download, el } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { batchCounts, count, moment, number, withoutAdvice, words } from "../lib/format.js";
import { poll, showProblem } from "../lib/notices.js";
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

// The route that a file's first line names, if any. Only its start is read, since a file can be very large.
async function routeIn(file) {
  const named = [...(await file.slice(0, 65536).text()).matchAll(/"url"\s*:\s*"([^"]*)"/g)].map((match) => match[1]);
  return named.find((url) => ROUTES.includes(url));
}

// The member's batches: files of requests, which run while the GPU has time.
export class Batches {
  #started = false;
  #table = new Table("batches", {
    Batch: (batch) => [batch.metadata?.file ?? batch.endpoint, el("small", moment(batch.created_at))],
    Status: (batch) => [
      badge(batch.paused ? "paused" : words(batch.status)),
      batch.paused && [el("small.warn", withoutAdvice(batch.paused)), el("small", `It goes on by itself, if it can before ${moment(batch.expires_at)}.`)],
      batch.errors?.data.slice(0, SHOWN_ERRORS).map(({ line, message }) => el("small.refused", line ? `Line ${line}: ${message}` : message)),
      batch.errors?.data.length > SHOWN_ERRORS && el("small.refused", "More lines have mistakes."),
    ],
    Progress: progress,
    "": (batch) => [
      isOpen(batch) && button("Cancel", () => this.#cancel(batch)),
      batch.output_file_id && button("Results", () => save(batch.output_file_id, `${batch.id}.jsonl`)),
      batch.error_file_id && button("Errors", () => save(batch.error_file_id, `${batch.id}-errors.jsonl`)),
    ],
  }, { key: (batch) => batch.id, empty: "Hand in a file of requests, and collect the results here. They run while the GPU has time." });
  #files = new Table("files", {
    File: (file) => file.filename, Bytes: (file) => file.bytes, "Kept until": (file) => moment(file.expires_at),
    "": (file) => button("Delete", () => this.#delete(file)),
  }, { key: (file) => file.id, empty: "No files." });

  start() {
    if (this.#started) return;
    this.#started = true;
    byId("batch-list").append(this.#table.node, el("details", el("summary", "Your files"), this.#files.node));
    byId("new-batch").onclick = () => this.#create();
    byId("batch-section").hidden = false;
    poll(() => this.#refresh(), 3);
  }

  async #refresh() {
    const [batches, files] = await Promise.all([call("/v1/batches?limit=100"), call("/v1/files?limit=100")]);
    this.#table.show(batches.data);
    this.#files.show(files.data);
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
      status.textContent = `Uploading ${count(file.input.files[0].size, "byte")}. Keep this page open.`;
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
