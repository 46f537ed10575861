// A node's text and preview, which grow the node to fit and are never part of the workflow.
import { app } from "../../scripts/app.js";
import { Preview } from "./preview.js";
import { element } from "./views.js";

const MARGIN = 10;
const SETTLE_MS = 500;
let panelsMade = 0;

export class Panel {
  #content = element("halo-content");
  #text = element("halo-panel", this.#content);
  #box = element("halo-box");
  #textHeight = 32;
  #widget;
  // While the node is taller for the panel's sake: its own height, and the one it was given.
  #growth;

  constructor(node, { width, hasPreview }) {
    this.node = node;
    if (hasPreview) this.preview = new Preview(node, () => this.#arrange());
    node.setSize([Math.max(node.size[0], width), node.size[1]]);

    new ResizeObserver(() => {
      // The height reads zero while the node is collapsed or off screen.
      this.#textHeight = this.#content.offsetHeight || this.#textHeight;
      if (this.#content.offsetHeight) this.#grow();
    }).observe(this.#content);

    // The classic canvas lies under the box, and would not zoom.
    this.#box.addEventListener("wheel", (event) => {
      if (event.defaultPrevented) return;
      event.preventDefault();
      app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", event));
    });

    // The editor would take growing for an edit: Undo would undo that, and the node grow again.
    const onSerialize = node.onSerialize;
    node.onSerialize = (saved) => {
      onSerialize?.call(node, saved);
      saved.size = [saved.size[0], this.#ownHeight()];
    };
    const onConfigure = node.onConfigure;
    node.onConfigure = (saved) => {
      onConfigure?.call(node, saved);
      this.#growth = undefined;
      if (this.#widget) this.#grow();
    };
  }

  show(lines) {
    const content = element("", ...lines);
    // Drawing the same again would drop the user's selection.
    if (content.innerHTML === this.#content.innerHTML) return;
    this.#content.replaceChildren(...lines);
    this.#arrange();
  }

  #arrange() {
    // A video that is moved stops, so a part that is there stays where it is.
    if (!this.#content.firstChild) this.#text.remove();
    else if (!this.#text.parentNode) this.#box.prepend(this.#text);
    if (!this.preview?.height) this.preview?.element.remove();
    else if (!this.preview.element.parentNode) this.#box.append(this.preview.element);

    if (this.#box.firstChild) {
      this.#widget ??= this.#addWidget();
      this.#grow();
    } else if (this.#widget) {
      this.node.removeWidget(this.#widget);
      this.#widget = undefined;
    }
  }

  #addWidget() {
    const height = () =>
      (this.#text.parentNode ? this.#textHeight : 0) + (this.preview?.height ?? 0) + 2 * MARGIN;
    // Undo makes every node anew, and Nodes 2.0 keeps the old element of a widget with its name.
    const name = `halo_panel_${panelsMade++}`;
    const size = [...this.node.size];
    const widget = this.node.addDOMWidget(name, "halo_panel", this.#box, {
      serialize: false, // keeps it out of the prompt
      hideInPanel: true,
      hideOnZoom: !this.preview,
      margin: MARGIN,
      getMinHeight: height,
      getMaxHeight: () => (this.preview?.height ? Infinity : height()),
    });
    widget.serialize = false; // and this, out of the saved workflow
    if (this.node.graph) this.node.setSize(size);
    return widget;
  }

  #ownHeight() {
    const height = this.node.size[1];
    const { from, to = height } = this.#growth ?? { from: height };
    return to === height ? from : height;
  }

  #grow() {
    const { node } = this;
    const growth = node.graph ? { from: this.#ownHeight() } : undefined;
    this.#growth = growth;
    const needed = node.computeSize()[1];
    if (needed > node.size[1]) node.setSize([node.size[0], needed]);
    node.setDirtyCanvas(true, true);
    // Nodes 2.0 measures the node for itself, some frames later.
    if (growth) setTimeout(() => (growth.to = node.size[1]), SETTLE_MS);
  }
}
