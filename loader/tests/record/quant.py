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


def sweep_hash(kind: gguf.GGMLQuantizationType) -> int:
    """A hash of the finite values of 1,024 blocks, which reach every entry of a codebook."""
    state, data = 1, bytearray()
    for _ in range(1024 * gguf.GGML_QUANT_SIZES[kind][1]):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        data.append(state >> 56)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(np.frombuffer(data, np.uint8), kind).astype("<f4")
    digest = 0x811C9DC5
    for bits in values[np.isfinite(values)].view("<u4").tolist():
        digest = (digest ^ bits ^ bits >> 16) * 0x01000193 % 2**32
    return digest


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
    if name.startswith(("IQ1", "IQ2", "IQ3")):
        vector["sweep_hash"] = sweep_hash(kind)
    (DATA / f"{name}.json").write_text(json.dumps(vector, indent=1) + "\n")


if __name__ == "__main__":
    for argument in sys.argv[1:] or sys.exit(__doc__):
        record(argument)
