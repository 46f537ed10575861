"""The U-Nets. Each has two levels, with transformer blocks in the second."""

# ruff: noqa: C408

from .model import Model

LATENT, FRAMES, TEXT = (4, 8, 12), 3, (16, 256)
POOLED = {"pooled_output": (1280,)}

UNET = dict(
    model_channels=64, channel_mult=[1, 4], num_res_blocks=[1, 1], in_channels=4, out_channels=4,
    transformer_depth=[0, 2], transformer_depth_output=[0, 0, 0, 2], transformer_depth_middle=-2,
    context_dim=256, image_size=32, use_spatial_transformer=True, legacy=False,
    use_temporal_resblock=False,
)  # fmt: skip
SD15 = UNET | dict(channel_mult=[1, 5], num_heads=4)
XL = UNET | dict(num_classes="sequential")
EDIT = dict(in_channels=8)
VIDEO = XL | dict(
    in_channels=8, transformer_depth=[0, 1], transformer_depth_output=[0, 0, 0, 1],
    use_temporal_resblock=True, extra_ff_mix_layer=True, use_spatial_context=True,
    merge_strategy="learned_with_images", merge_factor=0.0, video_kernel_size=[3, 1, 1],
)  # fmt: skip
CASCADE = dict(c_cond=256, c_hidden=[256, 256], nhead=[4, 4], blocks=[[1, 1], [1, 1]])
CASCADE_B = CASCADE | dict(block_repeat=[[1, 1], [1, 1]], level_config=["CTA", "CTA"])

# fmt: off
ROWS = {
    "sdxl": Model("SDXL", XL, LATENT, TEXT, POOLED),
    "sdxl_refiner": Model("SDXLRefiner", XL, LATENT, TEXT, POOLED),
    "sdxl_pix2pix": Model("SDXL_instructpix2pix", XL | EDIT, LATENT, TEXT, POOLED),
    "sd15": Model("SD15", SD15, LATENT, TEXT),
    "sd15_pix2pix": Model("SD15_instructpix2pix", SD15 | EDIT, LATENT, TEXT),
    "sd20": Model("SD20", UNET, LATENT, TEXT),
    "sd21_unclip": Model("SD21UnclipL", XL, LATENT, TEXT),
    "sd_x4_upscaler": Model("SD_X4Upscaler", UNET | dict(in_channels=7, num_heads=4,
                            disable_self_attentions=[True, True]), LATENT, TEXT),
    "lotus": Model("LotusD", XL, LATENT, TEXT),
    "zero123": Model("Stable_Zero123", SD15 | EDIT | dict(context_dim=768), LATENT, (1, 772),
                     extras={"cc_projection.weight": (768, 772), "cc_projection.bias": (768,)}),
    "svd": Model("SVD_img2vid", VIDEO, LATENT, (1, 256), batch=FRAMES),
    "sv3d": Model("SV3D_p", VIDEO, LATENT, (1, 256), batch=FRAMES),
    "cascade_c": Model("Stable_Cascade_C", CASCADE, (16, 8, 12), (16, 1280),
                       {"pooled_output": (1, 1280)}),
    "cascade_b": Model("Stable_Cascade_B", CASCADE_B, (4, 16, 24), (16, 1280),
                       {"pooled_output": (1, 1280)}),
}
# fmt: on

#: Classes that differ from one with a row only in sizes.
SAME_AS = {
    "SSD1B": "sdxl",
    "Segmind_Vega": "sdxl",
    "KOALA_700M": "sdxl",
    "KOALA_1B": "sdxl",
    "SD21UnclipH": "sd21_unclip",
    "SV3D_u": "sv3d",
}
