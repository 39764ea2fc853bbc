"""Records the prompts that Ollama renders from Go templates: python ollama.py ADDRESS MODEL

ADDRESS is that of a running Ollama, such as http://127.0.0.1:11434, and MODEL is any small model in its store. The
conversations are those of templates.py. Each pair is one of which the template shows every message.
"""

import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent.parent / "data"
Json = dict[str, Any]
NAME = "onecopy-recording"

PLAIN = ["one question", "turns"]
CHATS = [*PLAIN, "system", "system and turns"]
CALLS = ["system and tools", "a call", "turns after a call"]
TEMPLATES: list[tuple[str, list[str]]] = [
    ("{{ .Prompt }}", PLAIN),
    ("{{ if .System }}S: {{ .System }}\n{{ end }}Q: {{ .Prompt }}\nA: ", CHATS),
    ("{{ with .System }}[{{ . }}]{{ end }}{{ if .Prompt }}<q>{{ .Prompt }}{{ end }}<a>{{ .Response }}</a>\r\n", CHATS),
    ("{{ .System }}{{ .First }}|{{ .Prompt }}|{{- /* a note */ -}} \n {{ .Response -}}\n .", CHATS),
    (
        ('{{- $system := "" }}{{ range .Messages }}{{ if eq .Role "system" }}{{ $system = printf "%s(%s)" $system .Content }}'
        '{{ continue }}{{ end }}{{ $system }}{{ $system = "" }}<|{{ .Role }}|>{{ printf "%q" .Content }}\n{{ end }}>'),
        ["one question", "system"],
    ),
    (
        ("{{ .System }}{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if ne .Role "system" }}{{ print $i 1 "." }}{{ json .Content }}{{ if not $last }};{{ end }}{{ end }}{{ end }}'),
        CHATS,
    ),
    (
        ('{{ define "turn" }}{{ .Role }}: {{ println .Content }}{{ end }}{{ range .Messages }}{{ template "turn" . }}{{ end }}'
        "{{ .IsThinkSet }} {{ .Think }} {{ .ThinkLevel }}"),
        CHATS,
    ),
    (
        ("{{ range .Messages }}{{ .Content }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"
        "{{ .IsThinkSet }} {{ .Think }}"),
        ["one question"],
    ),
    (
        ("{{ .Tools }}{{ range .Tools }}{{ json .Function }}{{ .Function.Parameters.Properties }}{{ end }}"
        "{{ range .Messages }}[{{ .Role }} {{ .ToolCallID }}]{{ .Content }}{{ range .ToolCalls }}"
        '<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}{{ end }}'),
        CALLS,
    ),
    (
        ("{{ range .Tools }}{{ .Type }} {{ .Function.Name }} {{ .Function.Parameters.Type }} {{ .Function.Parameters.Required }}"
        "{{ range $name, $p := .Function.Parameters.Properties }}\n{{ $name }}: {{ $p.Type }} {{ index $p.Type 0 }} "
        "{{ toTypeScriptType $p }} {{ $p.ToTypeScriptType }} {{ $p.Enum }} {{ $p.Description }}{{ end }}"
        "{{ len .Function.Parameters.Properties }}{{ end }}{{ range .Messages }}{{ .Content }}{{ range .ToolCalls }}"
        "{{ .ID }}{{ range $key, $value := .Function.Arguments }} {{ $key }}={{ json $value }}{{ end }}{{ end }}{{ end }}"),
        CALLS,
    ),
]


def ask(path: str, body: Json, method: str = "POST") -> Json:
    request = urllib.request.Request(sys.argv[1] + path, json.dumps({**body, "stream": False}).encode(), method=method)
    with urllib.request.urlopen(request) as answer:
        return dict(json.loads(answer.read() or "{}"))


def render(conversation: Json) -> str:
    body = {"model": NAME, "messages": conversation["messages"], "tools": conversation.get("tools")}
    return str(ask("/api/chat", {**body, "_debug_render_only": True})["_debug_info"]["rendered_template"])


if __name__ == "__main__":
    lines = (DATA / "conversations.jsonl").read_text().splitlines()
    conversations = {each["name"]: each for each in map(json.loads, lines)}
    recorded = []
    for source, names in TEMPLATES:
        ask("/api/create", {"model": NAME, "from": sys.argv[2], "template": source})
        recorded += [{"source": source, "conversation": name, "prompt": render(conversations[name])} for name in names]
    ask("/api/delete", {"model": NAME}, "DELETE")
    (DATA / "go.jsonl").write_text("".join(json.dumps(line) + "\n" for line in recorded))
