"""Video in, latent out, encoded while it is read."""

from typing import Any

from comfy_api.latest import io

from ..patches.video import UPSCALE_METHODS, encode_from_video, footage_of, latent_of, sized_for
from ._warnings import Warnings


def _whole_number(name: str, most: int, tooltip: str) -> io.Int.Input:
    return io.Int.Input(name, default=0, min=0, max=most, optional=True, tooltip=tooltip)


class HaloEncodeFromVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HaloEncodeFromVideo",
            display_name="Halo Encode from Video",
            category="Halo",
            description="Encodes a video into a latent while it is read, so that the clip is "
            "never in RAM. It pads the clip to a length that the VAE takes, so no frame is lost.",
            search_aliases=["long video", "stream encode", "video to latent", "seedvr2"],
            inputs=[
                io.Video.Input("video", tooltip="From Load Video, or from Trim Video after it."),
                io.Vae.Input(
                    "vae",
                    tooltip="A VAE from Halo Patch VAE. Any other works too, but needs the whole "
                    "clip in RAM.",
                ),
                _whole_number("start_frame", 2**31 - 1, "The first frame, counted from 0."),
                _whole_number("frame_count", 2**31 - 1, "How many frames. 0 is all the rest."),
                io.Float.Input(
                    "scale_by",
                    default=1.0,
                    min=0.01,
                    max=8.0,
                    step=0.01,
                    optional=True,
                    tooltip="Resizes by this factor, if width and height are both 0.",
                ),
                _whole_number("width", 16384, "Resizes to this width. 0 follows the height."),
                _whole_number("height", 16384, "Resizes to this height. 0 follows the width."),
                io.Combo.Input(
                    "upscale_method",
                    options=list(UPSCALE_METHODS),
                    default="bicubic",
                    optional=True,
                    tooltip="As in Upscale Image. lanczos works in 8 bits.",
                ),
            ],
            outputs=[
                io.Latent.Output(),
                io.Audio.Output(display_name="audio", tooltip="The chosen frames' sound, if any."),
                io.Float.Output(display_name="fps", tooltip="The frame rate, made constant."),
                io.Video.Output(
                    display_name="source",
                    tooltip="The chosen frames as they were encoded, for Halo Decode to Video.",
                ),
            ],
            # Keeps the warnings in /history when the node is cached.
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        video: Any,
        vae: Any,
        start_frame: int = 0,
        frame_count: int = 0,
        scale_by: float = 1.0,
        width: int = 0,
        height: int = 0,
        upscale_method: str = "bicubic",
    ) -> io.NodeOutput:
        warn = Warnings()
        source = footage_of(video, warn, start_frame, frame_count)
        source = sized_for(vae, source, width, height, scale_by, upscale_method, warn)
        latent = latent_of(encode_from_video(vae, source, warn), source)
        shown = {"warnings": list(warn)}
        return io.NodeOutput(latent, source.audio, float(source.rate), source, ui=shown)
