#!/usr/bin/env python3
"""Records encoders.json from llama.cpp, whose llama-server must be on PATH.

    cargo test --test cli encoders    # writes the models, whether or not it then passes
    cli/tests/models/record_encoders.py target/tmp
"""

import contextlib
import json
import math
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import Request, urlopen

TEXTS = ["Pack my box", "a", "with five dozen liquor jugs, and then pack another one."]
# Each number is a random projection of the states, so a few say as much as all.
KEPT = 16


def ask(model: Path, route: str, body: dict[str, Any]) -> list[dict[str, Any]]:
    """The reply's rows in the order of the texts, with the cache in f32."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-dev", "none"]
    request = Request(f"http://127.0.0.1:{port}/v1/{route}", json.dumps(body).encode())
    with subprocess.Popen(["llama-server", "-m", model, f"--{route}", "--port", str(port), "--log-disable", *exact]) as server:
        try:
            for _ in range(150):
                with contextlib.suppress(URLError):
                    reply = json.load(urlopen(request))
                    return sorted(reply.get("data") or reply["results"], key=lambda row: row["index"])
                time.sleep(0.2)
        finally:
            server.terminate()
    sys.exit(f"llama-server gave no answer for {model}")


def numbers(model: Path) -> list[float]:
    """The start of each embedding before it is normalised, or each score as log-odds."""
    if "reranker" not in model.stem:
        rows = ask(model, "embeddings", {"input": TEXTS, "embd_normalize": -1})
        return [value for row in rows for value in row["embedding"][:KEPT]]
    scores = [row["relevance_score"] for row in ask(model, "rerank", {"query": TEXTS[0], "documents": TEXTS})]
    return [math.log(score / (1 - score)) if "qwen3" in model.stem else score for score in scores]


def main() -> None:
    recorded: dict[str, Any] = {"texts": TEXTS}
    for model in sorted(Path(sys.argv[1]).glob("encoder-*.gguf")):
        recorded[model.stem.removeprefix("encoder-")] = [round(value, 5) for value in numbers(model)]
    lines = ",\n".join(f'"{name}": {json.dumps(values)}' for name, values in recorded.items())
    Path(__file__).with_name("encoders.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
