// Fits Halo's nodes into the editor: their panels, fed by the server's messages, and file names.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ComparePanel, PatchPanel, WarningPanel } from "./panels.js";

const PANEL_TYPES = { HaloPatchVAE: PatchPanel, HaloCompareVAE: ComparePanel };
const WIDGET_MARGIN = 10;
const panels = new WeakMap();

function attach(node, panel) {
  const height = () => panel.height + 2 * WIDGET_MARGIN;
  const widget = node.addDOMWidget("halo_panel", "halo_panel", panel.element, {
    serialize: false, // keeps it out of the prompt
    margin: WIDGET_MARGIN,
    getMinHeight: height,
    getMaxHeight: height,
  });
  widget.serialize = false; // and this, out of the saved workflow

  const grow = () => {
    const needed = node.computeSize();
    node.setSize([Math.max(node.size[0], panel.width), Math.max(node.size[1], needed[1])]);
    node.setDirtyCanvas(true, true);
  };
  panel.onResize = grow;
  grow();
  return widget;
}

function afterExecuted(node, act) {
  const onExecuted = node.onExecuted;
  node.onExecuted = function (output) {
    onExecuted?.apply(this, arguments);
    act(output);
  };
}

// The panel is there only while the last run has warnings, so that the preview keeps its room.
function showWarnings(node) {
  let widget;
  afterExecuted(node, (output) => {
    if (widget) node.removeWidget(widget);
    widget = output?.warnings?.length ? attach(node, new WarningPanel(output.warnings)) : undefined;
  });
}

// The editor fills in %date:...% and %Node.widget% only for a fixed list of its own nodes.
// Should it stop offering its function, the server does the same from the prompt.
function expandPrefix(node) {
  const widget = node.widgets.find(({ name }) => name === "filename_prefix");
  widget.serializeValue = () =>
    window.comfyAPI?.utils?.applyTextReplacements?.(app, widget.value) ?? widget.value;
}

// Inside subgraphs, the server's id for a node is a path such as "12:3".
function findNode(executionId) {
  let graph = app.rootGraph ?? app.graph;
  let node;
  for (const id of executionId.split(":")) {
    node = graph?.getNodeById(id);
    graph = node?.subgraph;
  }
  return node;
}

app.registerExtension({
  name: "halo.panels",

  setup() {
    const href = new URL("halo.css", import.meta.url).href;
    const link = Object.assign(document.createElement("link"), { rel: "stylesheet", href });
    document.head.append(link);

    // A record comes from the node that decodes, long after the patch node ran or was cached.
    api.addEventListener("halo.record", ({ detail: record }) => {
      if (record.owner) panels.get(findNode(record.owner))?.showRecord?.(record);
    });
  },

  nodeCreated(node) {
    const Panel = PANEL_TYPES[node.comfyClass];
    if (Panel) {
      const panel = new Panel();
      attach(node, panel);
      panels.set(node, panel);
      afterExecuted(node, (output) => output?.text && panel.showOutput(output));
    }
    if (node.comfyClass === "HaloEncodeFromVideo") showWarnings(node);
    if (node.comfyClass === "HaloDecodeToVideo") {
      showWarnings(node);
      expandPrefix(node);
    }
  },
});
