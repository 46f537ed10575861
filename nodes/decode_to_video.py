"""Latent in, video file out, written while it is decoded."""

import logging
from datetime import datetime
from typing import Any

from comfy.cli_args import args
from comfy_api.latest import io, ui

from ..patches.video import CODECS, VideoSettings, decode_to_video, expand
from ._latent import picture_latent

_logger = logging.getLogger("halo")


class _PreviewWithWarnings(ui.PreviewVideo):
    def __init__(self, files: list[ui.SavedResult], warnings: list[str]) -> None:
        super().__init__(files)
        self.warnings = warnings

    def as_dict(self) -> dict[str, Any]:
        return {**super().as_dict(), "warnings": self.warnings}


class HaloDecodeToVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HaloDecodeToVideo",
            display_name="Halo Decode to Video",
            category="Halo",
            description="Decodes a latent straight into an MP4 file in the output folder. With a "
            "patched VAE, frames are written as they are finished instead of collecting in RAM. "
            "When VRAM is short, up to 129 of them wait there.",
            search_aliases=["save video", "long video", "stream decode", "latent to mp4"],
            inputs=[
                io.Latent.Input("samples", tooltip="The latent. Each clip of a batch gets a file."),
                io.Vae.Input(
                    "vae",
                    tooltip="A VAE from Halo Patch VAE. Any other works too, but decodes the "
                    "whole clip into RAM first.",
                ),
                io.Audio.Input(
                    "audio",
                    optional=True,
                    tooltip="A sound track, cut or padded with silence to the clip's length. "
                    "Flawed sound is repaired or left out, with a warning.",
                ),
                io.Float.Input(
                    "fps",
                    default=16.0,
                    min=0.01,
                    max=240.0,
                    step=0.01,
                    optional=True,
                    tooltip="Frames a second. Wan 2.1 makes 16.",
                ),
                io.String.Input(
                    "filename_prefix",
                    default="video/Halo",
                    optional=True,
                    tooltip="The start of the file's name, inside the output folder. It takes "
                    "the same placeholders as Save Video, such as %date:yyyy-MM-dd%, "
                    "%KSampler.seed% and %width%.",
                ),
                io.Combo.Input(
                    "codec",
                    options=list(CODECS),
                    default="h264",
                    optional=True,
                    tooltip="h264 plays everywhere. h265 and av1 keep 10 bits a channel.",
                ),
                io.Int.Input(
                    "quality",
                    default=70,
                    min=0,
                    max=100,
                    optional=True,
                    tooltip="Higher is a better picture and a larger file. 70 is CRF 18 in h264.",
                ),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        samples: dict[str, Any],
        vae: Any,
        audio: dict[str, Any] | None = None,
        fps: float = 16.0,
        filename_prefix: str = "video/Halo",
        codec: str = "h264",
        quality: int = 70,
    ) -> io.NodeOutput:
        warnings: list[str] = []

        def warn(message: str) -> None:
            if message not in warnings:
                warnings.append(message)
                _logger.warning("Halo: %s", message)

        metadata = dict(cls.hidden.extra_pnginfo or {})
        if cls.hidden.prompt is not None:
            metadata["prompt"] = cls.hidden.prompt
        settings = VideoSettings(fps, codec, quality, {} if args.disable_metadata else metadata)
        prefix = expand(filename_prefix, cls.hidden.prompt or {}, datetime.now())
        files = decode_to_video(vae, picture_latent(samples), prefix, settings, audio, warn)
        results = [ui.SavedResult(name, folder, io.FolderType.output) for name, folder in files]
        return io.NodeOutput(ui=_PreviewWithWarnings(results, warnings))
