"""Latent in, video file out, written while it is decoded."""

from datetime import datetime
from typing import Any

from comfy.cli_args import args
from comfy_api.latest import InputImpl, io

from ..patches import video
from ._latent import picture_latent
from ._shown_clips import ShownClips, show_early
from ._warnings import Warnings


def _frame_count(name: str, least: int, tooltip: str) -> io.Int.Input:
    return io.Int.Input(name, default=least, min=least, max=1 << 20, optional=True, tooltip=tooltip)


class HaloDecodeToVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HaloDecodeToVideo",
            display_name="Halo Decode to Video",
            category="Halo",
            description="Decodes a latent straight into a video file in the output folder. With a "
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
                    options=list(video.CODECS),
                    default="h264",
                    optional=True,
                    tooltip="h264 plays everywhere. h265 and av1 keep 10 bits a channel. ProRes, "
                    "the lossless ffv1 and the 16-bit sequences are for editing.",
                ),
                io.Int.Input(
                    "quality",
                    default=70,
                    min=0,
                    max=100,
                    optional=True,
                    tooltip="Higher is a better picture and a larger file. 70 is CRF 18 in h264. "
                    "ProRes, ffv1 and sequences have one quality.",
                ),
                io.Combo.Input(
                    "encoder",
                    options=list(video.ENCODERS),
                    default="cpu",
                    optional=True,
                    tooltip="nvenc uses the card's encoder for h264, h265 and av1. Where that "
                    "does not open, the CPU encodes, with a warning.",
                ),
                _frame_count(
                    "trim_start", 0, "Frames to leave out at the start, with their sound."
                ),
                _frame_count("trim_end", 0, "Frames to leave out at the end, besides any padding."),
                _frame_count("last_frames", 1, "How many frames the last_frames output has."),
                io.Video.Input(
                    "source",
                    optional=True,
                    tooltip="For SeedVR2: the source output of Halo Encode from Video. Frames are "
                    "cropped to it and take its colours, as in Post-Process SeedVR2 Output.",
                ),
                io.Combo.Input(
                    "color_correction",
                    options=list(video.COLOR_CORRECTIONS),
                    default="lab",
                    optional=True,
                    tooltip="How colours are matched to source. Without a source it does nothing.",
                ),
                io.Vae.Input(
                    "audio_vae",
                    optional=True,
                    tooltip="Decodes the sound that an LTX-2 or MiniMax H3 latent carries.",
                ),
            ],
            outputs=[
                io.Video.Output(
                    display_name="video",
                    is_output_list=True,
                    tooltip="The saved file of each clip.",
                ),
                io.Image.Output(
                    display_name="last_frames",
                    is_output_list=True,
                    tooltip="Each clip's last frames before compression, to extend it from.",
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
        encoder: str = "cpu",
        trim_start: int = 0,
        trim_end: int = 0,
        last_frames: int = 1,
        source: Any = None,
        color_correction: str = "lab",
        audio_vae: Any = None,
    ) -> io.NodeOutput:
        warn, latent = Warnings(), picture_latent(samples)
        metadata = dict(cls.hidden.extra_pnginfo or {})
        if cls.hidden.prompt is not None:
            metadata["prompt"] = cls.hidden.prompt
        metadata = {} if args.disable_metadata else metadata
        settings = video.VideoSettings(fps, codec, quality, metadata, encoder)
        footage = None if source is None else video.footage_of(source, warn, sound=False)
        unpadded = video.unpadded(samples, latent, vae, warn)
        edit = video.Edit(trim_start, trim_end, last_frames, footage, color_correction, unpadded)
        prefix = video.expand(filename_prefix, cls.hidden.prompt or {}, datetime.now())
        video.check_rate(samples, fps, warn, unpadded.frames)
        audio = video.audio_for(samples, audio, audio_vae, warn)
        files = video.decode_to_video(vae, latent, prefix, settings, audio, warn, edit, show_early)
        return io.NodeOutput(
            [InputImpl.VideoFromFile(str(file.path)) for file in files],
            [file.last_frames for file in files],
            ui=ShownClips(files, warn),
        )
