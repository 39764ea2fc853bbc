"""`examples/web` and every kernel's WGSL, in headless Chromium on SwiftShader. `tests/browser` builds and runs this."""

import functools
import http.server
import os
import shutil
import tempfile
import threading
import unittest
from pathlib import Path

import scripted_model
from playwright.sync_api import Browser, BrowserType, Page, expect, sync_playwright

PAGE = Path(__file__).parent.parent / "examples" / "web"
WITH_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
PIECES = ["<think>", "Easy.", "</think>", "Air", " scatters", " <b>short</b>", " waves", " — 空", " ☀️"]
ANSWER = "".join(PIECES[3:])
# SwiftShader compiles each kernel as it first runs.
PATIENCE_MS = 600_000

CHECK_WGSL = """async (sources) => {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice();
  const messages = async (code) => (await device.createShaderModule({ code }).getCompilationInfo()).messages
    .map(({ lineNum, message }) => `${code.split("\\n")[0]}, line ${lineNum}: ${message}`);
  return (await Promise.all(sources.map(messages))).flat();
}"""
MODULE_BYTES = "async () => (await (await import('./pkg/onecopy_web.js')).default()).memory.buffer.byteLength"


class Files(http.server.SimpleHTTPRequestHandler):
    """Serves a folder. With `?cut`, the connection breaks halfway through the file."""

    def copyfile(self, source, destination):
        if self.path.endswith("?cut"):
            whole = source.read()
            destination.write(whole[: len(whole) // 2])
        else:
            super().copyfile(source, destination)

    def log_message(self, *arguments):
        pass


class InChromium(unittest.TestCase):
    address: str
    chromium: BrowserType

    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        for name in ("index.html", "pkg"):
            (cls.folder / name).symlink_to(PAGE / name)
        cls.model = cls.folder / "scripted.gguf"
        scripted_model.write(cls.model, TEMPLATE, {"]": PIECES})
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=cls.folder))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cls.addClassCleanup(server.server_close)
        cls.addClassCleanup(server.shutdown)
        cls.address = f"http://127.0.0.1:{server.server_port}/"
        cls.chromium = cls.enterClassContext(sync_playwright()).chromium
        expect.set_options(timeout=PATIENCE_MS)

    def launch(self, flags: list[str]) -> Browser:
        program = shutil.which("chromium")
        self.assertIsNotNone(program, "chromium is not installed")
        return self.enterContext(self.chromium.launch(executable_path=program, args=flags))

    def open(self, flags: list[str] = WITH_WEBGPU, before: str = "") -> Page:
        """Opens the page. The test fails if anything is thrown there, or WebGPU complains."""
        page, complaints = self.launch(flags).new_page(), list[str]()
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("console", lambda message: complaints.append(message.text) if "Invalid" in message.text else None)
        self.addCleanup(lambda: self.assertEqual(complaints, []))
        page.add_init_script(before)
        page.goto(self.address)
        expect(page.locator("#state")).not_to_contain_text("Opening the GPU")
        return page

    def load(self, page: Page, source: Path | str) -> str:
        """Loads a file from the disk or from an address, and returns the problem that is shown, if any."""
        if isinstance(source, Path):
            page.set_input_files("#file", source)
        else:
            page.fill("#address", source)
            page.press("#address", "Enter")
        expect(page.locator("#file")).to_be_enabled()
        return page.inner_text("#problem")

    def ask(self, page: Page, question: str, limit: int = 100) -> str:
        page.fill("#temperature", "0")
        page.fill("#limit", str(limit))
        page.fill("#question", question)
        page.click("#send")
        expect(page.locator("#send")).to_be_enabled()
        return page.inner_text("#problem") or page.locator(".answer").last.inner_text()

    def test_every_kernel_passes_the_browsers_checks(self):
        sources = [path.read_text() for path in Path(os.environ["ONECOPY_TEST_SAVE_WGSL"]).glob("*.wgsl")]
        self.assertGreater(len(sources), 400)
        page = self.open()
        self.assertEqual(page.evaluate(CHECK_WGSL, sources)[:10], [])
        # naga lets this barrier pass, which not all lanes reach.
        divergent = "@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) lane: u32) { if lane == 0 { workgroupBarrier(); } }"
        self.assertIn("uniform control flow", page.evaluate(CHECK_WGSL, [divergent])[0])

    def test_a_model_from_the_disk_or_an_address_answers(self):
        page = self.open()
        for source in (self.model, self.address + self.model.name):
            self.assertEqual(self.load(page, source), "")
            self.assertEqual(self.ask(page, "<i>Why</i> is the sky blue?"), ANSWER)
            self.assertEqual(page.locator("#log p").all_inner_texts(), ["<i>Why</i> is the sky blue?", "Easy.", ANSWER])
        # This outgrows the cache's first pages. The next does not fit the context, and leaves the chat usable.
        self.assertEqual(self.ask(page, "x" * 2500), ANSWER)
        self.assertIn("exceeds the available context", self.ask(page, "x" * scripted_model.CONTEXT))
        self.assertEqual(self.ask(page, "And?"), ANSWER)

    def test_a_bad_file_gets_a_clear_message(self):
        whole, page = self.model.read_bytes(), self.open()
        for content, expected in [
            (b"", "the file is empty"),
            (b"<!doctype html><title>Sign in</title>", "not a GGUF file"),
            (whole[:100], "truncated inside its header"),
            (whole[:-1000], f"it has {len(whole) - 1000} of {len(whole)} bytes"),
            (whole.replace(b"llama", b"alien"), "alien"),
        ]:
            (self.folder / "bad.gguf").write_bytes(content)
            self.assertIn(expected, self.load(page, self.folder / "bad.gguf"))
            expect(page.locator("#send")).to_be_disabled()
        self.assertIn("answered 404", self.load(page, self.address + "absent.gguf"))
        self.assertIn("broke off", self.load(page, f"{self.address}{self.model.name}?cut"))
        self.assertEqual(self.load(page, self.model), "")

    def test_a_lost_device_gets_a_clear_message(self):
        keep = "const open = GPUAdapter.prototype.requestDevice; GPUAdapter.prototype.requestDevice = async function (wishes) { return window.kept = await open.call(this, wishes); };"
        page = self.open(before=keep)
        self.assertEqual(self.load(page, self.model), "")
        page.evaluate("kept.destroy()")
        self.assertIn("was lost", self.ask(page, "Hello"))
        self.assertIn("was lost", self.load(page, self.model))

    def test_a_browser_without_webgpu_gets_a_clear_message(self):
        for flags, before, expected in [
            ([], "delete Navigator.prototype.gpu", "has no WebGPU"),
            (["--disable-gpu", "--disable-software-rasterizer"], "", "offers no GPU"),
        ]:
            page = self.open(flags, before)
            self.assertIn(expected, page.inner_text("#problem"))
            expect(page.locator("#file")).to_be_disabled()

    @unittest.skipUnless("ONECOPY_TEST_TRAINED" in os.environ, "the trained model was not given")
    def test_the_trained_model_says_what_it_says_in_llama_cpp(self):
        model, page = Path(os.environ["ONECOPY_TEST_TRAINED"]), self.open()
        page.evaluate("() => { window.shares = new Set(); setInterval(() => shares.add(progress.value), 20); }")
        self.assertEqual(self.load(page, model), "")
        self.assertGreater(page.evaluate("shares.size"), 10)
        # From `llama-completion --temp 0 -n 16` on the same file.
        expected = "The sky is blue because of a process called Rayleigh scattering. This is the"
        self.assertEqual(self.ask(page, "Why is the sky blue?", limit=16), expected)
        # A module's memory never shrinks, so this is its peak.
        self.assertLess(page.evaluate(MODULE_BYTES), model.stat().st_size / 4)


if __name__ == "__main__":
    unittest.main()
