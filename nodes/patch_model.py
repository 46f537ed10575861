"""Quantized MODEL in, faster MODEL out."""

from typing import Any

from comfy_api.latest import io

from ..patches import patch_model
from ..patches.model import KEY


class HaloPatchModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HaloPatchModel",
            display_name="Halo Patch Model",
            category="Halo",
            description="Runs an int8 or fp8 checkpoint's linear layers in less memory, and "
            "int8 ones faster. Put it anywhere between the model's loader and the sampler.",
            search_aliases=["int8", "fp8", "convrot", "speed up model", "chunk feed forward"],
            inputs=[
                io.Model.Input(
                    "model",
                    tooltip="A model from a quantized checkpoint. Any other passes through "
                    "unchanged, and the node says so.",
                ),
                io.Boolean.Input(
                    "tile_feed_forward",
                    default=True,
                    optional=True,
                    tooltip="Runs each feed-forward block a tile of tokens at a time, in at most "
                    "256 MiB. Off runs all tokens at once.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="A patched copy. The input model is left as it was.")],
            hidden=[io.Hidden.unique_id],
            # The output carries this node's id, so another node must not get it from the cache.
            not_idempotent=True,
            # Keeps the summary in /history when the node is cached.
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, model: Any, tile_feed_forward: bool = True) -> io.NodeOutput:
        patched = patch_model(model, tile_feed_forward=tile_feed_forward)
        report = patched.get_attachment(KEY)
        report.owner = cls.hidden.unique_id
        report.publish()
        return io.NodeOutput(patched, ui={"text": [report.summary], "active": [report.active]})
