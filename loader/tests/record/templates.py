"""Records what Jinja2 renders under Hugging Face's settings: python templates.py FOLDER_OF_TEMPLATES

The snippets below are recorded as text. The folder's templates belong to their models, so only a hash of each
prompt is kept; add --show to print the prompts.
"""

import json
import sys
import zlib
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

DATA = Path(__file__).parent.parent / "data"
Json = dict[str, Any]

SYSTEM = {"role": "system", "content": " Be brief.\n"}
USER = {"role": "user", "content": '\x1f Why is the sky "blue" & <b>caf\u00e9</b>?\n'}
ANSWER = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nScattering. "}
AGAIN = {"role": "user", "content": "And at dusk? \U0001f307"}
ARGUMENTS = {"city": "Z\u00fcrich", "days": 2, "exact": True, "at": [1.5, None], "more": {"b": 1, "a": "x"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}],
}
RESULT = {"role": "tool", "content": '{"sky": "red"}', "tool_call_id": "call12345", "name": "weather"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": 'It\'s <hot> & "dry" in \u00b0C',
            "parameters": {
                "type": "object",
                "required": ["city"],
                "properties": {
                    "city": {"type": "string", "description": "Where"},
                    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
                    "days": {"type": "integer", "minimum": -1, "default": 3, "nullable": True},
                    "at": {"type": "array", "items": {"type": "number", "multipleOf": 0.25}},
                    "exact": {"type": ["boolean", "null"]},
                    "more": {"type": "object", "properties": {"b": {"type": "integer"}}, "required": []},
                },
            },
        },
    },
    {
        "type": "function",
        "function": {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}},
    },
]
CONVERSATIONS: dict[str, Json] = {
    "one question": {"messages": [USER]},
    "system": {"messages": [SYSTEM, USER]},
    "turns": {"messages": [USER, ANSWER, AGAIN]},
    "system and turns": {"messages": [SYSTEM, USER, ANSWER, AGAIN]},
    "tools": {"messages": [USER], "tools": TOOLS},
    "system and tools": {"messages": [SYSTEM, USER], "tools": TOOLS},
    "a call": {"messages": [SYSTEM, USER, CALL, RESULT], "tools": TOOLS},
    "turns after a call": {"messages": [USER, CALL, RESULT, ANSWER, AGAIN], "tools": TOOLS},
    "finished": {"messages": [USER, ANSWER], "add_generation_prompt": False},
    "thinking": {"messages": [USER], "variables": {"enable_thinking": True}},
    "no thinking": {"messages": [USER], "variables": {"enable_thinking": False}},
}
SNIPPETS = [
    "  {% for m in messages %}\n    {% if m.role == 'user' %}\n  {{ m.role }}\n    {% endif %}\n  {# c #}\n{% endfor %}\n.\n",
    "a\r\n{% if true %}\r\nb\rc{{ 'd\r\ne' }}{% endif %}\r\n",
    "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n == 4 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{% set a = 1 %} {%- generation -%} {% set a = 2 %}{{ a }} {% endgeneration %}\n{{ a }}{%generation%}g{%endgeneration%}",
    "{{ bos_token }}{{ eos_token }}{{ add_generation_prompt }}{{ documents }}{{ missing }}{{ missing is defined }}",
    "{{ strftime_now('%d %b %Y|%Y-%m-%d %H:%M|%A %B %-d') }}",
    "{{ messages[::-1] | map(attribute='role') | join(',') }} {{ messages[1:][-1].role }} {{ messages[1:] | length }}",
    "{{ messages[1].content | trim }}|{{ messages[1].content.strip() }}|{{ 'xxaxx' | trim('x') }}|{{ 5 | trim }}{{ no | trim }}",
    "{{ ' a '.lstrip() }}|{{ ' a '.rstrip() }}|{{ 'a,b'.split(',')[-1].upper() }}|{{ 'ab'.startswith(('x', 'a')) }}",
    "{% for v in ['s', {}, [], messages[1:], none, 1, missing] %}{{ v is iterable }}{{ v is sequence }} {% endfor %}",
    "{{ tools | tojson }}",
    "{{ tools | tojson(indent=2) }}",
    "{{ messages | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
    "{{ [1.0, 0.0001, 0.00001, 1e16, 1.5e300, -7, {1: none, true: '\\x7f\\b\U0001f600'}] | tojson(true) }}",
    "{{ [[], {}, [1]] | tojson(indent=0) }}{{ [1] | tojson(indent='\\t') }}{{ [1] | tojson(indent=none) }}",
    "{{ messages[2].tool_calls[0].function.arguments }} {{ [true, none, 'it\\'s'] }} {{ 7 / 2 }} {{ 7 // 2 }}",
    "{% for k, v in {'b': 1, 'a': 2}.items() %}{{ k }}{{ v }}{{ loop.previtem is defined }}{% endfor %}{{ {}.get('x') }}",
    "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [m.role] %}{% endfor %}{{ ns.all }}",
    "{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(12) }}",
    "{{ '-' * 3 }}{{ 2 * 3 ** 2 * -1 }}{{ [0] * 2 }}{{ 1.5*2 }}{{ range(*[1, 3]) | list }} * {{ '{} {:>3}{x}'.format(1, 'a', x=2) }}",
    "{% for x in [[1, [2]], 3] recursive %}{{ '(' ~ loop(x) ~ ')' if x is iterable else x }}{% endfor %}{{ 1 < 2 < 3 }}",
    "{% macro f(ns) %}{% set ns.a = [1, 2] %}{% endmacro %}{% set ns = namespace() %}{{ f(ns=ns) }}{{ ns.a }}",
    "{% for x in [1e-7, -2.5e21, 1e16, 0.0001, 0.0] %}{{ x }} {{ [x] }} {{ {'a': x} }} {{ x | string }} {{ x ~ x }} {% endfor %}",
    "{{ [1e-7, 2] | join(',') }} {{ 1e-5 | trim }} {{ 1 + 2 }} {{ [1] + [2] }} {{ 'a' ~ 1 }}",
    "{{ '{% generation %}' }}{% raw %}{% generation %}{% endraw %}",
    "{% macro no() %}{{ raise_exception('No ' ~ messages[0].role) }}{% endmacro %}{{ no() }}",
]


class Generation(Extension):
    """`{% generation %}` is a call block that returns its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("body"), [], [], body)

    def body(self, caller: Any) -> Any:
        return caller()


class Refused(TemplateError):
    pass


def refuse(message: str) -> NoReturn:
    raise Refused(message)


def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(source: str, conversation: Json) -> dict[str, Any]:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = tojson
    jinja.globals.update(raise_exception=refuse, strftime_now=datetime(2025, 3, 4, 12, 30).strftime)
    defaults = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "tools": None,
        "documents": None,
        "add_generation_prompt": True,
    }
    try:
        return {"prompt": jinja.from_string(source).render(defaults | conversation | conversation.get("variables", {}))}
    except Refused as refusal:
        return {"refusal": refusal.message}


def write(name: str, lines: list[Json]) -> None:
    (DATA / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    write("conversations.jsonl", [{"name": name, **conversation} for name, conversation in CONVERSATIONS.items()])
    talk = "a call"
    write(
        "snippets.jsonl",
        [{"source": source, "conversation": talk, **render(source, CONVERSATIONS[talk])} for source in SNIPPETS],
    )
    published = []
    for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
        for name, conversation in CONVERSATIONS.items():
            [(outcome, text)] = render(path.read_text(encoding="utf-8"), conversation).items()
            published.append({"file": path.name, "conversation": name, outcome: zlib.crc32(text.encode())})
            if "--show" in sys.argv:
                print(path.name, name, json.dumps(text))
    write("published.jsonl", published)
