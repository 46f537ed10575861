// Automatic mode's setting, and the indicator in the top bar that opens the last run's calls.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { onRun } from "./runs.js";
import { callsView, element, modelsView, muted, outcome, recordsOf } from "./views.js";

const SETTING = "Halo.Automatic";

const popover = Object.assign(element("halo-panel halo-popover"), { popover: "auto" });
let server = {};
let isChosen = false;
let run;

const isOverridden = () => server.set_by === "HALO_AUTO";
const isOn = () => (isOverridden() ? server.enabled : isChosen);

function modeText() {
  const mode = `Automatic mode is ${isOn() ? "on" : "off"}`;
  if (isOverridden()) return `${mode}: HALO_AUTO is set on the server, and overrides the setting.`;
  return `${mode}. Its switch is in Settings, under Halo.`;
}

function render() {
  const [calls, models] = ["calls", "models"].map((kind) => (run ? recordsOf(run, kind) : []));
  const hasRecords = calls.length + models.length > 0;
  const lines = run ? [...outcome(run), ...modelsView(run, models), ...callsView(run, calls)] : [];
  if (!run) lines.push(muted("Run the workflow to see what Halo did."));
  else if (!hasRecords && run.status === "success") lines.push(muted("Halo took no part in it."));
  const heading = element("halo-verdict", "Halo in this workflow's last run");
  popover.replaceChildren(element("halo-content", heading, ...lines, muted(modeText())));

  // The editor draws the button once, so the style sheet takes its look from here.
  let look = hasRecords && run.status === "success" ? "good" : "idle";
  if (popover.querySelector(".halo-warning")) look = "warning";
  document.documentElement.dataset.halo = isOn() || hasRecords ? look : "hidden";
}

async function askServer() {
  server = await (await api.fetchApi("/halo/automatic")).json();
  render();
}

function open() {
  const button = document.querySelector(".halo-indicator");
  const { bottom, right } = button.getBoundingClientRect();
  popover.style.top = `${bottom + 12}px`;
  popover.style.right = `clamp(8px, ${innerWidth - right}px, 100vw - 408px)`;
  button.popoverTargetElement = popover; // the browser opens or closes it as this click ends
}

app.registerExtension({
  name: "halo.automatic",

  settings: [
    {
      id: SETTING,
      category: ["Halo", "Automatic mode", "Automatic"],
      name: "Use Halo in every workflow",
      tooltip:
        "Runs each picture VAE and diffusion model on Halo, with its defaults and with no node " +
        "added. Workflows still open without Halo, and a Halo node's own settings win.",
      type: "boolean",
      defaultValue: false,
      onChange(value) {
        isChosen = value;
        render();
        if (value === isOn()) return;
        app.extensionManager.toast.add({ severity: "warn", summary: "Halo", detail: modeText() });
      },
    },
  ],

  actionBarButtons: [
    {
      class: "halo-indicator",
      icon: "halo-mark",
      label: "Halo",
      tooltip: "What Halo did in the last run",
      onClick: open,
    },
  ],

  setup() {
    document.body.append(popover);
    onRun((last) => {
      run = last;
      render();
    });
    api.addEventListener("reconnected", askServer);
    askServer();
  },
});
