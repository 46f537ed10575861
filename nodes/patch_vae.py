"""VAE in, faster VAE out."""

from typing import Any

from comfy_api.latest import io

from ..patches import patch_vae
from ..patches.vae import IF_TOO_LARGE, PRECISIONS


class HaloPatchVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HaloPatchVAE",
            display_name="Halo Patch VAE",
            category="Halo",
            description="Makes a video VAE decode and encode faster, with the same picture. "
            "Put it between Load VAE and the nodes that use the VAE.",
            search_aliases=[
                *("faster", "fast vae", "speed up vae", "slow", "accelerate", "optimize"),
                *("vae decode", "vae encode", "tiled", "tiled vae"),
                *("out of memory", "oom", "low vram", "vae vram"),
                *("wan vae", "seedvr2 vae", "ltx vae", "minimax h3 vae"),
            ],
            inputs=[
                io.Vae.Input(
                    "vae",
                    tooltip="The VAE to speed up. One that Halo does not know passes through "
                    "unchanged, and the node says why.",
                ),
                io.Combo.Input(
                    "precision",
                    options=list(PRECISIONS),
                    default="auto",
                    optional=True,
                    tooltip="For decoding. full sums in fp32. fp16_accumulate gives up some "
                    "accuracy for the higher fp16 rate of GeForce cards. auto takes it where a "
                    "crop of your latent shows that the picture stays as good as ComfyUI's.",
                ),
                io.Combo.Input(
                    "encode_precision",
                    options=list(PRECISIONS),
                    default="full",
                    optional=True,
                    tooltip="The same choice for encoding. It is separate because errors in an "
                    "encoded latent feed the sampler.",
                ),
                io.Float.Input(
                    "vram_budget_gb",
                    default=0.0,
                    min=0.0,
                    max=1024.0,
                    step=0.1,
                    optional=True,
                    tooltip="The most VRAM, in GiB, that Halo may allocate for one decode or "
                    "encode. 0 uses what is free.",
                ),
                io.Combo.Input(
                    "if_too_large",
                    options=list(IF_TOO_LARGE),
                    default="blend_tiles",
                    optional=True,
                    tooltip="For a frame that does not fit in VRAM and RAM as a whole. blend_tiles "
                    "uses the fewest tiles that fit, and warns. stop gives an error instead.",
                ),
            ],
            outputs=[io.Vae.Output(tooltip="A patched copy. The input VAE is left as it was.")],
            hidden=[io.Hidden.unique_id],
            # The output carries this node's id, so another node must not get it from the cache.
            not_idempotent=True,
            # Keeps the summary in the editor and in /history when the node is cached.
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        vae: Any,
        precision: str = "auto",
        encode_precision: str = "full",
        vram_budget_gb: float = 0.0,
        if_too_large: str = "blend_tiles",
    ) -> io.NodeOutput:
        patched = patch_vae(
            vae,
            precision=precision,
            encode_precision=encode_precision,
            vram_budget_gb=vram_budget_gb,
            if_too_large=if_too_large,
        )
        halo = patched.halo
        halo.owner = cls.hidden.unique_id
        return io.NodeOutput(patched, ui={"text": [halo.summary], "active": [halo.active]})
