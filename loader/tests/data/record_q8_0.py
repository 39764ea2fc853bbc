"""Records the `gguf` package's Q8_0 encoding of 64 blocks in q8_0_encoded.bin. Needs `pip install gguf`."""

from pathlib import Path

import gguf
import numpy as np


def blocks() -> np.ndarray:
    # With 127 in a block its scale is 1, so these are exact ties and their nearest neighbours.
    ties = np.arange(-15, 16, dtype=np.float32) + 0.5
    near = [np.append(values, 127) for values in (ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2))]
    scales = np.concatenate([[0, 1e-42, 1e-38], np.logspace(-9, 5, 58)])
    scaled = np.random.default_rng(0).standard_normal((len(scales), 32)) * scales[:, None]
    return np.vstack([*near, scaled]).astype("<f4")


def main() -> None:
    values = blocks()
    with np.errstate(all="ignore"):
        encoded = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    Path(__file__).with_name("q8_0_encoded.bin").write_bytes(np.hstack([values.view(np.uint8), encoded]).tobytes())


if __name__ == "__main__":
    main()
