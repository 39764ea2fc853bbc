#!/usr/bin/env python3
"""Records logits.json from llama.cpp, whose llama-quantize and llama-debug must be on PATH, and from transformers.

    pip install gguf torch "transformers>=5.5"
    cargo test --test cli families    # writes the models, whether or not it then passes
    cli/tests/models/families/record_logits.py target/tmp [CASE...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint

PROMPT = "Pack my box with five dozen liquor jugs."
# Each logit is a random projection of the last state, so a few say as much as all.
KEPT = 48


def llama_cpp(model: Path, scratch: Path) -> tuple[list[int], np.ndarray]:
    """The prompt's tokens and the last logits, with weights, activations and cache all in f32."""
    twin = scratch / "twin.gguf"
    subprocess.run(["llama-quantize", "--allow-requantize", model, twin, "F32"], check=True, capture_output=True)
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-dev", "none", "-c", "256", "-t", "1"]
    saving = ["--save-logits", "--logits-output-dir", str(scratch)]
    subprocess.run(["llama-debug", "-m", twin, "-p", PROMPT, *exact, *saving], check=True, capture_output=True)
    tokens = np.fromfile(scratch / "llamacpp-twin-tokens.bin", np.int32).tolist()
    return tokens, np.fromfile(scratch / "llamacpp-twin.bin", np.float32)


def save(name: str, recorded: dict[str, Any], separators: tuple[str, str]) -> None:
    """Writes a line for each entry, and keeps those that were not recorded this time."""
    path = Path(__file__).with_name(name)
    entries = json.loads(path.read_text()) | recorded
    lines = [f'"{key}": {json.dumps(value, separators=separators)}' for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    recorded: dict[str, Any] = {"prompt": PROMPT}
    paths = [Path(sys.argv[1], f"family-{case}.gguf") for case in sys.argv[2:]]
    for path in paths or sorted(Path(sys.argv[1]).glob("family-*.gguf")):
        with tempfile.TemporaryDirectory() as scratch:
            tokens, first = llama_cpp(path, Path(scratch))
        second = checkpoint.last_logits(checkpoint.model_of(checkpoint.File(path)), tokens)
        name = path.stem.removeprefix("family-")
        print(f"{name}: the two differ by {np.linalg.norm(first - second) / np.linalg.norm(second):.1e}")
        for reference, logits in ("llama.cpp", first), ("transformers", second):
            recorded[f"{name} in {reference}"] = [round(logit, 4) for logit in logits[:KEPT].tolist()]
    save("logits.json", recorded, (",", ":"))


if __name__ == "__main__":
    main()
