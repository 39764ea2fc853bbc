#!/usr/bin/env python3
"""Records logits.json from llama.cpp, whose llama-quantize and llama-debug must be on PATH.

    cargo test -p onecopy-cli --test cli golden    # writes the models, whether or not it then passes
    cli/tests/models/record_logits.py target/tmp
"""

import json
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

PROMPT = "Pack my box with five dozen liquor jugs."


def exact_logits(model: Path, scratch: Path) -> list[float]:
    """With weights, activations and cache all in f32, so that none of llama.cpp's own rounding is recorded."""
    twin = scratch / "twin.gguf"
    subprocess.run(["llama-quantize", "--allow-requantize", model, twin, "F32"], check=True, capture_output=True)
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-dev", "none", "-c", "256"]
    saving = ["--save-logits", "--logits-output-dir", str(scratch)]
    subprocess.run(["llama-debug", "-m", twin, "-p", PROMPT, *exact, *saving], check=True, capture_output=True)
    return [round(logit, 5) for logit in array("f", (scratch / "llamacpp-twin.bin").read_bytes())]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        models = sorted(Path(sys.argv[1]).glob("golden-*.gguf"))
        logits = {model.stem: exact_logits(model, Path(scratch)) for model in models}
    Path(__file__).with_name("logits.json").write_text(json.dumps({"prompt": PROMPT, "logits": logits}) + "\n")


if __name__ == "__main__":
    main()
