"""The latents of LTX-2 and MiniMax H3, which make sound together with the picture."""

from typing import Any

from torch import Tensor

from .sound import Warn, brief

# The picture latent's channels tell the models apart.
_H3_CHANNELS, _LTX_CHANNELS = 24, 128
_H3_FPS = 24
_LTX_FRAMES_A_LATENT, _LTX_SOUND_LATENTS_A_SECOND = 8, 25
_DEFAULT_FPS = 16


def audio_for(samples: dict[str, Any], audio: Any, audio_vae: Any, warn: Warn) -> Any:
    """`audio` if it is given, and else the latent's own, as the model's templates decode it."""
    picture, sound = _parts(samples["samples"])
    if audio is not None or sound is None:
        if audio_vae is not None:
            why = "the latent carries no sound" if audio is None else "audio is connected"
            warn(f"audio_vae was not used, because {why}.")
        return audio
    if audio_vae is None:
        warn("The latent carries sound, which was dropped. Connect the model's audio_vae.")
        return None
    try:
        if picture.shape[1] == _LTX_CHANNELS:
            from comfy_extras.nodes_lt_audio import LTXVAudioVAEDecode

            return LTXVAudioVAEDecode.execute(samples, audio_vae)[0]
        from comfy_extras.nodes_audio import vae_decode_audio

        return vae_decode_audio(audio_vae, samples)
    except Exception as error:
        warn(f"The video has no sound, because audio_vae could not decode it: {brief(error)}")
        return None


def check_rate(
    samples: dict[str, Any], fps: float, warn: Warn, unpadded: int | None = None
) -> None:
    """`unpadded` is the clip's length before it was padded, which its sound may have."""
    picture, sound = _parts(samples["samples"])
    channels = picture.shape[1] if picture.ndim == 5 else 0
    if channels == _H3_CHANNELS and abs(fps - _H3_FPS) > 0.05:
        warn(f"fps is {fps:g}, but MiniMax H3 makes {_H3_FPS} frames a second.")
    elif channels == _LTX_CHANNELS and sound is not None and sound.ndim == 4:
        # LTX-2 takes any rate, and was given as much sound as the frames last.
        frames, steps = (picture.shape[2] - 1) * _LTX_FRAMES_A_LATENT + 1, sound.shape[2]
        lengths = (frames, unpadded or frames)
        if all(abs(n / fps * _LTX_SOUND_LATENTS_A_SECOND - steps) > 1.5 for n in lengths):
            own = frames * _LTX_SOUND_LATENTS_A_SECOND / steps
            warn(f"fps is {fps:g}, but the latent's sound was made for about {own:.0f}.")
    elif channels == _LTX_CHANNELS and fps == _DEFAULT_FPS:
        warn(f"fps is {fps:g}, but LTX usually makes 24 or 25. Use its conditioning's frame_rate.")


def _parts(latent: Any) -> tuple[Tensor, Tensor | None]:
    picture, *others = latent.unbind() if latent.is_nested else (latent,)
    return picture, others[-1] if others else None
