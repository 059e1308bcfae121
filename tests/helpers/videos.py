"""Writing test videos, and reading them sequentially with PyAV as a reference."""

import av
import numpy as np
from PIL import Image


def generate_texture(seed, side=64):
    """Return a smooth RGB texture that differs for each `seed`."""
    noise = np.random.default_rng(seed).integers(0, 256, (14, 14, 3), np.uint8)
    return Image.fromarray(noise).resize((side, side), Image.BICUBIC)


def write_video(path, frames=60, *, codec="libx264", rate=2, ticks=None, container=None, **options):
    """Write `frames`, a list of pixel arrays or a count. `ticks` has each frame's time in units of 1 / `rate`."""
    if isinstance(frames, int):
        seed = sum(path.name.encode()) * 1000
        frames = [np.roll(generate_texture(seed + index // 20), index, axis=1) for index in range(frames)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=container) as file:
        height, width = frames[0].shape[:2]
        pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = file.add_stream(codec, rate, {"g": "6", **options}, pix_fmt=pixel_format, height=height, width=width)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = ticks[index] if ticks else index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def read_with_pyav(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
