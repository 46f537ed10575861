// A node's pictures or clips, one at a time. The editor's own preview shows only a batch's first
// clip, calls a file that the browser cannot play an error, and takes only what has just been sent.
import { api } from "../../scripts/api.js";
import { element, muted, tagged } from "./views.js";

const LEAST_HEIGHT = 120;
const MOST_HEIGHT = 400;

const pathOf = ({ subfolder, filename }) => [subfolder, filename].filter(Boolean).join("/");

export class Preview {
  element = element("halo-preview");
  // What it needs. The node's width and the picture's shape decide that.
  height = 0;
  #key = "";
  #path;

  constructor(node, onResize) {
    Object.assign(this, { node, onResize });
    node.hideOutputImages = true; // for Nodes 2.0
    node.onDrawBackground = () => {}; // and for the classic canvas
  }

  // `version` tells two files apart that have had the same name.
  show(output, version) {
    const files = output?.images ?? [];
    const key = files.length ? JSON.stringify([files.map(pathOf), version]) : "";
    if (key === this.#key) return;
    this.#key = key;
    const chosen = files.find((file) => pathOf(file) === this.#path) ?? files[0];
    if (chosen) return this.#choose(chosen, files, output.animated?.[0], version);
    this.element.replaceChildren();
    this.#resize(0);
  }

  #choose(file, files, isVideo, version) {
    const { filename, subfolder, type } = file;
    const url = api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type, version })}`);
    const path = (this.#path = pathOf(file));
    const buttons = files.map((each, index) =>
      Object.assign(tagged("button", "", `${index + 1}`), {
        title: pathOf(each),
        ariaPressed: each === file,
        onclick: () => this.#choose(each, files, isVideo, version),
      }),
    );
    const caption = element("halo-caption", ...(files.length > 1 ? buttons : []));
    if (isVideo) caption.append(muted(path));
    const stage = element("halo-stage");
    this.element.replaceChildren(stage, caption);
    this.#resize(this.height || LEAST_HEIGHT);

    const onLoad = (width, height) => {
      const fitting = (this.node.size[0] * height) / width;
      if (stage.parentNode) this.#resize(Math.min(Math.max(fitting, LEAST_HEIGHT), MOST_HEIGHT));
    };
    const onError = async () => {
      const { status } = await fetch(url, { method: "HEAD" }).catch(() => ({}));
      const advice = "Open it from the output folder, or set codec to h264 to see it here.";
      let text = `This browser cannot play ${path}. ${advice}`;
      if (status !== 200) text = `The server ${status ? "no longer has" : "did not send"} ${path}.`;
      stage.replaceChildren(muted(text));
    };
    stage.append((isVideo ? video : picture)(url, onLoad, onError));
  }

  #resize(height) {
    this.height = Math.round(height);
    this.element.style.minHeight = `${this.height}px`;
    this.onResize();
  }
}

function video(src, onLoad, onerror) {
  const options = { controls: true, loop: true, playsInline: true, onerror, src };
  const made = Object.assign(tagged("video", ""), options);
  // A browser that lacks the picture's codec may still play the sound.
  made.onloadedmetadata = () =>
    made.videoWidth ? onLoad(made.videoWidth, made.videoHeight) : onerror();
  return made;
}

function picture(src, onLoad, onerror) {
  const made = Object.assign(tagged("img", ""), { onerror, src });
  made.onload = () => onLoad(made.naturalWidth, made.naturalHeight);
  const link = { href: src, target: "_blank", title: "Open at full size" };
  return Object.assign(tagged("a", "", made), link);
}
