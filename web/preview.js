// Keeps the editor's own preview on a node to that node's result in the last run.
import { api } from "../../scripts/api.js";
import { refresh } from "./runs.js";
import { warning } from "./views.js";

const pathOf = ({ subfolder, filename }) => [subfolder, filename].filter(Boolean).join("/");
const keyOf = (output) => (output?.images ?? []).map(pathOf).join("\n");

function canPlay({ filename, subfolder, type }) {
  const video = document.createElement("video");
  video.preload = "metadata";
  video.src = api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type })}`);
  return new Promise((resolve) => {
    // A browser that lacks the picture's codec may still play the sound.
    video.onloadedmetadata = video.onerror = () => resolve(video.videoWidth > 0);
  });
}

export class Preview {
  #shown;
  #unplayable;

  constructor(node) {
    this.node = node;
  }

  // The editor gives a result to the node of that id in whichever tab is open.
  onExecuted(output) {
    const key = (this.#shown = keyOf(output));
    // The classic canvas keeps the old picture until it has loaded a new one, which may be never.
    this.node.videoContainer?.replaceChildren();
    if (!key) this.node.imgs = undefined;
    if (!key || !output.animated?.[0]) return;
    canPlay(output.images[0]).then((plays) => {
      this.#unplayable = plays ? undefined : key;
      if (!plays) refresh();
    });
  }

  // Returns what must be said in place of the picture.
  show(run, id, output) {
    const key = keyOf(output);
    // With no run, what the editor has put there by itself stays, as when it opens an old job.
    const isKnown = run ? output || run.status !== "running" : this.#shown !== undefined;
    if (isKnown && key !== this.#shown) {
      const shown = key ? output : { images: [] };
      api.dispatchCustomEvent("executed", { node: id, display_node: id, output: shown });
      this.node.setDirtyCanvas(true, true);
    }
    if (key !== this.#unplayable) return [];
    const path = pathOf(output.images[0]);
    const advice = "Open it from the output folder, or set codec to h264 to see it here.";
    return [warning(`This browser cannot play ${path}. ${advice}`)];
  }
}
