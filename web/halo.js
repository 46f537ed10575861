// Fits Halo's nodes into the editor: each one's panel and preview show its part of the last run.
import { app } from "../../scripts/app.js";
import { expandPrefix, keepSmallBudgets } from "./inputs.js";
import { Panel } from "./panel.js";
import { Preview } from "./preview.js";
import { followRuns, onRun, refresh } from "./runs.js";
import * as views from "./views.js";

const WAITING = "Run the workflow to see what Halo did.";
// A node with no placeholder has a panel only while there is something to warn of.
const KINDS = {
  HaloPatchVAE: {
    view: views.patchVaeView,
    placeholder: WAITING,
    width: 340,
    adapt: keepSmallBudgets,
  },
  HaloPatchModel: { view: views.patchModelView, placeholder: WAITING, width: 340 },
  HaloCompareVAE: {
    view: views.compareView,
    placeholder: "Run the workflow to compare Halo with stock ComfyUI.",
    width: 480,
    hasPreview: true,
  },
  HaloDecodeToVideo: { view: views.warningsView, width: 270, hasPreview: true, adapt: expandPrefix },
  HaloEncodeFromVideo: { view: views.warningsView, width: 270 },
};
const parts = new WeakMap();

// The server's ids for each node: inside a subgraph a path such as "12:3", one for each use of it.
function executionIds(graph, prefix = "", found = new Map()) {
  for (const node of graph.nodes) {
    const id = `${prefix}${node.id}`;
    if (node.subgraph) executionIds(node.subgraph, `${id}:`, found);
    else if (parts.has(node)) found.set(node, [...(found.get(node) ?? []), id]);
  }
  return found;
}

function show(run, node, allIds) {
  const { view, placeholder } = KINDS[node.comfyClass];
  const { panel, preview } = parts.get(node);
  const ids = allIds.filter((id) => run?.nodes[id]?.class_type === node.comfyClass);
  const output = ids.map((id) => run.outputs[id]).findLast(Boolean);

  const lines = ids.length ? view(run, ids, output) : [];
  lines.push(...(preview?.show(run, allIds[0], output) ?? []));
  if (placeholder && !run) {
    lines.push(views.muted(placeholder));
  } else if (placeholder) {
    if (ids.length || run.status === "refused") lines.unshift(...views.outcome(run));
    if (!lines.length) lines.push(views.muted("This node took no part in the last run."));
  }
  panel.show(lines);
}

app.registerExtension({
  name: "halo.panels",

  setup() {
    const href = new URL("halo.css", import.meta.url).href;
    const link = Object.assign(document.createElement("link"), { rel: "stylesheet", href });
    document.head.append(link);

    followRuns();
    onRun((run) => executionIds(app.rootGraph).forEach((ids, node) => show(run, node, ids)));
  },

  afterConfigureGraph() {
    refresh();
  },

  nodeCreated(node) {
    const kind = KINDS[node.comfyClass];
    if (!kind) return;
    kind.adapt?.(node);
    const panel = new Panel(node, kind.width);
    const preview = kind.hasPreview ? new Preview(node) : undefined;
    parts.set(node, { panel, preview });
    if (kind.placeholder) panel.show([views.muted(kind.placeholder)]);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      preview?.onExecuted(output);
      refresh();
    };
    refresh();
  },
});
