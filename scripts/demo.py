"""Encode and decode a clip in a real headless ComfyUI, stock beside Halo."""

import argparse
import itertools
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

import halo_support
from halo_support import trained
from halo_support.server import Server, link, node


@dataclass(frozen=True)
class Measurement:
    result: torch.Tensor
    first_seconds: float
    seconds: float
    records: list[dict[str, Any]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/demo.sh", description=__doc__)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--vae",
        type=vae_file,
        help="a VAE file, or a Hugging Face name such as stabilityai/sdxl-vae or "
        "owner/repository/path/file.safetensors; default: seeded weights",
    )
    weights.add_argument(
        "--family",
        choices=("wan21", "seedvr2"),
        default="wan21",
        help="the architecture of the seeded weights; default: wan21",
    )
    parser.add_argument("--clip", type=existing_file, help="a video file; default: a drawn one")
    parser.add_argument(
        "--size",
        type=clip_size,
        metavar="WxHxFRAMES",
        help="the clip is scaled and cut to fit; default: 832x480x33, or 96x64x5 on a CPU",
    )
    parser.add_argument("--output", type=Path, default=Path("halo_demo"), help="a folder")
    parser.add_argument("--cpu", action="store_true", help="leave the GPU alone")
    arguments = parser.parse_args()
    arguments.cpu = arguments.cpu or not torch.cuda.is_available()
    arguments.size = arguments.size or ((96, 64, 5) if arguments.cpu else (832, 480, 33))
    return arguments


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text).absolute()


def vae_file(text: str) -> Path:
    """A file that exists, or else a download. A path under a folder that exists is no hub name."""
    first, *rest = text.split("/")
    if (
        Path(text).exists()
        or not rest
        or not re.fullmatch(r"\w[\w.-]*", first)
        or Path(first).exists()
    ):
        return existing_file(text)
    try:
        return Path(trained.hub_file(text))
    except Exception as error:  # the client raises its HTTP library's errors too
        raise argparse.ArgumentTypeError(
            f"there is no file {text}, and it could not be downloaded from Hugging Face: {error}"
        ) from None


def clip_size(text: str) -> tuple[int, int, int]:
    if not re.fullmatch(r"\d+x\d+x\d+", text):
        raise argparse.ArgumentTypeError(f"{text} is not of the form 1280x720x81")
    width, height, frames = map(int, text.split("x"))
    if not (width and height) or width % 16 or height % 16 or frames % 4 != 1:
        raise argparse.ArgumentTypeError("the sides must be multiples of 16, and the frames 4n+1")
    return width, height, frames


def read_clip(path: Path, width: int, height: int, frames: int) -> tuple[torch.Tensor, float]:
    """The start of a video, shrunk to fit without distortion, and its frame rate."""
    try:
        with av.open(str(path)) as container:
            if not container.streams.video:
                sys.exit(f"{path} holds no video.")
            stream = container.streams.video[0]
            scale = min(1, width / stream.width, height / stream.height)
            width, height = (
                max(16, round(n * scale) // 16 * 16) for n in (stream.width, stream.height)
            )
            pictures = [
                torch.from_numpy(frame.to_ndarray(width=width, height=height, format="rgb24"))
                for frame in itertools.islice(container.decode(stream), frames)
            ]
            fps = min(float(stream.average_rate or 16), 240)
    except av.FFmpegError as error:
        sys.exit(f"{path} cannot be read as a video: {error.strerror}")
    if not pictures:
        sys.exit(f"{path} holds no frames.")
    return torch.stack(pictures[: (len(pictures) - 1) // 4 * 4 + 1]) / 255, fps


def measure(
    server: Server, vae_name: str, operation: str, value: torch.Tensor, patched: bool
) -> Measurement:
    """Encode frames or decode a latent, twice: the first call also loads and compiles."""
    graph = {"vae": node("VAELoader", vae_name=vae_name)}
    if patched:
        graph["patch"] = node("HaloPatchVAE", vae=["vae", 0])
    vae = ["patch" if patched else "vae", 0]
    if operation == "decode":
        graph["call"] = node("VAEDecode", samples=["input", 1], vae=vae)
    else:
        graph["call"] = node("VAEEncode", pixels=["input", 0], vae=vae)
    graph["save"] = server.save("call")

    first, second = (server.run(graph | {"input": server.load(value)}) for _ in range(2))
    if patched and not first.outputs["patch"]["active"][0]:
        sys.exit(f"Halo does not patch this VAE. {first.outputs['patch']['text'][0]}")
    result, records = server.tensor(second, "save"), server.records(second)
    return Measurement(result, first.seconds("call"), second.seconds("call"), records)


def report(name: str, stock: Measurement, halo: Measurement, psnr: float) -> None:
    print(
        f"\n{name}: stock {stock.seconds:.2f} s, Halo {halo.seconds:.2f} s, "
        f"{stock.seconds / halo.seconds:.2f}x; worst frame {psnr:.1f} dB from stock\n"
        f"  first calls: stock {stock.first_seconds:.2f} s, Halo {halo.first_seconds:.2f} s"
    )
    for record in halo.records:
        ran = "ComfyUI's own code" if record["ran_stock"] else record["backend"]
        print(f"  ran on {ran}; {record['plan']}; peak {record['peak_bytes'] / 2**30:.2f} GiB")
        for reason in record["fallbacks"]:
            print(f"  {reason}")


def write_side_by_side(folder: Path, clips: list[torch.Tensor], fps: float) -> Path:
    from comfy_halo.patches.video.writer import VideoSettings, VideoWriter

    paths = (folder / f"source_stock_halo_{number}.mp4" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    writer = VideoWriter(path, VideoSettings(fps, "h264", 85, {}))
    for frames in zip(*clips, strict=True):
        writer.write(torch.cat(frames, dim=1).float().unsqueeze(0))
    writer.close()
    return path


def main() -> None:
    arguments = parse_arguments()
    width, height, frames = arguments.size
    if arguments.clip:
        clip, fps = read_clip(arguments.clip, width, height, frames)
    else:
        clip, fps = halo_support.synthetic_clip(frames, height, width), 16.0
    arguments.output.mkdir(parents=True, exist_ok=True)

    seeded = (
        f"seeded {arguments.family} weights, as --vae is not given. The arithmetic is the real "
        "model's,\n         but the decoded picture is a pattern and not the clip."
    )
    cpu = "the CPU, where Halo runs plain torch: this shows the same picture, not the speed."
    print(f"ComfyUI: {halo_support.use_comfyui()}")
    print(f"Device:  {cpu if arguments.cpu else torch.cuda.get_device_name()}")
    print(f"VAE:     {arguments.vae or seeded}")
    size = f"{clip.shape[2]}x{clip.shape[1]}, {len(clip)} frames"
    print(f"Clip:    {arguments.clip or 'synthetic, as --clip is not given'}; {size}", flush=True)
    halo_support.load_pack()

    with tempfile.TemporaryDirectory(prefix="halo-demo-") as directory:
        if arguments.cpu:  # where the patch would otherwise step aside, being no faster
            os.environ["HALO_BACKEND"] = "torch"
        server = Server(Path(directory), ["--cpu"] if arguments.cpu else [])
        vae_name = arguments.vae.name if arguments.vae else f"{arguments.family}.safetensors"
        if arguments.vae:
            link(server.vaes / vae_name, arguments.vae.resolve())
        else:
            server.add_vae(vae_name, halo_support.seeded_state_dict(arguments.family))
        with server:
            stock, halo = (
                measure(server, vae_name, "encode", clip, patched) for patched in (False, True)
            )
            latent = stock.result
            psnr = halo_support.result_psnr("encode", halo.result, latent)
            report("encode", stock, halo, psnr)

            # Both decode stock's latent, so that this figure is the decoders' alone.
            stock, halo = (
                measure(server, vae_name, "decode", latent, patched) for patched in (False, True)
            )
            report("decode", stock, halo, halo_support.worst_frame_psnr(halo.result, stock.result))

    path = write_side_by_side(arguments.output, [clip, stock.result, halo.result], fps)
    print(f"\nSource, stock and Halo side by side: {path}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"The demo failed. {error}")
