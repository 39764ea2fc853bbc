"""Real clients against `onecopy serve`, with scripted models on the CPU. `tests/clients` installs them and runs this."""

import hashlib
import json
import math
import os
import subprocess
import tempfile
import threading
import unittest
import urllib.request
from pathlib import Path

import anthropic
import ollama
import openai
import pydantic
import scripted_model

REPOSITORY = "example/scripted:F32"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
# The first follows the template, and the second a raw prompt. The stored `num_predict` cuts both short.
ANSWER_PIECES = ["Air", " scatters", " short", " waves", " more —", " café", " 空", " ☀️", " lost"]
CONTINUATION_PIECES = [" Paris.", " That", " city", " lies", " on", " our", " old", " Seine", " cut"]
LIMIT = 8
ANSWER, CONTINUATION = ("".join(pieces[:LIMIT]) for pieces in (ANSWER_PIECES, CONTINUATION_PIECES))
CALL_PIECES = ["<think>", "Look it up.", "</think>", "<tool_call>", '{"name": "weather", "arguments": {"city": "Os', 'lo"}}', "</tool_call>"]
REPORT_PIECES = ["Sunny", " there."]
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
TOOL_TEMPLATE = (
    '{% if tools %}{{ tools | tojson }} Call one as <tool_call>{"name": …}</tool_call>{% endif %}'
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %};{% endfor %}[assistant]{{ '>' if messages[-1].role == 'tool' }}"
)
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


class Verdict(pydantic.BaseModel):
    is_blue: bool


def store_model(store, weights, parameters):
    """Makes `talker:latest`, as `ollama create` would."""
    (store / "blobs").mkdir(parents=True)
    (store / "parameters").write_text(json.dumps(parameters))
    layers = []
    for kind, path in (("model", weights), ("params", store / "parameters")):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        (store / f"blobs/sha256-{digest}").symlink_to(path)
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest = store / "manifests/registry.ollama.ai/library/talker/latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))


def stored_weights():
    """The inodes of the GGUF files among the server's own blobs and uploads."""
    files = Path(HOME, "hf/onecopy/created").rglob("sha256-*")
    return [file.stat().st_ino for file in files if file.read_bytes().startswith(b"GGUF")]


def setUpModule():
    global HOME, URL, WEIGHTS
    HOME = unittest.enterModuleContext(tempfile.TemporaryDirectory())
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OLLAMA_", "OPENAI_", "ONECOPY_"))]:
        del os.environ[name]
    WEIGHTS = Path(HOME, "hf/hub/models--example--scripted/snapshots", "0" * 40, "scripted-F32.gguf")
    WEIGHTS.parent.mkdir(parents=True)
    scripted_model.write(WEIGHTS, TEMPLATE, {"]": ANSWER_PIECES, "s": CONTINUATION_PIECES})
    store_model(Path(HOME, "models"), WEIGHTS, {"temperature": 0, "num_predict": LIMIT})
    scripted_model.write(Path(HOME, "caller.gguf"), TOOL_TEMPLATE, {"]": CALL_PIECES, ">": REPORT_PIECES})

    os.environ.update(OLLAMA_MODELS=f"{HOME}/models", HF_HOME=f"{HOME}/hf", HF_HUB_CACHE=f"{HOME}/hf/hub")
    os.environ.update(ONECOPY_REGISTRY="off", HF_HUB_OFFLINE="1", no_proxy="127.0.0.1")
    command = [os.environ["ONECOPY"], "serve", f"{HOME}/caller.gguf", "--device", "cpu", "--threads", "1", "--port", "0"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    unittest.enterModuleContext(server)
    unittest.addModuleCleanup(server.terminate)
    URL = next(line.split()[-1] for line in server.stderr if line.startswith("listening on"))
    threading.Thread(target=server.stderr.read, daemon=True).start()


class OllamaCommand(unittest.TestCase):
    def ollama(self, *words, status=0):
        env = {**os.environ, "OLLAMA_HOST": URL, "HOME": HOME}
        done = subprocess.run(["ollama", *words], env=env, input="", capture_output=True, text=True, timeout=300)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stderr if status else done.stdout

    def test_list(self):
        listed = self.ollama("list")
        self.assertRegex(listed, r"talker:latest +[0-9a-f]{12} +2\d\d KB")
        self.assertIn(f"hf.co/{REPOSITORY}", listed)

    def test_show(self):
        shown = " ".join(self.ollama("show", "talker").split())
        for row in ("architecture llama", "embedding length 64", "context length 8192", "quantization F32", "num_predict 8"):
            self.assertIn(row, shown)

    def test_run_ps_and_stop(self):
        printed = self.ollama("run", "talker", QUESTION[0]["content"], "--keepalive", "1h", "--nowordwrap")
        self.assertEqual(printed.strip(), ANSWER)
        self.assertRegex(self.ollama("ps"), r"talker:latest .* 100% CPU +8192 +(59 minutes|About an hour) from now")
        self.ollama("stop", "talker")
        self.assertNotIn("talker:latest", self.ollama("ps"))

    def test_pull_and_rm(self):
        self.ollama("pull", f"hf.co/{REPOSITORY}")
        self.assertIn("Ollama", self.ollama("rm", "talker", status=1))
        self.assertIn("talker:latest", self.ollama("list"))

    def test_create_from_a_name_cp_and_rm(self):
        Path(HOME, "Modelfile").write_text(f'FROM talker\nSYSTEM """Be\nbrief."""\nPARAMETER stop "{ANSWER_PIECES[2]}"\nLICENSE MIT\n')
        self.ollama("create", "brief", "-f", f"{HOME}/Modelfile")
        self.ollama("cp", "brief", "me/terse")
        self.ollama("rm", "brief")
        self.assertEqual(self.ollama("run", "me/terse", "Why?").strip(), "".join(ANSWER_PIECES[:2]))
        self.assertEqual([self.ollama("show", "me/terse", part).strip() for part in ("--system", "--license")], ["Be\nbrief.", "MIT"])
        self.assertEqual(stored_weights(), [WEIGHTS.stat().st_ino])
        self.ollama("rm", "me/terse")
        self.assertEqual(stored_weights(), [])

    def test_create_from_a_file_uploads_only_what_no_store_has(self):
        scripted_model.write(Path(HOME, "new.gguf"), TEMPLATE, {"]": ["Hello", " there"]})
        for name, file in (("known", WEIGHTS), ("new", "./new.gguf"), ("again", "./new.gguf")):
            Path(HOME, "Modelfile").write_text(f"FROM {file}\nPARAMETER temperature 0\n")
            self.ollama("create", name, "-f", f"{HOME}/Modelfile")
        self.assertEqual(self.ollama("run", "again", "Why?").strip(), "Hello there")
        self.assertEqual((len(stored_weights()), WEIGHTS.stat().st_ino in stored_weights()), (2, True))
        self.assertIn("quantize", self.ollama("create", "small", "-f", f"{HOME}/Modelfile", "-q", "q4_K_M", status=1))
        self.ollama("rm", "known", "new", "again")


class OllamaPackage(unittest.TestCase):
    def setUp(self):
        self.client = self.enterContext(ollama.Client(URL))

    def test_models(self):
        listed = {model.model: model for model in self.client.list().models}
        self.assertEqual(listed["talker:latest"].details.family, "llama")
        tag = next(tag for tag in json.load(urllib.request.urlopen(f"{URL}/api/tags"))["models"] if tag["name"] == "caller:latest")
        self.assertEqual((tag["capabilities"], tag["details"]["context_length"]), (["completion", "tools"], 8192))
        self.assertEqual(self.client.show("talker").modelinfo["llama.block_count"], 1)
        self.assertEqual([line.status for line in self.client.pull("talker", stream=True)][-1], "success")
        self.client.generate("talker")
        self.assertIn(("talker:latest", 0), [(model.model, model.size_vram) for model in self.client.ps().models])

    def test_chat_and_generate(self):
        parts = list(self.client.chat("talker", QUESTION, stream=True, options={"use_mmap": False}))
        self.assertEqual("".join(part.message.content for part in parts), ANSWER)
        self.assertEqual((parts[-1].done_reason, parts[-1].eval_count), ("length", LIMIT))
        self.assertEqual(self.client.generate("talker", "The capital of France is", raw=True).response, CONTINUATION)

    def test_a_second_turn_reads_only_its_new_tokens(self):
        question = [{"role": "user", "content": "Name three rivers."}]
        first = self.client.chat("talker", question)
        turns = [*question, first.message.model_dump(exclude_none=True), *QUESTION]
        # The package drops fields that it does not know.
        body = json.dumps({"model": "talker", "messages": turns, "stream": False}).encode()
        second = json.load(urllib.request.urlopen(f"{URL}/api/chat", body))
        self.assertGreaterEqual(second["prompt_eval_cached_count"], first.prompt_eval_count + first.eval_count - 1)

    def test_schema(self):
        answer = self.client.chat("talker", QUESTION, format=Verdict.model_json_schema(), options={"num_predict": 200})
        self.assertIsInstance(Verdict.model_validate_json(answer.message.content), Verdict)

    def test_reasoning_and_a_tool_call(self):
        first = self.client.chat("caller", QUESTION, tools=[TOOL])
        calls = [(call.function.name, call.function.arguments) for call in first.message.tool_calls]
        self.assertEqual((first.message.thinking, first.message.content), ("Look it up.", ""))
        self.assertEqual(calls, [("weather", {"city": "Oslo"})])
        result = {"role": "tool", "tool_name": "weather", "content": "x" * 100}
        second = self.client.chat("caller", [*QUESTION, first.message, result], tools=[TOOL])
        self.assertGreater(second.prompt_eval_count, first.prompt_eval_count + 100)

    def test_embed(self):
        vectors = self.client.embed("talker", ["One", "Another"]).embeddings
        self.assertEqual([(len(vector), round(math.hypot(*vector), 4)) for vector in vectors], [(64, 1), (64, 1)])

    def test_errors(self):
        for status, words, fields in (
            (404, "not found", {"model": "absent"}),
            (400, "images", {"messages": [{"role": "user", "content": "?", "images": [b"image"]}]}),
            (400, "does not support tools", {"tools": [TOOL]}),
        ):
            with self.assertRaisesRegex(ollama.ResponseError, words) as raised:
                self.client.chat(**{"model": "talker", "messages": QUESTION, **fields})
            self.assertEqual(raised.exception.status_code, status)


class OpenAiPackage(unittest.TestCase):
    def setUp(self):
        # It then checks every answer against the types made from OpenAI's specification.
        client = openai.OpenAI(base_url=f"{URL}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)
        self.client = self.enterContext(client)

    def test_models(self):
        self.assertIn("talker:latest", [model.id for model in self.client.models.list()])
        self.assertEqual(self.client.models.retrieve(f"hf.co/{REPOSITORY}").owned_by, "example")

    def test_chat(self):
        whole = self.client.chat.completions.create(model="talker", messages=QUESTION)
        self.assertEqual((whole.choices[0].message.content, whole.choices[0].finish_reason), (ANSWER, "length"))
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = self.client.chat.completions.create(model="talker", messages=QUESTION, **options)
        self.assertEqual("".join(chunk.choices[0].delta.content or "" for chunk in chunks), ANSWER)
        self.assertEqual((last.choices, last.usage.completion_tokens), ([], LIMIT))
        self.assertEqual(last.usage.prompt_tokens_details.cached_tokens, whole.usage.prompt_tokens - 1)

    def test_completion(self):
        answer = self.client.completions.create(model="talker", prompt="The capital of France is", stop=" city lies")
        self.assertEqual((answer.choices[0].text, answer.choices[0].finish_reason), (" Paris. That", "stop"))

    def test_parse(self):
        answer = self.client.chat.completions.parse(model="talker", messages=QUESTION, response_format=Verdict, max_tokens=200)
        self.assertIsInstance(answer.choices[0].message.parsed, Verdict)

    def test_a_tool_call_whole_and_streamed(self):
        asked = {"model": "caller", "messages": QUESTION, "tools": [TOOL]}
        with self.client.chat.completions.stream(**asked) as stream:
            streamed = stream.get_final_completion()
        for answer in (streamed, self.client.chat.completions.create(**asked)):
            choice = answer.choices[0]
            calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
            self.assertEqual((calls, choice.finish_reason), ([("weather", {"city": "Oslo"})], "tool_calls"))

    def test_choices_with_logprobs(self):
        answer = self.client.chat.completions.create(model="talker", messages=QUESTION, n=2, logprobs=True, top_logprobs=2)
        spelled = [bytes(byte for token in choice.logprobs.content for byte in token.bytes).decode() for choice in answer.choices]
        self.assertEqual(spelled, [ANSWER, ANSWER])

    def test_a_responses_exchange_whole_and_streamed(self):
        def streamed(**asked):
            with self.client.responses.stream(**asked) as stream:
                deltas.extend(event.delta for event in stream if event.type == "response.function_call_arguments.delta")
                return stream.get_final_response()

        deltas, tools = [], [{"type": "function", **TOOL["function"], "strict": False}, {"type": "web_search"}]
        for ask in (self.client.responses.create, streamed):
            reasoning, call = ask(model="caller", input=QUESTION, tools=tools).output
            self.assertEqual((reasoning.content[0].text, call.name, json.loads(call.arguments)), ("Look it up.", "weather", {"city": "Oslo"}))
            result = {"type": "function_call_output", "call_id": call.call_id, "output": "Clear"}
            second = ask(model="caller", input=[*QUESTION, reasoning, call, result], tools=tools)
            self.assertEqual((second.output_text, second.status), ("Sunny there.", "completed"))
        self.assertEqual(deltas, ['{"city":"Os', 'lo"}'])
        parsed = self.client.responses.parse(model="talker", input=QUESTION, text_format=Verdict, max_output_tokens=200)
        self.assertIsInstance(parsed.output_parsed, Verdict)

    def test_embeddings(self):
        # Its default is base64, which its own types do not allow before it has decoded it.
        with openai.OpenAI(base_url=f"{URL}/v1", api_key="unused") as lenient:
            packed = lenient.embeddings.create(model="talker", input="One").data[0].embedding
        plain = self.client.embeddings.create(model="talker", input="One", encoding_format="float").data[0].embedding
        self.assertLess(math.dist(packed, plain), 1e-6)

    def test_errors(self):
        with self.assertRaises(openai.NotFoundError):
            self.client.chat.completions.create(model="absent", messages=QUESTION)
        with self.assertRaisesRegex(openai.BadRequestError, "too long: 9000 tokens > 8192 maximum") as raised:
            self.client.completions.create(model="talker", prompt=[5] * 9000, stream=True)
        self.assertEqual(raised.exception.code, "context_length_exceeded")


class AnthropicPackage(unittest.TestCase):
    def setUp(self):
        client = anthropic.Anthropic(base_url=URL, api_key="unused", max_retries=0, _strict_response_validation=True)
        self.client = self.enterContext(client)

    def test_a_tool_exchange_whole_and_streamed(self):
        def streamed(**asked):
            with self.client.messages.stream(**asked) as stream:
                deltas.extend(event.partial_json for event in stream if event.type == "input_json")
                return stream.get_final_message()

        deltas = []
        asked = {"model": "caller", "tools": [{"name": "weather", "input_schema": {"type": "object"}}], "thinking": {"type": "adaptive"}}
        for ask in (self.client.messages.create, streamed):
            first = ask(messages=QUESTION, max_tokens=99, **asked)
            thought, call = first.content
            self.assertEqual((thought.thinking, call.name, call.input), ("Look it up.", "weather", {"city": "Oslo"}))
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "Clear"}
            turns = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
            second = ask(messages=turns, max_tokens=99, **asked)
            self.assertEqual((first.stop_reason, second.stop_reason, second.content[0].text), ("tool_use", "end_turn", "Sunny there."))
            counted = self.client.messages.count_tokens(messages=turns, **asked)
            self.assertEqual(counted.input_tokens, second.usage.input_tokens + second.usage.cache_read_input_tokens)
        self.assertEqual(deltas, ['{"city":"Os', 'lo"}'])

    def test_its_tool_runner(self):
        @anthropic.beta_tool
        def weather(city: str) -> str:
            """Tells the weather."""
            cities.append(city)
            return "Clear"

        cities = []
        runner = self.client.beta.messages.tool_runner(model="caller", max_tokens=99, messages=QUESTION, tools=[weather])
        self.assertEqual((runner.until_done().content[0].text, cities), ("Sunny there.", ["Oslo"]))

    def test_parse(self):
        answer = self.client.messages.parse(model="talker", messages=QUESTION, output_format=Verdict, max_tokens=200)
        self.assertIsInstance(answer.parsed_output, Verdict)

    def test_errors(self):
        with self.assertRaises(anthropic.NotFoundError):
            self.client.messages.create(model="absent", messages=QUESTION, max_tokens=1)
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long"):
            self.client.messages.create(model="talker", messages=[{"role": "user", "content": "x" * 9000}], max_tokens=1, stream=True)


if __name__ == "__main__":
    unittest.main(warnings="ignore")
