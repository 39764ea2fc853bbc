"""Writes image files of every kind, each with the pixels that Pillow shows on white: python images.py"""

import base64
import io
import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

HEIGHT, WIDTH = 5, 7
Y, X = np.mgrid[:HEIGHT, :WIDTH]
RGBA = np.stack([30 + 30 * X, 220 - 40 * Y, 20 + 8 * X * Y, 255 - 42 * X], -1).astype(np.uint8)
ORIENTATION = 0x0112


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def deep_png() -> bytes:
    """Pillow reads colours of 16 bits, but does not write them."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in RGBA)
    chunks = b"IHDR" + struct.pack(">IIBBBBB", WIDTH, HEIGHT, 16, 6, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def files() -> Iterator[tuple[str, bytes]]:
    clear = Image.fromarray(RGBA)
    plain, fine = clear.convert("RGB"), {"quality": 100, "subsampling": 0, "optimize": True}
    for mode in "1", "L", "LA", "P", "RGB", "RGBA":
        yield f"PNG in {mode}", saved(clear.convert(mode), "PNG")
    yield "PNG in grey of 16 bits", saved(Image.fromarray(RGBA[..., 0].astype(np.uint16) * 257), "PNG")
    yield "PNG in colours of 16 bits", deep_png()
    for mode in "L", "CMYK":
        yield f"JPEG in {mode}", saved(plain.convert(mode), "JPEG", **fine)
    yield "progressive JPEG", saved(plain, "JPEG", progressive=True, **fine)
    yield "JPEG with a video after it", saved(plain, "JPEG", **fine) + b"\0\0\0\x18ftypmp42"
    yield "transparent WebP", saved(clear, "WEBP", lossless=True)
    yield "lossy WebP", saved(plain.convert("L"), "WEBP", quality=100)
    yield "transparent GIF", saved(plain.quantize(8), "GIF", transparency=3)
    for kind in "GIF", "PNG", "WEBP":
        later = [ImageOps.invert(plain)]
        yield f"animated {kind}", saved(plain, kind, save_all=True, append_images=later, lossless=True)
    for kind, orientation in [("JPEG", each) for each in range(1, 9)] + [("PNG", 6), ("WEBP", 8)]:
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        yield f"{kind} with orientation {orientation}", saved(plain, kind, exif=exif, lossless=True, **fine)


def shown(file: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":
        # Pillow would clip these values.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


if __name__ == "__main__":
    with (Path(__file__).parents[1] / "data" / "images.jsonl").open("w") as recorded:
        for name, file in files():
            image = shown(file)
            encoded = {key: base64.b64encode(data).decode() for key, data in [("file", file), ("rgb", image.tobytes())]}
            print(json.dumps({"name": name, "size": image.size} | encoded), file=recorded)
