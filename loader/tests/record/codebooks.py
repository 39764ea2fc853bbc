"""Writes the codebooks of the IQ1, IQ2 and IQ3 formats, as the `gguf` package packs them: python codebooks.py"""

from pathlib import Path

from gguf import quants

CODEBOOKS = Path(__file__).parents[2] / "src" / "quant" / "codebooks"

if __name__ == "__main__":
    for name in ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]:
        (CODEBOOKS / f"{name.lower()}.bin").write_bytes(bytes.fromhex(getattr(quants, name).grid_hex.decode()))
