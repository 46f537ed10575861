"""The diffusion transformers. Heads have their real size, and each kind of block occurs twice."""

# ruff: noqa: C408

from types import SimpleNamespace

import torch

from .model import Model

IMAGE, FRAME, VIDEO, PACKED = (16, 8, 12), (16, 1, 8, 12), (16, 3, 8, 8), (128, 4, 6)
PIXELS = (3, 64, 96)
#: The prompt's embedding, where the config sets its width, and T5's.
TEXT, T5 = (16, 256), (16, 4096)
POOLED = {"pooled_output": (768,)}
VISION = {"clip_vision_output": SimpleNamespace(penultimate_hidden_states=(17, 1280))}
START = {"concat_latent_image": VIDEO}
ONES = torch.ones(1, 16, dtype=torch.long)
MASK = {"attention_mask": ONES}
TOKENS = torch.arange(1, 17)[None]

WAN = dict(dim=256, ffn_dim=512, num_heads=2, num_layers=2)
WAN_POSE = {"pose_video_latent": (16, 2, 8, 8)}
LTX = dict(num_layers=2, num_attention_heads=2, attention_head_dim=128, cross_attention_dim=256)
LTX2 = LTX | dict(
    audio_num_attention_heads=4, audio_cross_attention_dim=256, caption_channels=256,
    connector_num_layers=0, rope_type="split", use_middle_indices_grid=True,
    causal_temporal_positioning=True,
)  # fmt: skip
LTX23 = LTX2 | dict(
    apply_gated_attention=True, cross_attention_adaln=True, caption_proj_before_connector=True,
    caption_projection_first_linear=False,
)  # fmt: skip
LTX_STREAMS = [(128, 3, 4, 4), (8, 18, 16)]
H3 = dict(
    hidden_size=256, num_attention_heads=2, ffn_hidden_size=512, num_layers=2, text_dim=512,
    time_embed_hidden_size=256, time_embed_dim=256,
)  # fmt: skip
H3_STREAMS = [(24, 2, 8, 8), (32, 2, 8)]
QWEN = dict(num_layers=2, num_attention_heads=2, joint_attention_dim=256)
STREAMS = dict(
    hidden_size=256, num_heads=2, depth=2, depth_single_blocks=2, mlp_ratio=4.0, qkv_bias=True,
    context_in_dim=256, axes_dim=[16, 56, 56], in_channels=16, out_channels=16, vec_in_dim=768,
)  # fmt: skip
FLUX = STREAMS | dict(theta=10000, patch_size=2, txt_ids_dims=[])
FLUX_TEXT_IDS = FLUX | dict(vec_in_dim=None, txt_ids_dims=[1, 2])
FLUX2 = FLUX | dict(
    axes_dim=[32] * 4, mlp_ratio=3.0, theta=2000, in_channels=128, out_channels=128, patch_size=1,
    global_modulation=True, mlp_silu_act=True, qkv_bias=False, ops_bias=False, vec_in_dim=None,
    default_ref_method="index", ref_index_scale=10.0, txt_ids_dims=[3], guidance_embed=True,
)  # fmt: skip
CHROMA = FLUX | dict(
    in_channels=64, out_channels=64, in_dim=64, out_dim=256, hidden_dim=256, n_layers=2,
    vec_in_dim=None,
)  # fmt: skip
RADIANCE = CHROMA | dict(
    in_channels=3, out_channels=3, patch_size=16, nerf_hidden_size=64, nerf_mlp_ratio=1,
    nerf_depth=2, nerf_max_freqs=8, nerf_tile_size=512, nerf_final_head_type="conv",
    nerf_embedder_dtype=torch.float32, use_x0=False, use_sequential_txt_ids=False,
)  # fmt: skip
HUNYUAN = STREAMS | dict(
    theta=256, patch_size=[1, 2, 2], guidance_embed=True, byt5=False, meanflow=False,
    use_cond_type_embedding=False, vision_in_dim=None, meanflow_sum=False,
)  # fmt: skip
HUNYUAN_IMAGE = HUNYUAN | dict(
    vec_in_dim=None, in_channels=64, out_channels=64, patch_size=[1, 1], axes_dim=[64, 64],
    guidance_embed=False,
)  # fmt: skip
HUNYUAN15 = HUNYUAN | dict(
    vec_in_dim=None, in_channels=65, out_channels=32, patch_size=[1, 1, 1], guidance_embed=False,
    use_cond_type_embedding=True, vision_in_dim=1152, meanflow_sum=True,
)  # fmt: skip
COSMOS_BASE = dict(
    max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16, patch_spatial=2,
    patch_temporal=1, model_channels=256, num_heads=2, num_blocks=2, crossattn_emb_channels=256,
    pos_emb_cls="rope3d", use_adaln_lora=True,
)  # fmt: skip
COSMOS = COSMOS_BASE | dict(
    block_x_format="THWBD", affline_emb_norm=True, extra_per_block_abs_pos_emb=True,
    extra_per_block_abs_pos_emb_type="learnable",
)  # fmt: skip
COSMOS2 = COSMOS_BASE | dict(pos_emb_learnable=True, rope_enable_fps_modulation=False)
LUMINA_BASE = dict(in_channels=16, n_layers=2, cap_feat_dim=256, qk_norm=True)
LUMINA = LUMINA_BASE | dict(dim=384, n_heads=4, n_kv_heads=2, axes_dims=[32] * 3)
Z_IMAGE = LUMINA_BASE | dict(
    dim=256, n_heads=2, n_kv_heads=2, axes_dims=[32, 48, 48], rope_theta=256.0, time_scale=1000.0,
    ffn_dim_multiplier=8 / 3, z_image_modulation=True, pad_tokens_multiple=32,
)  # fmt: skip
Z_PIXELS = Z_IMAGE | dict(
    in_channels=3, patch_size=16, decoder_in_channels=768, decoder_hidden_size=256,
    decoder_num_res_blocks=2,
)  # fmt: skip
KREA = dict(features=256, heads=2, kvheads=1, layers=2, txtdim=256, txtheads=2, txtkvheads=2)
SEEDVR = dict(vid_dim=256, heads=2, num_layers=4, mm_layers=2, norm_eps=1e-5, txt_in_dim=512)
SEEDVR_CONDITION = {"condition": (17, 3, 8, 8)}
SD3 = dict(
    depth=4, patch_size=2, input_size=None, adm_in_channels=768, num_patches=256,
    pos_embed_max_size=16,
    context_embedder_config={
        "target": "torch.nn.Linear", "params": {"in_features": 256, "out_features": 256}
    },
)  # fmt: skip
PIXART = dict(hidden_size=576, num_heads=8, depth=2, caption_channels=256, pe_interpolation=1)
HYDIT = dict(
    hidden_size=704, num_heads=8, depth=4, mlp_ratio=1.0, text_states_dim=256, text_len=16,
    text_states_dim_t5=256, text_len_t5=16,
)  # fmt: skip
HYDIT_TEXT = {"attention_mask": ONES, "conditioning_mt5xl": TEXT, "attention_mask_mt5xl": ONES}
MOCHI = dict(
    depth=3, num_heads=2, hidden_size_x=256, hidden_size_y=256, mlp_ratio_x=48,
    learn_sigma=False, in_channels=12, qk_norm=True, qkv_bias=False, out_bias=True, use_t5=True,
    posenc_preserve_area=True, timestep_scale=1000.0, t5_feat_dim=256,
)  # fmt: skip
HIDREAM = dict(
    patch_size=2, in_channels=16, out_channels=16, num_layers=2, num_single_layers=2,
    num_attention_heads=2, caption_channels=[256, 256], text_emb_dim=768,
    axes_dims_rope=[64, 32, 32], llama_layers=[0, 1, 2, 3],
)  # fmt: skip
O1_TEXT = dict(
    hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=1, vocab_size=32,
)  # fmt: skip
O1_VISION = dict(hidden_size=64, intermediate_size=64, depth=1, num_heads=1, out_hidden_size=256)
PIXEL_DIT = dict(
    num_groups=4, hidden_size=256, pixel_attn_hidden_size=576, pixel_num_groups=8, patch_depth=2,
    pixel_hidden_size=4, txt_embed_dim=256,
)  # fmt: skip
# The real widths, 2520 and 3360, are multiples of only 8 and 32, and so are these.
OMNIGEN_BASE = dict(num_kv_heads=1, num_layers=2, axes_dim_rope=[40] * 3, timestep_scale=1000.0)
OMNIGEN = OMNIGEN_BASE | dict(hidden_size=360, num_attention_heads=3, text_feat_dim=256)
BOOGU = OMNIGEN_BASE | dict(
    hidden_size=480, num_attention_heads=4, instruction_feat_dim=256, num_double_stream_layers=2
)
OMNIGEN_PARTS = {"omnigen.omnigen2.LuminaFeedForward": dict(inner_dim=256)}
IDEOGRAM = dict(
    num_layers=2, num_attention_heads=1, intermediate_size=512, adaln_dim=256, llm_features_dim=256
)
KANDINSKY = dict(model_dim=256, ff_dim=512, time_dim=256, in_text_dim=256, num_visual_blocks=2)
COGVIDEO = dict(
    num_attention_heads=4, num_layers=2, text_embed_dim=256, use_rotary_positional_embeddings=True
)
HUNYUAN3D = dict(hidden_size=256, num_heads=4, depth=2, depth_single_blocks=2, context_in_dim=256)
HUNYUAN3D21 = dict(
    hidden_size=256, num_heads=2, depth=6, num_moe_layers=2, num_experts=4, context_dim=256,
    guidance_cond_proj_dim=None,
)  # fmt: skip
AUDIO = dict(embed_dim=256, num_heads=4, depth=2, cond_token_dim=768, project_cond_tokens=True)
AUDIO3 = AUDIO | dict(
    io_channels=256, global_cond_dim=768, global_cond_type="adaLN", norm_type="rms_norm",
    attn_kwargs={"qk_norm": "rms", "differential": True}, timestep_features_type="expo",
    num_memory_tokens=4, local_add_cond_dim=257,
)  # fmt: skip
_EMBEDDER = "conditioner.conditioners.seconds_{}.embedder.embedding.{}".format
SECONDS = {
    _EMBEDDER(kind, name): shape
    for kind in ("start", "total")
    for name, shape in (("0.weights", (128,)), ("1.weight", (768, 257)), ("1.bias", (768,)))
}
SECONDS3 = {_EMBEDDER("total", "1.weight"): (768, 256), _EMBEDDER("total", "1.bias"): (768,)}
ACE = dict(
    num_layers=2, inner_dim=256, attention_head_dim=128, num_attention_heads=2, mlp_ratio=2.0,
    max_position=256, text_embedding_dim=256, lyric_encoder_vocab_size=32, lyric_hidden_size=256,
)  # fmt: skip
ACE15 = dict(
    hidden_size=256, intermediate_size=512, num_heads=2, num_kv_heads=1, text_hidden_dim=256,
    encoder_hidden_size=256, encoder_intermediate_size=512, encoder_num_heads=2, fsq_dim=256,
    num_dit_layers=2, num_lyric_layers=2, num_timbre_layers=2,
)  # fmt: skip

# fmt: off
ROWS = {
    "wan": Model("WAN21_T2V", WAN, VIDEO, T5),
    "wan_i2v": Model("WAN21_I2V", WAN, VIDEO, T5, START | VISION),
    "wan22_i2v": Model("WAN21_T2V", WAN | dict(in_dim=36), VIDEO, T5, START),
    "wan22_5b": Model("WAN22_T2V", WAN | dict(in_dim=48), (48, 3, 8, 8), T5),
    "wan_vace": Model("WAN21_Vace", WAN | dict(vace_layers=2, vace_in_dim=96), VIDEO, T5,
                      {"vace_frames": [(32, 3, 8, 8)]}),
    "wan_fun_control": Model("WAN21_FunControl2V", WAN, VIDEO, T5,
                             {"concat_latent_image": (32, 3, 8, 8)} | VISION),
    "wan_camera": Model("WAN21_Camera", WAN, VIDEO, T5,
                        {"camera_conditions": (24, 3, 64, 64)} | START | VISION),
    "wan22_camera": Model("WAN22_Camera", WAN, VIDEO, T5,
                          {"camera_conditions": (24, 3, 64, 64)} | START),
    "wan_causal": Model("WAN21_CausalAR_T2V", WAN, VIDEO, T5),
    "wan_flow_rvs": Model("WAN21_FlowRVS", WAN, VIDEO, T5),
    "wan_humo": Model("WAN21_HuMo", WAN | dict(in_dim=36), VIDEO, T5,
                      {"audio_embed": (3, 8, 5, 16), "reference_latents": [(16, 1, 8, 8)]},
                      {"wan.model.AudioProjModel": dict(channels=16, intermediate_dim=16)}),
    "wan_s2v": Model("WAN22_S2V", WAN | dict(audio_dim=64, audio_inject_layers=[0, 1]), VIDEO, T5,
                     {"audio_embed": (25, 64, 12), "reference_latents": [(16, 1, 8, 8)]}),
    # Without a face video: its encoder takes only 512 x 512 pixels, which is too slow.
    "wan_animate": Model("WAN22_Animate", WAN | dict(in_dim=36), VIDEO, T5,
                         WAN_POSE | START | VISION,
                         {"wan.model_animate.EqualConv2d": dict(out_channel=1),
                          "wan.model_animate.CausalConv1d": dict(chan_out=1)}),
    "wan_animate2": Model("WAN_Animate2", WAN, VIDEO, T5, WAN_POSE | START | VISION),
    "wan_scail": Model("WAN21_SCAIL", WAN, VIDEO, T5, {"pose_video_latent": (16, 3, 4, 4),
                       "reference_latents": [(16, 1, 8, 8)]} | VISION),
    "wan_scail2": Model("WAN21_SCAIL2", WAN, VIDEO, T5, {"pose_video_latent": (16, 3, 4, 4),
                        "reference_latents": [(16, 1, 8, 8)]} | VISION),
    "wan_dancer": Model("WAN22_WanDancer", WAN | dict(audio_inject_layers=[0, 1]), VIDEO, T5,
                        {"audio_embed": (9, 35)} | START | VISION),

    "ltxv": Model("LTXV", LTX | dict(caption_channels=256), (128, 3, 4, 4), TEXT, MASK),
    "ltx2": Model("LTXAV", LTX2, LTX_STREAMS, (16, 512)),
    "ltx23": Model("LTXAV", LTX23, LTX_STREAMS, (16, 512)),
    "h3": Model("MiniMaxH3", H3 | dict(adaln_curve_grid=16, time_embed_dim=8), H3_STREAMS,
                (16, 512)),
    "h3_time_embedder": Model("MiniMaxH3", H3, H3_STREAMS, (16, 512)),
    "hunyuan_video": Model("HunyuanVideo", HUNYUAN, VIDEO, TEXT, POOLED),
    "hunyuan_video_guided": Model("HunyuanVideo", HUNYUAN, VIDEO, TEXT,
                                  POOLED | {"guiding_frame_index": 0}),
    "hunyuan_video_i2v": Model("HunyuanVideoI2V", HUNYUAN | dict(in_channels=33), VIDEO, TEXT,
                               POOLED | START),
    "skyreels_i2v": Model("HunyuanVideoSkyreelsI2V", HUNYUAN | dict(in_channels=32), VIDEO, TEXT,
                          POOLED | START),
    "hunyuan_video15": Model("HunyuanVideo15", HUNYUAN15, (32, 3, 4, 4), TEXT, POOLED),
    "hunyuan_video15_sr": Model("HunyuanVideo15_SR_Distilled", HUNYUAN15 | dict(in_channels=98),
                                (32, 3, 4, 4), TEXT, POOLED),
    "cosmos": Model("CosmosT2V", COSMOS, VIDEO, TEXT),
    "cosmos_i2v": Model("CosmosI2V", COSMOS | dict(in_channels=17), VIDEO, TEXT),
    "cosmos2": Model("CosmosT2IPredict2", COSMOS2, FRAME, TEXT),
    "cosmos2_i2v": Model("CosmosI2VPredict2", COSMOS2 | dict(in_channels=17), VIDEO, TEXT),
    "seedvr2": Model("SeedVR2", SEEDVR | dict(mlp_type="swiglu", vid_out_norm=True), VIDEO,
                     (16, 512), SEEDVR_CONDITION),
    "mochi": Model("GenmoMochi", MOCHI, (12, 3, 8, 8), TEXT, MASK,
                   {"genmo.joint_model.layers.FeedForward": dict(hidden_size=768)}),
    "kandinsky5": Model("Kandinsky5", KANDINSKY, VIDEO, TEXT, POOLED),
    "cogvideox": Model("CogVideoX_T2V", COGVIDEO, VIDEO, TEXT),
    "cogvideox_i2v": Model("CogVideoX_I2V", COGVIDEO | dict(patch_size_t=2, ofs_embed_dim=512),
                           (16, 2, 8, 8), TEXT),
    "cogvideox_inpaint": Model("CogVideoX_Inpaint", COGVIDEO, VIDEO, TEXT),

    "qwen_image": Model("QwenImage", QWEN, FRAME, TEXT),
    "qwen_image_edit": Model("QwenImage", QWEN, FRAME, TEXT, {"reference_latents": [FRAME]}),
    "qwen_image_edit_2511": Model("QwenImage", QWEN, FRAME, TEXT, {
        "reference_latents": [FRAME], "reference_latents_method": "index_timestep_zero"}),
    "mage_flow": Model("MageFlow", QWEN, PACKED, TEXT),
    "flux": Model("Flux", FLUX, IMAGE, TEXT, POOLED),
    "flux_schnell": Model("FluxSchnell", FLUX, IMAGE, TEXT, POOLED),
    "flux_inpaint": Model("FluxInpaint", FLUX | dict(in_channels=96), IMAGE, TEXT, POOLED),
    "flux2": Model("Flux2", FLUX2, PACKED, TEXT),
    "longcat": Model("LongCatImage", FLUX_TEXT_IDS, IMAGE, TEXT),
    "ovis": Model("FluxSchnell", FLUX_TEXT_IDS | dict(yak_mlp=True, txt_norm=True), IMAGE, TEXT),
    "chroma": Model("Chroma", CHROMA, IMAGE, TEXT),
    "chroma_radiance": Model("ChromaRadiance", RADIANCE, PIXELS, TEXT),
    "lumina2": Model("Lumina2", LUMINA, IMAGE, TEXT),
    "z_image": Model("ZImage", Z_IMAGE, IMAGE, TEXT),
    "z_image_pixels": Model("ZImagePixelSpace", Z_PIXELS, PIXELS, TEXT),
    "krea2": Model("Krea2", KREA | dict(txtlayers=2), FRAME, (16, 512)),
    "anima": Model("Anima", COSMOS2, FRAME, TEXT,
                   {"t5xxl_ids": TOKENS[0], "t5xxl_weights": torch.ones(16)},
                   {"anima.model.LLMAdapter": dict(source_dim=256, target_dim=256, model_dim=256,
                                                   num_layers=2, num_heads=4)}),
    "hunyuan_image": Model("HunyuanImage21", HUNYUAN_IMAGE, (64, 4, 6), TEXT),
    "hunyuan_image_refiner": Model(
        "HunyuanImage21Refiner",
        HUNYUAN_IMAGE | dict(in_channels=128, patch_size=[1, 1, 1], axes_dim=[16, 56, 56]),
        (64, 1, 4, 6), TEXT),
    "sd3": Model("SD3", SD3, IMAGE, TEXT, POOLED),
    "sd35": Model("SD3", SD3 | dict(qk_norm="rms", x_block_self_attn_layers=[0, 1]), IMAGE, TEXT,
                  POOLED),
    "auraflow": Model("AuraFlow", dict(dim=256, n_heads=1, global_conddim=256, n_layers=4,
                                       n_double_layers=2), (4, 8, 12), (16, 2048)),
    # PixArt divides by zero unless the latent's sides add up to more than 64.
    "pixart_alpha": Model("PixArtAlpha", PIXART, (4, 4, 62), TEXT, {"width": 496, "height": 32}),
    "pixart_sigma": Model("PixArtSigma", PIXART | dict(micro_condition=False), (4, 4, 62), TEXT),
    "hunyuan_dit": Model("HunyuanDiT", HYDIT, (4, 8, 12), TEXT, HYDIT_TEXT),
    "hunyuan_dit1": Model("HunyuanDiT1", HYDIT | dict(size_cond=True, use_style_cond=True),
                          (4, 8, 12), TEXT, HYDIT_TEXT),
    "hidream": Model("HiDream", HIDREAM, IMAGE, TEXT,
                     POOLED | {"conditioning_llama3": (4, 16, 256)}),
    "hidream_o1": Model("HiDreamO1", dict(text_config_overrides=O1_TEXT,
                                          vision_config_overrides=O1_VISION),
                        (3, 128, 192), TEXT, {"text_input_ids": TOKENS}),
    "pixeldit": Model("PixelDiTT2I", PIXEL_DIT, PIXELS, TEXT),
    "pid": Model("PiD", PIXEL_DIT | dict(lq_hidden_dim=64, lq_interval=1), PIXELS, TEXT,
                 {"lq_latent": (16, 2, 3), "degrade_sigma": torch.tensor([0.25])}),
    "omnigen2": Model("Omnigen2", OMNIGEN, IMAGE, TEXT, MASK, OMNIGEN_PARTS),
    "boogu": Model("Boogu", BOOGU, IMAGE, TEXT, MASK, OMNIGEN_PARTS),
    "lens": Model("Lens", dict(num_layers=2, num_attention_heads=4, enc_hidden_dim=128,
                               selected_layer_index=(0, 1)), PACKED, TEXT),
    "ideogram4": Model("Ideogram4", IDEOGRAM, PACKED, TEXT),
    "joyimage": Model("JoyImage", dict(hidden_size=256, num_attention_heads=2, num_layers=2,
                                       text_dim=256), FRAME, TEXT),
    "kandinsky5_image": Model("Kandinsky5Image", KANDINSKY | dict(axes_dims=(32, 48, 48)), IMAGE,
                              TEXT, POOLED),
    "ernie": Model("ErnieImage", dict(hidden_size=256, num_attention_heads=2, num_layers=2,
                                      ffn_hidden_size=512, text_in_dim=512), PACKED, (16, 512)),

    "hunyuan3d2": Model("Hunyuan3Dv2", HUNYUAN3D, (64, 24), TEXT),
    "hunyuan3d2_mini": Model("Hunyuan3Dv2mini", HUNYUAN3D | dict(guidance_embed=True), (64, 24),
                             TEXT),
    "hunyuan3d21": Model("Hunyuan3Dv2_1", HUNYUAN3D21, (64, 24), TEXT),
    "triposplat": Model("TripoSplat", dict(q_token_length=32, model_channels=256, num_blocks=2,
                                           cond_channels=256), [(32, 16), (1, 5)], TEXT),
    "trellis2": Model("Trellis2", dict(resolution=32, model_channels=256, num_heads=2,
                                       num_blocks=2, mlp_ratio=2), (32, 27, 1), (16, 1024),
                      {"embeds": (16, 1024), "trellis2_generation_mode": "shape_generation_512",
                       "trellis2_coords": torch.ones(1, 3, 3, 3).nonzero()}),

    "stable_audio": Model("StableAudio", AUDIO, (64, 24), (16, 768), extras=SECONDS),
    "stable_audio3": Model("StableAudio3", AUDIO3, (256, 24), (16, 768), extras=SECONDS3),
    "ace_step": Model("ACEStep", ACE, (8, 16, 24), TEXT, {"conditioning_lyrics": TOKENS},
                      {"ace.lyric_encoder.ConformerEncoder": dict(
                          output_size=256, attention_heads=4, linear_units=512, num_blocks=2)}),
    "ace_step15": Model("ACEStep15", ACE15, (64, 50), TEXT, {"conditioning_lyrics": TEXT}),
}
