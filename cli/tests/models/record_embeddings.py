#!/usr/bin/env python3
"""Records embeddings.json from llama.cpp, whose llama-embedding must be on PATH.

    cargo test --test cli embeddings    # writes the model, whether or not it then passes
    cli/tests/models/record_embeddings.py target/tmp/embedding.gguf
"""

import json
import subprocess
import sys
from pathlib import Path

TEXT = "Pack my box with five dozen liquor jugs."


def embedding(model: str, pooling: str) -> list[float]:
    """Not normalised, and with the cache in f32."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-dev", "none", "-c", "256"]
    output = ["--pooling", pooling, "--embd-normalize", "-1", "--embd-output-format", "array"]
    done = subprocess.run(["llama-embedding", "-m", model, "-p", TEXT, *exact, *output], check=True, capture_output=True)
    return [round(value, 5) for value in json.loads(done.stdout)[0]]


def main() -> None:
    recorded = {pooling: embedding(sys.argv[1], pooling) for pooling in ("mean", "cls", "last")}
    Path(__file__).with_name("embeddings.json").write_text(json.dumps({"text": TEXT, **recorded}) + "\n")


if __name__ == "__main__":
    main()
