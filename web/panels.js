// What the panels show. Every string goes in as text: names can come from model files.

const gib = (bytes) => (bytes / 2 ** 30).toFixed(2);

function element(className, ...children) {
  const div = document.createElement("div");
  div.className = className;
  div.append(...children);
  return div;
}

class Panel {
  height = 32;
  onResize = () => {};

  constructor(placeholder) {
    this.content = element("halo-content", element("halo-muted", placeholder));
    this.element = element("halo-panel", this.content);
    new ResizeObserver(() => {
      // The height reads zero while the node is collapsed or off screen.
      const height = this.content.offsetHeight;
      if (height && height !== this.height) {
        this.height = height;
        this.onResize();
      }
    }).observe(this.content);
  }
}

function memoryBar({ peak_bytes: peak, budget_bytes: budget }) {
  const fill = element(peak > budget ? "halo-fill halo-over" : "halo-fill");
  fill.style.width = `${Math.min(100, (100 * peak) / budget)}%`;
  return element("halo-bar", fill);
}

function describe(record) {
  const { family, operation, shape, seconds, peak_bytes: peak, budget_bytes: budget } = record;
  const lines = [
    element("halo-title", `${family} ${operation} ${shape.join("x")} in ${seconds.toFixed(2)} s`),
  ];
  if (record.ran_stock) {
    lines.push(element("halo-warning", "ComfyUI's own code ran instead of Halo."));
  } else {
    const how = [record.backend, record.route, record.precision].filter(Boolean).join(" · ");
    const memory = `Peak memory ${gib(peak)} GiB` + (budget ? ` of ${gib(budget)} GiB` : "");
    lines.push(element("", how), element("halo-muted", record.plan), element("", memory));
    if (budget) lines.push(memoryBar(record));
  }
  return [...lines, ...record.fallbacks.map((reason) => element("halo-warning", reason))];
}

export class PatchPanel extends Panel {
  width = 340;

  constructor() {
    super("Run the workflow to see what Halo did.");
  }

  showOutput({ text: [summary], active: [active] }) {
    // A cached node's output comes again after the decode, and must not wipe its record.
    if (this.summary !== undefined && this.summary !== summary) this.record = undefined;
    this.summary = summary;
    this.active = active;
    this.render();
  }

  showRecord(record) {
    this.record = record;
    this.render();
  }

  render() {
    const lines = this.record ? describe(this.record) : [];
    const tone = this.active ? "halo-muted" : "halo-warning";
    if (this.summary) lines.unshift(element(tone, this.summary));
    this.content.replaceChildren(...lines);
  }
}

export class ComparePanel extends Panel {
  width = 560;

  constructor() {
    super("Run the workflow to compare Halo with stock ComfyUI.");
  }

  showOutput({ text }) {
    this.content.replaceChildren(element("halo-table", text.join("\n\n")));
  }
}

export class WarningPanel extends Panel {
  width = 270;

  constructor(warnings) {
    super("");
    this.content.replaceChildren(...warnings.map((text) => element("halo-warning", text)));
  }
}
