import { ask } from "../lib/dialog.js";
import { badge, button, byId, download, el } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { moment, number, words } from "../lib/format.js";
import { poll, showProblem } from "../lib/notices.js";
import { call, send } from "../lib/session.js";
import { Table } from "../lib/table.js";

const ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/completions", "/v1/embeddings"];
const SHOWN_ERRORS = 5;

const isOpen = ({ status }) => ["validating", "in_progress"].includes(status);
const save = (id, name) => send(`/v1/files/${id}/content`).then(async (reply) => download(name, await reply.blob())).catch(showProblem);

function progress({ request_counts: { total, completed, failed }, expected_end_at: end }) {
  return total > 0 && [
    el("span.nowrap", `${number(completed + failed)} of ${number(total)}`), el("progress", { max: total, value: completed + failed, ariaHidden: "true" }),
    failed > 0 && el("small.refused", `${number(failed)} failed`), end && el("small", `likely done ${moment(end)}`),
  ];
}

// The member's batches: files of requests, which run while the GPU has time.
export class Batches {
  #started = false;
  #table = new Table("batches", {
    Batch: (batch) => [batch.metadata?.file ?? batch.endpoint, el("small", moment(batch.created_at))],
    Status: (batch) => [
      badge(batch.paused ? "paused" : words(batch.status)), batch.paused && el("small.warn", batch.paused),
      batch.errors?.data.slice(0, SHOWN_ERRORS).map(({ line, message }) => el("small.refused", line ? `Line ${line}: ${message}` : message)),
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
    "": ({ id }) => button("Delete", () => call(`/v1/files/${id}`, undefined, { method: "DELETE" }).then(() => this.#refresh()).catch(showProblem)),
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
    const [batches, files] = await Promise.all([call("/v1/batches"), call("/v1/files?limit=100")]);
    this.#table.show(batches.data);
    this.#files.show(files.data);
  }

  #create() {
    const file = fields.text("file", "File, with one request a line (JSONL)", { type: "file", required: true });
    ask({
      title: "New batch", verb: "Upload and start",
      text: 'Each line is like {"custom_id": "1", "body": {"messages": […]}}. The file and its results are kept on the server\'s disk for some days.',
      fields: [{ node: file.node, read: () => ({}) }, fields.choice("endpoint", "Route", ROUTES.map((route) => [route, route]))],
      act: async ({ endpoint }) => {
        const form = new FormData();
        form.append("purpose", "batch");
        form.append("file", file.input.files[0]);
        const { id, filename } = await call("/v1/files", form);
        await call("/v1/batches", { input_file_id: id, endpoint, metadata: { file: filename } });
        this.#refresh().catch(() => null);
      },
    });
  }

  #cancel({ id }) {
    ask({
      title: "Cancel this batch", verb: "Cancel the batch", danger: true, text: "You keep what has been answered, and pay only for that.",
      act: () => call(`/v1/batches/${id}/cancel`, {}).then(() => this.#refresh()),
    });
  }
}
