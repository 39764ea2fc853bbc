"""Records what the `gguf` package decodes seeded blocks to: python quant.py Q4_K Q6_K ..."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

DATA = Path(__file__).parent.parent / "data" / "quant"


def finite_block(kind: gguf.GGMLQuantizationType, random: np.random.Generator) -> NDArray[np.uint8]:
    """Random bytes reach every bit of a format; those whose scale is infinite or NaN are drawn again."""
    while True:
        block = random.integers(0, 256, gguf.GGML_QUANT_SIZES[kind][1], dtype=np.uint8)
        with np.errstate(all="ignore"):
            if np.isfinite(gguf.dequantize(block, kind)).all():
                return block


def record(name: str) -> None:
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(int(kind))
    blocks = np.concatenate([finite_block(kind, random) for _ in range(max(3, 128 // weights))])
    vector = {
        "type": int(kind),
        "block_weights": weights,
        "block_bytes": size,
        "blocks": blocks.tobytes().hex(),
        "values": gguf.dequantize(blocks, kind).astype("<f4").tobytes().hex(),
    }
    (DATA / f"{name}.json").write_text(json.dumps(vector, indent=1) + "\n")


if __name__ == "__main__":
    for argument in sys.argv[1:] or sys.exit(__doc__):
        record(argument)
