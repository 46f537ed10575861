// Inputs that the editor does not handle as it should by itself.
import { app } from "../../scripts/app.js";

const LEAST_BUDGET = 0.01;

const widgetOf = (node, name) => node.widgets.find((widget) => widget.name === name);

// The editor fills in %date:...% and %Node.widget% only for a fixed list of its own nodes.
// Should it stop offering its function, the server does the same from the prompt.
export function expandPrefix(node) {
  const widget = widgetOf(node, "filename_prefix");
  widget.serializeValue = () =>
    window.comfyAPI?.utils?.applyTextReplacements?.(app, widget.value) ?? widget.value;
}

// The editor rounds to the arrows' step, and a budget rounded to 0 is no limit at all.
export function keepSmallBudgets(node) {
  const widget = widgetOf(node, "vram_budget_gb");
  Object.assign(widget.options, { precision: 2, round: LEAST_BUDGET });
  const callback = widget.callback;
  widget.callback = (value, ...rest) => {
    // Stepping down to 0 can leave a rounding error above it.
    const budget = value > 1e-9 ? Math.max(value, LEAST_BUDGET) : value;
    callback.call(widget, budget, ...rest);
  };
}
