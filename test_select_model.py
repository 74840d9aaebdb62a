"""Tests of select_model.py. They run the real program against a fake Ollama on loopback.

They assert exit codes, decision.json and the requests that the server received. Wording is pinned
once, in `GoldenOutputTest`; elsewhere a message is checked only for the location, value or flag
that it names. The environment variable SEQUENCES sets the number of sequences that
`StatefulPropertyTest` runs (default: 20).
"""

import ast
import atexit
import base64
import contextlib
import csv
import datetime
import doctest
import errno
import functools
import hashlib
import io
import itertools
import json
import math
import os
import py_compile
import random
import re
import shlex
import shutil
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
import unittest
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import select_model as sm

REPOSITORY = Path(__file__).resolve().parent
LABELS = ["bug", "question", "feature"]
TIE_BREAKS = ["smaller download", "faster", "more accurate", "less memory"]
APACHE_HEADER = (
    "\n      Apache License\n  Version 2.0, January 2004\n  http://www.apache.org/licenses/"
)
APACHE_FULL_TEXT = (
    APACHE_HEADER
    + "\nThe terms. " * 999
    + "\nEND OF TERMS AND CONDITIONS\n\nAPPENDIX: How to apply it."
    "\nCopyright 2026 Someone\nSee the License for the\nlimitations under the License.\n"
)
THINKING_CAPABILITIES = {"capabilities": ["completion", "thinking"]}
VISION_CAPABILITIES = {"capabilities": ["completion", "vision"]}
DECISION_CAPABILITIES = {"capabilities": ["decision"]}
MB = 10**6
posix_only = unittest.skipUnless(os.name == "posix", "needs POSIX signals, modes or terminals")


def load_tests(loader, tests, pattern):
    tests.addTests(doctest.DocTestSuite(sm))
    return tests


# ==== The fake Ollama =============================================================================
#
# To define a reply, put a handler under the case's input text in a model's `handlers`. A handler
# is a function of an `ApiCall`; the `make_*_handler` functions return the common ones.

LOAD = "<load>"
WARM_UP = sm.WARM_UP.report


def make_logprobs(text, probability):
    """Return logprobs in Ollama's format. The second token has `probability`, the others 1."""
    tokens = [token for token in (text[:1], text[1:4], text[4:]) if token]
    logprob_by_index = {min(1, len(tokens) - 1): math.log(probability)}
    return [
        {
            "token": token,
            "logprob": logprob_by_index.get(n, 0),
            "bytes": list(token.encode(errors="replace")),
        }
        for n, token in enumerate(tokens)
    ]


def make_reply_handler(text, ms=None, thinking="", confidence=1, **keys):
    """Return a handler that replies with `text`. `keys` override those of the response."""

    def handler(call):
        call.server.now += (call.model.ms if ms is None else ms) / 1000
        message = {"role": "assistant", "content": text, "thinking": thinking}
        answer = {"model": call.body["model"], "message": message, "done": True}
        answer |= {"done_reason": "stop", "total_duration": 349698251, "load_duration": 53351884}
        if call.body.get("logprobs") and call.server.supports_logprobs:
            answer["logprobs"] = make_logprobs(thinking, 0.01) + make_logprobs(text, confidence)
        call.send(answer | {"prompt_eval_count": 27, "eval_count": 2} | keys)

    return handler


def make_decision_handler(choices, ms=None, confidence=1):
    """Return a /v1/systemone handler. `choices` has an option or a boolean for each question."""

    def handler(call):
        call.server.now += (call.model.ms if ms is None else ms) / 1000
        answers = {}
        for name, question in call.body["questions"].items():
            choice = choices.get(name, False)
            if question["type"] == "noul":
                answers[name] = {"type": "noul", "noul": confidence if choice else 1 - confidence}
                continue
            options = question["criteria"]
            if choice not in options:  # any other reply stands for an incorrect one
                choice = next(option for option in options if not call.text.startswith(option))
            probabilities = dict.fromkeys(options, (1 - confidence) / (len(options) - 1))
            answers[name] = {"type": "choice", "choice": choice, "confidence": 0.14}
            answers[name]["probabilities"] = probabilities | {choice: confidence}
        usage = {"input_tokens": 47, "output_tokens": 0}
        call.send({"model": call.body["model"], "answers": answers, "usage": usage})

    return handler


def make_label_handler(label, **keys):
    """Return a handler that replies with `label`, in the format that the request specifies."""

    def handler(call):
        if call.path == "/v1/systemone":
            make_decision_handler({"answer": label}, **keys)(call)
            return
        reply_by_type = {
            None: label,
            "string": json.dumps(label),
            "object": json.dumps({"answer": label}),
        }
        thinking = "Hmm." if call.body["think"] else ""
        make_reply_handler(
            reply_by_type[call.body.get("format", {}).get("type")], thinking=thinking, **keys
        )(call)

    return handler


def reply_correctly(call):
    """Reply with the expected label, which is the first word of the input text."""
    make_label_handler("".join(call.text.split()[:1]))(call)


def make_error_handler(status, text):
    return lambda call: call.send({"error": text}, status)


def make_delay_handler(seconds):
    """Return a handler that holds the slot for `seconds`, even if the client disconnects."""

    def handler(call):
        call.server.released.wait(seconds)
        reply_correctly(call)

    return handler


def make_side_effect_handler(change):
    """Return a handler that calls `change` and then replies correctly."""

    def handler(call):
        change()
        reply_correctly(call)

    return handler


def drop_connection(call):
    call.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    call.connection.close()
    call.close_connection = True


@dataclass
class Model:
    name: str
    size: int = 100 * MB
    handlers: dict = field(default_factory=dict)
    ms: float = 100  # latency: each reply advances the fake clock by this much
    memory: int = 500 * MB
    gpu_share: float = 0
    digest: str = ""
    show_overrides: dict = field(default_factory=dict)  # replaces keys of /api/show
    tags_overrides: dict = field(default_factory=dict)  # replaces keys of /api/tags
    other_runners: tuple = ()  # digests of additional, inactive rows in /api/tags
    loads_as: str = ""
    default_handler: object = reply_correctly

    def __post_init__(self):
        self.digest = self.digest or hashlib.sha256(self.name.encode()).hexdigest()

    @property
    def is_decision_model(self):
        return "decision" in (self.show_overrides.get("capabilities") or ())

    def make_tags_rows(self):
        row = {"name": self.name, "model": self.name, "size": self.size} | self.tags_overrides
        return [row | {"digest": digest} for digest in sorted([self.digest, *self.other_runners])]

    def make_show_response(self):
        info = {"general.architecture": "llama", "llama.context_length": 8192}
        info["llama.rope.scaling.original_context_length"] = 64
        metadata = {
            "modelfile": "FROM /home/someone/.ollama/blobs/sha256-1",
            "license": APACHE_HEADER,
        }
        if self.other_runners:
            digests = [row["digest"] for row in self.make_tags_rows()]
            metadata["manifests"] = [{"digest": d, "selected": d == self.digest} for d in digests]
        return metadata | {"model_info": info, "capabilities": ["completion"]} | self.show_overrides


def get_input_text(body):
    """Return the input text of the chat request `body`, without the prompt that `import` adds."""
    if "state" in body:
        return body["state"]
    if not body["messages"]:
        return LOAD
    text = body["messages"][-1]["content"]
    return text.removeprefix("Text: ").partition("\n\nWhich label")[0]


class ApiCall(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def parse_request(self):
        """Read the request line and headers. The inherited parser costs more than the reply."""
        self.command, self.path, self.request_version = self.raw_requestline.decode().split()
        self.headers = {}
        while line := self.rfile.readline().decode().strip():
            name, _, value = line.partition(":")
            self.headers[name.lower()] = value.strip()
        self.close_connection = self.headers.get("connection") == "close"
        return True

    def do_GET(self):
        length = int(self.headers.get("content-length", 0))
        self.body = json.loads(self.rfile.read(length)) if length else None
        self.server.log.append((self.path, self.body))
        if self.server.is_down:
            drop_connection(self)
        elif self.path in self.server.routes:
            self.server.routes[self.path](self)
        else:
            self.send("404 page not found", 404)

    do_POST = do_GET

    @property
    def model(self):
        name = self.body["model"].lower().removeprefix("library/")
        return self.server.models.get(name) or self.server.models.get(name + ":latest")

    @property
    def text(self):
        return get_input_text(self.body)

    @property
    def system(self):
        if "questions" in self.body:
            return self.body["questions"]["answer"]["instructions"]
        return self.body["messages"][0]["content"]

    def send(self, payload, status=200, headers=()):
        data = (payload if isinstance(payload, str) else json.dumps(payload)).encode()
        headers = {"Content-Type": "application/json", **dict(headers)}
        if self.path == "/api/show":
            headers["Transfer-Encoding"] = "chunked"
            data = b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)
        else:
            headers["Content-Length"] = len(data)
        lines = [f"HTTP/1.1 {status} {self.responses[status][0]}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self.wfile.write("\r\n".join([*lines, "", ""]).encode() + data)


class FakeOllama(ThreadingHTTPServer):
    """A fake server with one slot, like Ollama's default. Unloading is asynchronous."""

    def __init__(self, *models):
        super().__init__(("127.0.0.1", 0), ApiCall)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {model.name.lower(): model for model in models}
        self.version = "0.24.0"
        self.is_down = False
        self.supports_logprobs = True
        self.now = 0.0
        self.log = []  # (path, body)
        self.loads = []  # (name, the names that were resident)
        self.resident = {}
        self.unloading = {}  # by name, the number of /api/ps polls that will still list it
        self.polls_to_unload = 0
        self.slot = threading.Lock()
        self.released = threading.Event()
        self.routes = {
            "/api/version": lambda call: call.send({"version": self.version}),
            "/api/tags": self.handle_tags,
            "/api/show": lambda call: call.send(call.model.make_show_response()),
            "/api/ps": self.handle_ps,
            "/api/chat": self.handle_chat,
            "/v1/systemone": self.handle_systemone,
        }
        self.pool = ThreadPoolExecutor(max_workers=256)
        self.listener = threading.Thread(target=self.accept_connections, daemon=True)
        self.is_stopped = False
        self.listener.start()

    def accept_connections(self):
        """Serve until `stop`. Unlike `serve_forever`, it reuses threads and does not poll."""
        while True:
            connection, address = self.get_request()
            if self.is_stopped:
                connection.close()
                return
            self.pool.submit(self.process_request_thread, connection, address)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError | ValueError):  # the client disconnected
            super().handle_error(request, address)

    def stop(self):
        if self.is_stopped:
            return
        self.is_stopped = True
        self.released.set()
        with socket.create_connection(self.server_address):  # unblocks `accept_connections`
            self.listener.join()
        self.pool.shutdown(wait=False)
        self.server_close()

    def handle_tags(self, call):
        rows = [row for model in self.models.values() for row in model.make_tags_rows()]
        call.send({"models": rows})

    def handle_ps(self, call):
        for name in list(self.unloading):
            self.unloading[name] -= 1
            if self.unloading[name] < 0:
                del self.unloading[name], self.resident[name]
        rows = []
        for name, model in self.resident.items():
            row = {"name": name, "digest": Model(name).digest if model.loads_as else model.digest}
            row |= {"size": model.memory, "size_vram": int(model.memory * model.gpu_share)}
            year = 2000 if name in self.unloading else 2999
            rows.append(row | {"expires_at": f"{year}-01-02T12:53:00.003983159Z"})
        call.send({"models": rows})

    def load_model(self, model):
        name = model.loads_as or model.name
        if name not in self.resident:
            self.loads.append((model.name, sorted(self.resident)))
            self.resident[name] = model

    def handle_chat(self, call):
        model = call.model
        if model is None:
            make_error_handler(404, f"model '{call.body['model']}' not found")(call)
        elif call.text == LOAD and call.body["keep_alive"] == 0:
            if (name := model.loads_as or model.name) in self.resident:
                self.unloading.setdefault(name, self.polls_to_unload)
            make_reply_handler("", ms=0, done_reason="unload")(call)
        elif model.is_decision_model:
            make_error_handler(400, f'"{model.name}" does not support chat')(call)
        else:
            with self.slot:
                if call.text != LOAD or LOAD not in model.handlers:
                    self.load_model(model)
                confirm_load = make_reply_handler("", done_reason="load")
                default = confirm_load if call.text == LOAD else model.default_handler
                model.handlers.get(call.text, default)(call)

    def handle_systemone(self, call):
        model = call.model
        if model is None or not model.is_decision_model:
            make_error_handler(400, "model is not a llama.cpp decision model")(call)
            return
        with self.slot:
            self.load_model(model)
            for name, question in call.body["questions"].items():
                if (count := len(question.get("criteria", ()))) > 52:
                    text = f"too many options ({count}), this model supports at most 52"
                    make_error_handler(400, f"questions.{name}: {text}")(call)
                    return
            model.handlers.get(call.text, model.default_handler)(call)

    def install_models(self, *models):
        self.models |= {model.name.lower(): model for model in models}

    def uninstall_models(self, *models):
        for model in models:
            del self.models[model.name]

    def clear_log(self):
        self.log.clear()
        self.loads.clear()

    def get_model_requests(self, name=None):
        bodies = [body for path, body in self.log if path in ("/api/chat", "/v1/systemone")]
        return [body for body in bodies if name in (None, body["model"])]

    def get_requested_texts(self, name=None):
        """Return the input texts requested from model `name`, in order, without warm-ups."""
        bodies = [
            b for b in self.get_model_requests(name) if get_input_text(b) not in (LOAD, WARM_UP)
        ]
        return [
            get_input_text(b) for b in bodies if "state" in b or b["options"]["num_predict"] > 2
        ]

    def find_request(self, text, name=None):
        return next(body for body in self.get_model_requests(name) if get_input_text(body) == text)

    def get_loaded_names(self):
        return [name for name, _ in self.loads]


# ==== Fixtures and base classes ===================================================================


def make_cases(count, kind="dev"):
    """Return `count` cases that cycle through LABELS: "bug dev 0", "question dev 1", and so on."""
    labels = [LABELS[n % 3] for n in range(count)]
    return [
        {"id": f"{kind[0]}{n}", "report": f"{label} {kind} {n}", "expected": label}
        for n, label in enumerate(labels)
    ]


DEV_TEXTS = [case["report"] for case in make_cases(9)]
HELD_OUT_TEXTS = [case["report"] for case in make_cases(3, "held")]


def make_incorrect_handlers(*numbers):
    """Return handlers that reply incorrectly to the development cases with these `numbers`."""
    return {f"{LABELS[n % 3]} dev {n}": make_label_handler(LABELS[(n + 1) % 3]) for n in numbers}


def copy_directory(source, target):
    """Copy `source` to `target` without metadata, which Wine 8 cannot copy."""
    return shutil.copytree(source, target, copy_function=shutil.copy)


def make_png(red):
    """Return a one-pixel PNG file whose red channel is `red`."""

    def make_chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = make_chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0))
    pixels = make_chunk(b"IDAT", zlib.compress(bytes([0, red, 0, 0])))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + make_chunk(b"IEND", b"")


WEBP = base64.b64decode("UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA==")


@functools.cache
def compile_module():
    """Return a directory with the module's bytecode, so that no subprocess compiles it again."""
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    py_compile.compile(
        REPOSITORY / "select_model.py", Path(directory, "select_model.pyc"), doraise=True
    )
    return directory


def read_files(directory):
    """Return the content of each file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def start_server(test, *models):
    """Return a running FakeOllama with `models` installed, which stops when `test` ends."""
    server = FakeOllama(*models)
    test.addCleanup(server.stop)
    return server


class CliResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def text(self):
        return " ".join((self.out + self.err).split())


class CliTestCase(unittest.TestCase):
    """Runs the program in-process, in an empty directory, against a fake server."""

    maxDiff = None

    def setUp(self):
        self.directory = self.make_directory()
        self.server = start_server(self)
        self.machine = sm.detect_machine()
        self.timeouts = sm.Timeouts()
        self.enterContext(mock.patch.dict(os.environ, OLLAMA_HOST=self.server.url, COLUMNS="100"))
        self.enterContext(mock.patch("os.fsync"))

    def make_directory(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory()))

    def read_json(self, name):
        return json.loads((self.directory / name).read_bytes())

    def write_json(self, name, content):
        (self.directory / name).write_text(json.dumps(content), "utf-8")

    def pin_models(self, *models, **keys):
        entries = [{"tag": model.name, "digest": model.digest, **keys} for model in models]
        self.write_json(sm.CANDIDATES, {"candidates": entries})

    def set_candidates(self, *models):
        """Install `models` and make them the only candidates."""
        self.server.install_models(*models)
        self.pin_models(*models)

    def write_cases(self, development, held_out=()):
        self.write_json(sm.DEVELOPMENT, {"cases": development})
        self.write_json(sm.HELD_OUT, {"cases": list(held_out)})

    def update_requirements(self, **keys):
        """Merge `keys` into requirements.json. A value of None removes its key."""
        merged = self.read_json(sm.REQUIREMENTS) | keys
        self.write_json(sm.REQUIREMENTS, {name: v for name, v in merged.items() if v is not None})

    def read_clock(self):
        return self.server.now

    def run_cli(self, *arguments):
        out = io.StringIO()
        err = io.StringIO()
        host = sm.Host(self.read_clock, lambda: self.machine, self.timeouts)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = sm.main(["--dir", str(self.directory), *map(str, arguments)], host)
        return CliResult(code, out.getvalue(), err.getvalue())

    def run_record(self, *arguments):
        """Clear the server's request log, then run `record` with `arguments`."""
        self.server.clear_log()
        return self.run_cli("record", *arguments)

    @property
    def decision(self):
        return self.read_json(sm.DECISION)

    @property
    def notes(self):
        return " ".join(self.decision["notes"])

    def get_entry(self, tag, variant=None):
        entries = self.decision["candidates"]
        return next(e for e in entries if (e["tag"], e["variant"]) == (tag, variant))

    def get_check(self, tag, requirement):
        return next(c for c in self.get_entry(tag)["checks"] if c["requirement"] == requirement)

    def read_observations(self, kind):
        return [o for o in self.read_json(sm.RUN_LOG)["observations"] if o["kind"] == kind]

    def assert_chosen(self, result, tag, variant=None):
        self.assertEqual(result.code, 0, result.text)
        self.assertEqual((self.decision["chosen"], self.decision["variant"]), (tag, variant))

    def assert_unconfirmed(self, result, tag, status):
        self.assertEqual((result.code, self.decision["chosen"]), (4, tag), result.text)
        self.assertEqual(self.decision["held_out_status"], status)
        self.assertEqual(bool(self.decision["held_out_contradicts"]), status == "contradicted")
        self.assertNotIn("Use", self.decision["summary"])

    def assert_contradicted(self, result, tag):
        self.assert_unconfirmed(result, tag, "contradicted")

    def assert_none_qualifies(self, result):
        self.assertEqual((result.code, self.decision["outcome"]), (2, "none"), result.text)

    def assert_undecided(self, result):
        self.assertEqual((result.code, self.decision["outcome"]), (3, "undecided"), result.text)

    def assert_output(self, result, code, *names):
        """Assert the exit `code`, and that the output contains each of `names`."""
        self.assertEqual(result.code, code, result.text)
        for name in names:
            self.assertIn(name, result.text)

    def assert_counts(self, tag, pass_count, fail_count, incomplete_count):
        expected = {"pass": pass_count, "fail": fail_count, "incomplete": incomplete_count}
        self.assertEqual(self.get_entry(tag)["development"], expected)


class TwoModelTestCase(CliTestCase):
    """Nine development cases, all required; three held-out cases; two always-correct models."""

    def setUp(self):
        super().setUp()
        self.small = Model("small:1b")
        self.big = Model("big:4b", 400 * MB)
        self.set_candidates(self.big, self.small)
        self.write_cases(make_cases(9), make_cases(3, "held"))
        requirements = {
            "labels": LABELS,
            "system_prompt": "Label it.",
            "development_passes_required": 9,
        }
        self.write_json(sm.REQUIREMENTS, requirements)

    def delete_run_log(self):
        (self.directory / sm.RUN_LOG).unlink(missing_ok=True)

    def assert_rejected(self, *names):
        self.assert_output(self.run_record(), 1, *names)
        self.assertEqual(self.server.log, [])


class SubprocessMixin:
    """Runs the program in a subprocess, with the real clock."""

    def start_process(self, *arguments, env=(), **settings):
        """Start the program with `arguments` and return its Popen. -S reduces startup time."""
        command = [sys.executable, "-S", "-m", "select_model", *arguments]
        command += ["--dir", str(self.directory)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | settings
        process = subprocess.Popen(
            command, cwd=compile_module(), env=os.environ | dict(env), **pipes
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def run_process(self, *arguments):
        process = self.start_process(*arguments, text=True)
        out, err = process.communicate()
        return CliResult(process.returncode, out, err)


class InterruptMixin:
    """Raises KeyboardInterrupt when the program has read the clock `ticks_to_interrupt` times."""

    ticks_to_interrupt = -1

    def read_clock(self):
        self.ticks_to_interrupt -= 1
        if self.ticks_to_interrupt == 0:
            raise KeyboardInterrupt
        return self.server.now

    def interrupt_request(self, call):
        """A handler that simulates Ctrl-C while its request is in flight."""
        self.ticks_to_interrupt = 1
        reply_correctly(call)


class OutcomeMixin:
    """Reads the result of each case from the CSV output of a TwoModelTestCase."""

    def record_outcomes(self, *handlers):
        """Record with `handlers` on the first cases, and return each case's (status, reason)."""
        self.small.handlers = dict(zip(DEV_TEXTS, handlers, strict=False))
        rows = list(csv.DictReader(io.StringIO(self.run_record("--format", "csv").out)))
        actual = []
        for row in rows[: len(handlers)]:
            status, *reason = row["small:1b outcome"].split(": ")
            actual.append((status, sm.Reason(reason[0]).name if reason else "CORRECT"))
        return actual


# ==== Statistics and the rule =====================================================================


class StatisticsTest(unittest.TestCase):
    def test_wilson_interval_published_values(self):
        self.assertEqual([round(b, 3) for b in sm.compute_wilson_interval(18, 20)], [0.699, 0.972])
        self.assertEqual([round(b, 3) for b in sm.compute_wilson_interval(24, 24)], [0.862, 1])
        self.assertEqual([round(b, 3) for b in sm.compute_wilson_interval(0, 10)], [0, 0.278])

    def test_required_passes_match_interval(self):
        for cases, target in itertools.product((7, 34, 35, 131), (0.3, 0.56, 0.9)):
            with self.subTest(cases=cases, target=target):
                sufficient_counts = [
                    n for n in range(cases + 1) if sm.compute_wilson_interval(n, cases)[0] >= target
                ]
                self.assertEqual(
                    sm.count_hits_for_lower_bound(sm.to_fraction(target), cases),
                    min(sufficient_counts, default=cases + 1),
                )

    def test_mcnemar_exact_p_values(self):
        actual = [
            sm.compute_mcnemar_p_value(*pair)
            for pair in ((3, 1), (1, 3), (0, 0), (5, 5), (0, 5), (2, 10))
        ]
        self.assertEqual(actual, [0.625, 0.625, 1, 1, 0.0625, 158 / 4096])

    def test_binomial_tail_equals_sum(self):
        for count, rate in itertools.product(range(13), (0, 0.1, 0.3, 0.5)):
            with self.subTest(count=count, rate=rate):
                terms = [math.comb(12, n) * rate**n * (1 - rate) ** (12 - n) for n in range(count)]
                actual = sm.compute_binomial_cdf(count - 1, 12, sm.to_fraction(rate))
                self.assertAlmostEqual(actual, sum(terms))

    def test_printed_accuracy_matches_verdict(self):
        for cases, target in itertools.product((*range(30, 45), 101, 1200), (0.6, 0.875, 0.9)):
            with self.subTest(cases=cases, target=target):
                needed = sm.count_hits_for_lower_bound(sm.to_fraction(target), cases)
                for passes in range(cases + 1):
                    figures = re.findall(
                        r"[\d.]+", sm.format_accuracy(passes, cases, sm.to_fraction(target))
                    )
                    value, low, high = map(float, figures)
                    self.assertEqual(low >= target * 100, passes >= needed)
                    self.assertEqual([value == 100, high == 100], [passes == cases] * 2)
                    self.assertTrue(low <= value <= high)
                    self.assertEqual(value >= target * 100, passes / cases >= target)


def compute_reference_choice(requirements, rows):
    """Return the name that the README's rule chooses among `rows`, or None.

    Each row is (name, size, memory, [(passed, ms)]). `passed` is None for an abstention.
    """
    eligible = []
    for name, size, memory, results in rows:
        answers = [passed for passed, _ in results if passed is not None]
        bugs = [passed for passed, _ in results[::3] if passed is not None]
        minimum_recall = (requirements["label_accuracy_floor"] or {"bug": 0})["bug"]
        median = statistics.median(ms for _, ms in results)
        required_accuracy = requirements["development_passes_required"]
        if requirements.get("accuracy_target"):
            is_accurate = (
                answers
                and sm.compute_wilson_interval(sum(answers), len(answers))[0]
                >= requirements["accuracy_target"]
            )
        elif isinstance(required_accuracy, str):
            is_accurate = 100 * sum(answers) >= int(required_accuracy[:-1]) * len(answers)
        else:
            is_accurate = sum(answers) >= required_accuracy
        primary_key = dict(zip(TIE_BREAKS, (size, median, -sum(answers), memory), strict=True))
        if (
            is_accurate
            and sum(bugs) >= minimum_recall * len(bugs)
            and (any(bugs) or not minimum_recall)
            and len(answers) >= requirements.get("answered_share_floor", 0) * len(results)
            and median <= (requirements["median_reply_ms_limit"] or 1e9)
            and memory <= (requirements["memory_mb_limit"] or 1e9) * MB
        ):
            eligible.append((primary_key[requirements["tie_break"]], -sum(answers), size, name))
    return min(eligible)[-1] if eligible else None


def make_random_criteria(rng, cases):
    return {
        "development_passes_required": rng.randint(cases // 2 + 1, cases),
        "label_accuracy_floor": rng.choice((None, None, {"bug": 0.6}, {"bug": 1})),
        "median_reply_ms_limit": rng.choice((None, None, 150, 200, 250)),
        "memory_mb_limit": rng.choice((None, None, 200)),
        "tie_break": rng.choice(TIE_BREAKS),
    }


def make_random_abstention(rng):
    """Return abstention keys that override `make_random_criteria`, or {} half of the time."""
    required_accuracy = rng.choice(("60%", "75%", "100%", None))
    keys = {
        "development_passes_required": required_accuracy,
        "accuracy_target": None if required_accuracy else 0.34,
    }
    keys |= {"min_confidence": 0.9, "answered_share_floor": rng.choice((0.25, 0.5, 0.75, 1))}
    return rng.choice(({}, keys))


class SelectionRuleTest(TwoModelTestCase):
    def test_tie_break_options(self):
        models = [
            Model("a:size", 1, make_incorrect_handlers(0), ms=300, memory=30),
            Model("b:speed", 2, make_incorrect_handlers(0), ms=100, memory=30),
            Model("c:right", 3, ms=300, memory=30),
            Model("d:memory", 4, make_incorrect_handlers(0), ms=300, memory=10),
        ]
        self.set_candidates(*models)
        self.update_requirements(development_passes_required=8)
        self.assert_chosen(self.run_record(), "a:size")
        for name, model in zip(TIE_BREAKS, models, strict=True):
            with self.subTest(name=name):
                self.update_requirements(tie_break=name)
                self.assert_chosen(self.run_cli(), model.name)

    def test_tie_break_fallback_order(self):
        self.set_candidates(
            Model("a:1", 1, make_incorrect_handlers(0)),
            Model("b:1", 3),
            Model("d:1", 2),
            Model("c:1", 2),
        )
        self.update_requirements(development_passes_required=8, tie_break="faster")
        self.assert_chosen(self.run_record(), "c:1")

    def test_required_accuracy_is_exact(self):
        self.small.handlers = make_incorrect_handlers(0, 1, 2)
        for cases, required_accuracy, chosen in (
            (30, "90%", "small"),
            (29, "90%", "big"),
            (30, "90.01%", "big"),
        ):
            with self.subTest(cases=cases, required_accuracy=required_accuracy):
                self.write_cases(make_cases(cases))
                self.update_requirements(development_passes_required=required_accuracy)
                self.assert_chosen(self.run_record(), getattr(self, chosen).name)

    def test_limit_boundary(self):
        self.small.ms = 100.1
        self.small.memory = 500_100_000
        self.run_record()
        for name, value in ("median_reply_ms_limit", 100), ("memory_mb_limit", 500):
            with self.subTest(name=name):
                self.update_requirements(**{name: value + 0.1})
                self.assert_chosen(self.run_cli(), "small:1b")
                self.update_requirements(**{name: value})
                result = self.run_cli()
                self.assert_chosen(result, "big:4b")
                self.assertRegex(result.out, "small:1b +101 ms +101 ms +501 MB")
                self.update_requirements(**{name: None})

    def test_reply_exactly_at_timeout(self):
        self.small.handlers = {DEV_TEXTS[0]: make_reply_handler("bug", ms=5000)}
        self.run_record()
        for timeout_ms, tag, incomplete_count in (5000, "small:1b", 0), (4999, "big:4b", 1):
            with self.subTest(timeout_ms=timeout_ms):
                self.update_requirements(reply_ceiling_ms=timeout_ms)
                self.assert_chosen(self.run_cli(), tag)
                self.assert_counts("small:1b", 9 - incomplete_count, 0, incomplete_count)

    def test_failed_request_counts_as_timeout(self):
        too_long = make_error_handler(400, "the input length exceeds the context length")
        self.small.handlers = dict.fromkeys(DEV_TEXTS[:5], too_long)
        self.run_record()
        self.assertEqual(self.get_entry("small:1b")["median_reply_ms"], 60_000)

    def test_irrelevant_pending_case(self):
        self.big.handlers = {DEV_TEXTS[0]: make_error_handler(500, "oops")}
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(
            [self.get_entry("big:4b")[k] for k in ("eligible", "accuracy")], [None, None]
        )

    def test_held_out_does_not_affect_choice(self):
        self.update_requirements(median_reply_ms_limit=500, label_accuracy_floor={"bug": 1})
        self.run_record()
        before = [entry["checks"] for entry in self.decision["candidates"]]
        self.small.handlers = dict.fromkeys(
            HELD_OUT_TEXTS, make_reply_handler("nonsense", ms=50_000)
        )
        for flags, code in (["--again"], 4), (["--again", "--limit", "9"], 4):
            with self.subTest(flags=flags):
                self.delete_run_log()
                self.assertEqual(
                    (self.run_record(*flags).code, self.decision["chosen"]), (code, "small:1b")
                )
                self.assertEqual([entry["checks"] for entry in self.decision["candidates"]], before)

    def test_possible_choices_match_enumeration(self):
        rng = random.Random(1)
        cases = [sm.Case(**case, labels=[case["expected"]]) for case in make_cases(4)]
        seen = set()
        for _ in range(400):
            criteria = (
                make_random_criteria(rng, 4)
                | make_random_abstention(rng)
                | {"reply_ceiling_ms": 400}
            )
            requirements = sm.parse_requirements({"system_prompt": "", "labels": LABELS} | criteria)
            rule = sm.Rule(requirements, cases)
            pending_cases = rng.sample(list(itertools.product("abc", range(4))), rng.randint(0, 2))
            accumulators = []
            completions = []
            for tag in "abc":
                threshold = rng.choice((requirements.base.min_confidence,) * 2 + (0,))
                possible_results = (True, False, None) if threshold else (True, False)
                memories = [rng.choice((100, 200, 300)) * MB]
                model_run = sm.ModelRun(tag, "", "", 1, memory_bytes=memories[0])
                size = rng.randint(1, 2)
                accumulator = sm.MetricsAccumulator(
                    sm.Configuration(tag, ""), cases, size, 400_000, bool(threshold)
                )
                accumulator.add_run(model_run)
                options = []
                for number, case in enumerate(cases):
                    passed = True if rng.random() < 0.6 else rng.choice(possible_results)
                    ms = rng.choice((100, 200, 300))
                    status = "pass" if passed else "fail"
                    options.append([(passed, ms)])
                    if (tag, number) in pending_cases:
                        status = "open"
                        options[-1] = itertools.product(possible_results, (0, 200, 400))
                        memories = [memories[0], 400 * MB, 500 * MB]
                    confidence = 0.5 if passed is None else 0.9
                    result = sm.CaseResult(
                        sm.Status(status),
                        sm.Reason.INCORRECT,
                        latency_us=ms * 1000,
                        confidence=confidence,
                        case=case,
                    )
                    accumulator.add_result(sm.apply_threshold(result, threshold))
                accumulators.append(accumulator)
                combinations = itertools.product(memories, itertools.product(*options))
                completions.append([(tag, size, *ending) for ending in combinations])
            expected = {
                compute_reference_choice(criteria, rows) for rows in itertools.product(*completions)
            }
            actual = {choice and choice.tag for choice in rule.list_possible_choices(accumulators)}
            self.assertEqual(actual, expected)
            seen.add((len(expected), "min_confidence" in criteria))
        self.assertLessEqual(set(itertools.product((1, 2, 3), (False, True))), seen)

    def test_possible_choices_with_label_lists(self):
        """Every case has the common label a. Four each have one of the rare labels b and c."""
        rng = random.Random(2)
        document = {"system_prompt": "", "fields": {"tags": {"list": True, "labels": list("abc")}}}
        document |= {"development_passes_required": "30%", "label_accuracy_floor": 0.25}
        document |= {"min_confidence": 0.9, "answered_share_floor": 0.5}
        requirements = sm.parse_requirements(document)
        answers = [["a", "b"]] * 4 + [["a", "c"]] * 4 + [["a"]] * 2
        cases = [requirements.schema.attach_answer(sm.Case(""), {"tags": tags}) for tags in answers]
        rule = sm.Rule(requirements, cases)
        predictions = [None, [], ["a"], ["b"], ["c"], ["a", "b"], ["a", "c"]]  # None abstains

        def is_eligible(predicted):
            pairs = [(a, p) for a, p in zip(answers, predicted, strict=True) if p is not None]
            hits = {k: [k in p for a, p in pairs if k in a] for k in "abc"}
            return (
                len(pairs) >= 5
                and 10 * sum(a == p for a, p in pairs) >= 3 * len(pairs)
                and all(4 * sum(h) >= len(h) for h in (hits["a"], hits["b"] + hits["c"]))
                and all(map(any, hits.values()))
            )

        seen = set()
        for _ in range(150):
            accumulator = sm.MetricsAccumulator(sm.Configuration("m", ""), cases, 1, 1, True)
            options = [[rng.choice([*predictions, tags, tags, tags])] for tags in answers]
            for index in rng.sample(range(10), rng.randint(0, 2)):
                options[index] = predictions
            for case, (tags, *others) in zip(cases, options, strict=True):
                if not others:
                    reply = json.dumps({"tags": tags})
                    result = sm.grade_answer(requirements.base, reply, case.expected)
                    accumulator.add_result(result._replace(case=case, abstained=tags is None))
            expected = set(map(is_eligible, itertools.product(*options)))
            self.assertEqual(set(map(bool, rule.list_possible_choices([accumulator]))), expected)
            seen.add(frozenset(expected))
        self.assertEqual(len(seen), 3)

    def test_published_run_decision(self):
        def get_label_index(case):
            return LABELS.index(case["expected"])

        development = sorted(make_cases(9), key=get_label_index)
        held_out = sorted(make_cases(6, "held"), key=get_label_index)
        predictions = ["bug"] * 7 + ["feature", "yes"] + ["bug"] * 4 + ["feature"] * 2
        fast = [220.5, 220.8, 211.6, 207.9, 213.5, 214.7, 216.7, 208.8, 215.4] + [1] * 6
        slow = [383.2, 364.2, 354.8, 359.2, 356.1, 363.6, 367.1, 366.0, 361.2] + [1] * 6
        qwen = Model("qwen3.5:0.8b", 1322069277, memory=1500 * MB, gpu_share=0.5)
        gemma = Model("gemma4:e2b", 4587156505)
        for case, *row in zip(development + held_out, predictions, fast, slow, strict=True):
            qwen.handlers[case["report"]] = make_reply_handler(row[0], ms=row[1])
            gemma.handlers[case["report"]] = make_reply_handler(case["expected"], ms=row[2])
        self.set_candidates(qwen, gemma)
        self.write_cases(development, held_out)
        self.update_requirements(median_reply_ms_limit=1000, licenses=["Apache-2.0"])

        self.assert_chosen(self.run_record(), "gemma4:e2b")
        self.assertEqual(
            self.get_entry("qwen3.5:0.8b"),
            {
                "tag": "qwen3.5:0.8b",
                "variant": None,
                "digest": qwen.digest,
                "download_bytes": 1322069277,
                "eligible": False,
                "checks": [
                    {"requirement": "artifact checks", "met": True, "value": "passed"},
                    {"requirement": "development passes", "met": False, "value": "4 of 9"},
                    {"requirement": "median reply ms", "met": True, "value": 214.7},
                ],
                "development": {"pass": 4, "fail": 5, "incomplete": 0},
                "held_out": {"pass": 4, "fail": 2, "incomplete": 0},
                "answered": {"development": 1, "held_out": 1},
                "accuracy": {"value": 0.4444, "low": 0.1888, "high": 0.7333},
                "median_reply_ms": 214.7,
                "slowest_tenth_ms": 220.8,
                "memory_bytes": 1500 * MB,
                "gpu_share": 0.5,
                "labels": {
                    "bug": {"right": 3, "of": 3},
                    "feature": {"right": 1, "of": 3},
                    "question": {"right": 0, "of": 3},
                },
            },
        )
        self.assertEqual(self.get_check("gemma4:e2b", "median reply ms")["value"], 363.6)
        pair = {"tags": [gemma.name, qwen.name], "variants": [None, None]}
        pair |= {"only_first": 5, "only_second": 0, "p": 0.0625}
        self.assertEqual(self.decision["comparison"], pair)


class MinimumRecallTest(TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.write_cases(make_cases(29))  # ten bugs, ten questions and nine features
        self.update_requirements(development_passes_required=20, label_accuracy_floor=0.7)

    def test_recall_boundary(self):
        self.small.handlers = make_incorrect_handlers(0, 3, 6)
        self.assert_chosen(self.run_record(), "small:1b")
        self.update_requirements(label_accuracy_floor=0.71)
        self.assert_chosen(self.run_cli(), "big:4b")
        self.assertIs(self.get_check("small:1b", "label accuracy floor")["met"], False)

    def test_rare_labels_share_constraint(self):
        common = [case for case in make_cases(30) if case["expected"] == "bug"]
        rare = [case for case in make_cases(6) if case["expected"] != "bug"]
        self.small.handlers = make_incorrect_handlers(1, 2)
        self.update_requirements(development_passes_required=11)
        self.write_cases(common + rare[:3])
        self.assert_chosen(self.run_record(), "small:1b")
        self.write_cases(common + rare)
        self.assert_output(self.run_record(), 0, "the rare labels together (feature, question)")
        recalls = {"bug": "10 of 10, needs 7", "feature + question": "2 of 4, needs 3"}
        self.assertEqual(self.get_check("small:1b", "label accuracy floor")["value"], recalls)
        self.assertEqual(self.decision["chosen"], "big:4b")
        self.update_requirements(label_accuracy_floor={"feature": 0.5})
        self.assert_chosen(self.run_cli(), "small:1b")

    def test_stop_early_at_violation(self):
        self.small.handlers = make_incorrect_handlers(*range(0, 29, 3))
        self.assert_chosen(self.run_record("--stop-early"), "big:4b")
        self.assertEqual(self.get_entry("small:1b")["labels"]["bug"], {"right": 0, "of": 4})
        self.assertLessEqual(len(self.server.get_requested_texts("small:1b")), 6)

    def test_unknown_label_rejected(self):
        self.update_requirements(label_accuracy_floor={"bugs": 0.9})
        self.assert_rejected("label_accuracy_floor", '"bugs"')

    def test_abstaining_on_whole_label(self):
        self.update_requirements(
            development_passes_required="90%", min_confidence=0.9, answered_share_floor=0.5
        )
        self.pin_models(self.small)
        self.small.handlers = {
            f"bug dev {n}": make_label_handler("bug", confidence=0.5) for n in range(0, 29, 3)
        }
        names = (
            "min_confidence 0.9",
            "19 of 29",
            "bug: 0 of 0, needs 1, with 10 more",
            "19/19 of 29",
        )
        self.assert_output(self.run_record(), 2, *names)
        self.assertEqual(self.get_entry("small:1b")["labels"]["bug"], {"right": 0, "of": 0})

    def test_rare_label_needs_one_correct_case(self):
        labels = [f"k{n}" for n in range(12)]
        self.update_requirements(labels=labels, development_passes_required="80%")
        for count, tag in (3, "small:1b"), (4, "big:4b"):
            with self.subTest(count=count):
                texts = [f"{label} {n}" for label in labels for n in range(count)]
                self.write_cases([{"id": t, "report": t, "expected": t.split()[0]} for t in texts])
                self.small.handlers = dict.fromkeys(texts[:count], make_label_handler("k1"))
                self.assert_chosen(self.run_record(), tag)

    def write_field_task(self, fields, make_answer, make_prediction):
        """Write 40 cases. `big` gives the expected answers, and `small` the predictions."""
        self.update_requirements(labels=None, fields=fields, development_passes_required="70%")
        self.write_cases(
            [{"id": n, "report": f"t{n}", "expected": make_answer(n)} for n in range(40)]
        )
        for model, make_value in (self.big, make_answer), (self.small, make_prediction):
            model.handlers = {
                f"t{n}": make_reply_handler(json.dumps(make_value(n))) for n in range(40)
            }

    def test_label_in_list_field(self):
        self.write_field_task(
            {"tags": {"list": True, "labels": ["a", "b", "legal"]}},
            lambda n: {"tags": ["ab"[n % 2]] + ["legal"] * (n < 10)},
            lambda n: {"tags": ["ab"[n % 2]]},
        )
        self.assert_chosen(self.run_record(), "big:4b")
        expected = {
            "a": "20 of 20, needs 14",
            "b": "20 of 20, needs 14",
            "legal": "0 of 10, needs 7",
        }
        self.assertEqual(self.get_check("small:1b", "label accuracy floor")["value"], expected)

    def test_boolean_beside_other_field(self):
        self.write_field_task(
            {"n": {"type": "number"}, "urgent": {"type": "boolean"}},
            lambda n: {"n": n, "urgent": n < 10},
            lambda n: {"n": n, "urgent": n < 6},
        )
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertEqual(
            self.get_entry("small:1b")["labels"]["urgent: true"], {"right": 6, "of": 10}
        )
        for key in "true", "urgent: true":
            for minimum, tag in (0.6, "small:1b"), (0.61, "big:4b"):
                with self.subTest(key=key, minimum=minimum):
                    self.update_requirements(label_accuracy_floor={key: minimum})
                    self.assert_chosen(self.run_cli(), tag)

    def test_repeated_alternative_is_one_label(self):
        self.write_cases([make_cases(1)[0] | {"expected": ["bug", "bug"]}, *make_cases(29)[1:]])
        self.run_record()
        self.assertEqual(self.get_entry("small:1b")["labels"]["bug"], {"right": 10, "of": 10})

    def test_recall_on_fields_rejected(self):
        self.update_requirements(
            label_accuracy_floor=0.7, labels=None, fields={"a": {"type": "text"}}
        )
        self.assert_rejected("label_accuracy_floor")

    def test_recall_permits_low_accuracy(self):
        self.update_requirements(development_passes_required=10)
        self.assert_chosen(self.run_record(), "small:1b")
        self.update_requirements(label_accuracy_floor={"bug": 0.7})
        self.assert_rejected("10 of 29")


class NoneQualifiesTest(TwoModelTestCase):
    def test_request_of_best_configuration(self):
        self.update_requirements(variants={"plain": {}, "hint": {"system_prompt": "A hint."}})
        self.small.default_handler = self.big.default_handler = lambda call: (
            reply_correctly if "hint" in call.system else make_reply_handler("bug")
        )(call)
        self.small.handlers = self.big.handlers = make_incorrect_handlers(0)
        self.assert_output(self.run_record(), 2, "best is small:1b (hint): 8 of 9")
        self.assertEqual(self.decision["request"]["messages"][0]["content"], "A hint.")

    def test_unreachable_accuracy_target(self):
        self.update_requirements(development_passes_required=None, accuracy_target=0.9)
        result = self.run_record()
        self.assert_none_qualifies(result)
        self.assertIn("35", result.err.splitlines()[0])
        self.assertNotIn("10 of 9", result.text)


class HeldOutTest(TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.write_cases(make_cases(36), make_cases(36, "held"))
        self.update_requirements(development_passes_required="60%", label_accuracy_floor=0.7)

    def fail_held_out_bugs(self, count):
        self.small.handlers = {
            f"bug held {3 * n}": make_reply_handler("feature") for n in range(count)
        }

    def test_significant_violation_exits_4(self):
        self.fail_held_out_bugs(8)  # p = 1/105; the corrected level for four tests is 1/80
        for result in self.run_record(), self.run_cli(), self.run_cli("--check"):
            with self.subTest(result.out[:40]):
                self.assert_contradicted(result, "small:1b")
        self.assertEqual(self.decision["held_out_contradicts"], ["bug: 4 of 12, needs 9"])

    def test_insignificant_violation_ignored(self):
        self.fail_held_out_bugs(7)  # p = 1/26
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(self.decision["held_out_contradicts"], [])
        self.update_requirements(label_accuracy_floor=None)
        self.assert_chosen(self.run_cli(), "small:1b")

    def test_significance_level_boundary(self):
        """At 60% accuracy, P(at most 17 of 36) is 0.083 and P(at most 16 of 36) is 0.043."""
        self.update_requirements(label_accuracy_floor=None)
        for correct_count, status in (
            (21, "inconclusive"),
            (17, "inconclusive"),
            (16, "contradicted"),
        ):
            with self.subTest(correct_count=correct_count):
                self.delete_run_log()
                texts = [case["report"] for case in make_cases(36 - correct_count, "held")]
                self.small.handlers = dict.fromkeys(texts, make_reply_handler("other"))
                self.assert_unconfirmed(self.run_record(), "small:1b", status)

    def test_confirmed_at_required_fraction(self):
        self.update_requirements(development_passes_required="75%", label_accuracy_floor=None)
        self.fail_held_out_bugs(9)
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(self.decision["held_out_status"], "confirmed")
        self.assertIn("may be lower", self.decision["summary"])
        self.update_requirements(development_passes_required="75.1%")
        self.assert_unconfirmed(self.run_cli(), "small:1b", "inconclusive")

    def test_confirmed_by_whole_interval(self):
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertNotIn("may be lower", self.decision["summary"])

    def test_server_errors_leave_status_pending(self):
        texts = [case["report"] for case in make_cases(36, "held")]
        self.small.handlers = dict.fromkeys(texts, make_error_handler(500, "out of memory"))
        self.assert_unconfirmed(self.run_record(), "small:1b", "pending")
        self.assertIn("out of memory", self.notes)
        self.small.handlers = {}
        self.assert_chosen(self.run_record(), "small:1b")

    def test_no_answered_case_is_inconclusive(self):
        self.write_cases(make_cases(36), make_cases(1, "held"))
        self.update_requirements(min_confidence=0.9, answered_share_floor=0.5)
        self.small.handlers = {HELD_OUT_TEXTS[0]: make_label_handler("bug", confidence=0.5)}
        self.assert_unconfirmed(self.run_record(), "small:1b", "inconclusive")

    def test_status_null_without_held_out_cases(self):
        self.write_cases(make_cases(36))
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertIsNone(self.decision["held_out_status"])

    def test_bonferroni_divisor_skips_untested_constraints(self):
        """At 70% recall, P(at most 4 of 11) is 0.022: below 0.05 / 2, but above 0.05 / 3."""
        self.write_cases(make_cases(36), make_cases(33, "held")[::3])
        self.fail_held_out_bugs(7)
        self.assert_contradicted(self.run_record(), "small:1b")
        self.assertEqual(self.decision["held_out_contradicts"], ["bug: 4 of 11, needs 8"])

    def test_coverage_violation(self):
        self.update_requirements(min_confidence=0.9, answered_share_floor=0.8)
        for case in make_cases(18, "held"):
            self.small.handlers[case["report"]] = make_label_handler(
                case["expected"], confidence=0.5
            )
        self.assert_contradicted(self.run_record(), "small:1b")
        self.assertEqual(self.decision["held_out_contradicts"], ["answered: 18 of 36, needs 29"])


def parse_suggestion(decision):
    """Return the keys that the notes of `decision` tell the user to paste."""
    lines = [note.removesuffix(",") for note in decision["notes"] if note.startswith('"')]
    return json.loads("{" + ",".join(lines) + "}")


class ThresholdSuggestionTest(TwoModelTestCase):
    def set_replies(self, model, replies):
        """Give `model` one (is_correct, confidence) for each of as many development cases."""
        cases = make_cases(len(replies))
        self.write_cases(cases)
        self.update_requirements(development_passes_required="90%", min_confidence=0)
        for case, (is_correct, confidence) in zip(cases, replies, strict=True):
            label = case["expected"] if is_correct else "other"
            model.handlers[case["report"]] = make_reply_handler(label, confidence=confidence)

    def test_threshold_is_recorded_confidence(self):
        self.pin_models(self.small)
        for high, low in (0.959, 0.955), (0.997, 0.995), (0.25, 0.2):
            with self.subTest(high=high):
                self.delete_run_log()
                self.set_replies(self.small, [(True, high)] * 20 + [(False, low)] * 10)
                self.assert_none_qualifies(self.run_record())
                self.assertEqual(parse_suggestion(self.decision)["min_confidence"], high)

    def test_margin_of_one_standard_error(self):
        """At 0.8, 37 of 40 reach 90%, but not 94.7%."""
        self.pin_models(self.small)
        middle = [(True, 0.8)] * 7 + [(False, 0.8)] * 3
        self.set_replies(self.small, [(True, 0.9)] * 30 + middle + [(False, 0.5)] * 10)
        self.run_record()
        self.assertEqual(parse_suggestion(self.decision)["min_confidence"], 0.9)

    def test_rank_test_allows_for_configuration_count(self):
        """The p-value of these replies is 0.037."""
        replies = [(True, 0.9)] * 10 + [(True, 0.5)] * 14 + [(False, 0.5)] * 5
        self.set_replies(self.small, replies)
        self.set_replies(self.big, replies)
        self.assert_output(self.run_record(), 2, "not significantly")
        self.pin_models(self.small)
        self.assert_output(self.run_cli(), 2, '"min_confidence": 0.9')

    def test_most_accurate_model_too_slow(self):
        self.set_replies(self.small, [(True, 0.9)] * 20 + [(False, 0.5)] * 10)
        self.big.ms = 900
        self.update_requirements(median_reply_ms_limit=500)
        self.assert_output(self.run_record(), 2, "small:1b would qualify")

    def test_needless_threshold_removed(self):
        self.pin_models(self.small)
        self.set_replies(self.small, [(True, 0.5)] * 12)
        self.update_requirements(min_confidence=0.9, answered_share_floor=0.5)
        self.assert_output(self.run_record(), 2, '"min_confidence": 0,')

    def test_pasted_suggestion_qualifies(self):
        rng = random.Random(4)
        self.pin_models(self.small)
        replies = [(rng.random() < c + 0.15, c) for c in (rng.random() for _ in range(90))]
        self.set_replies(self.small, replies)
        self.run_record()
        suggestion_count = 0
        for _ in range(30):
            self.write_cases(rng.sample(make_cases(90), 60))
            required = rng.choice(("75%", "90%", 50, None))
            self.update_requirements(
                development_passes_required=required,
                accuracy_target=None if required else 0.7,
                min_confidence=0,
                answered_share_floor=rng.choice((None, 0.3)),
                label_accuracy_floor=rng.choice((None, 0.8)),
            )
            self.run_cli()
            if keys := parse_suggestion(self.decision):
                suggestion_count += 1
                self.update_requirements(**keys)
                self.assert_chosen(self.run_cli(), "small:1b")
        self.assertGreater(suggestion_count, 15)


class AbstentionTest(TwoModelTestCase):
    """Of 30 cases, 6 are incorrect at confidence 0.6, 3 correct at 0.8 and 21 correct at 0.97."""

    def setUp(self):
        super().setUp()
        self.pin_models(self.small)
        self.write_cases(make_cases(30), make_cases(12, "held"))
        self.update_requirements(
            development_passes_required="90%", min_confidence=0, structured="label"
        )
        self.small.default_handler = self.reply_to_case

    def reply_to_case(self, call):
        label, _, number = (call.text.split() + ["0"])[:3]
        if not number.isdecimal() or int(number) % 5 == 0:
            make_label_handler(LABELS[label == "bug"], confidence=0.6)(call)
        else:
            make_label_handler(label, confidence=0.8 if int(number) % 10 == 1 else 0.97)(call)

    def test_min_confidence_enables_logprobs(self):
        self.run_record()
        self.assertIs(self.server.find_request(DEV_TEXTS[0])["logprobs"], True)
        self.assertEqual(
            {r["confidence"] for r in self.read_observations("reply")}, {0.6, 0.8, 0.97}
        )
        self.update_requirements(min_confidence=None)
        self.assert_output(self.run_record(), 2, '"min_confidence": 0')
        self.assertNotIn("logprobs", self.server.find_request(DEV_TEXTS[0]))

    def test_suggested_threshold_qualifies(self):
        for required_accuracy in "90%", 27:
            with self.subTest(required_accuracy=required_accuracy):
                self.update_requirements(
                    development_passes_required=required_accuracy,
                    min_confidence=0,
                    answered_share_floor=None,
                )
                result = self.run_record()
                self.assert_output(result, 2, "answer 80% of the cases")
                self.update_requirements(**parse_suggestion(self.decision))
                self.assert_chosen(self.run_record(), "small:1b")
                self.assertEqual(
                    (self.server.get_model_requests(), self.decision["min_confidence"]), ([], 0.8)
                )
        self.assert_counts("small:1b", 24, 0, 0)
        self.assertEqual(
            self.get_entry("small:1b")["answered"], {"development": 0.8, "held_out": 0.75}
        )
        self.assertRegex(self.decision["summary"], r"^[^:]*:1b[^:]* 0\.8: .*9 of 12.* 9 of 9")

    def test_suggestion_counts_download_as_memory(self):
        self.small.size = 900 * MB
        self.update_requirements(memory_mb_limit=600)
        self.assert_none_qualifies(self.run_record())
        self.assertNotIn("answered_share_floor", self.notes)

    def test_suggestion_keeps_minimum_coverage(self):
        self.update_requirements(min_confidence=0.9, answered_share_floor=0.75)
        self.assert_output(
            self.run_record(), 2, '"min_confidence": 0.8, "answered_share_floor": 0.75,'
        )
        self.update_requirements(answered_share_floor=0.9)
        self.assert_output(self.run_cli(), 2, "No threshold helps", "24 of 30, needs 27")

    def test_uninformative_confidence(self):
        self.small.handlers = {
            f"bug dev {n}": make_label_handler("feature") for n in range(3, 18, 3)
        }
        self.assert_output(self.run_record(), 2, "No threshold helps")
        self.assertNotIn("answered_share_floor", self.notes)

    def test_threshold_boundary(self):
        self.run_record()
        for threshold, minimum_coverage, code in (0.8, 0.8, 0), (0.800001, 0.8, 2), (0.8, 0.81, 2):
            with self.subTest(threshold=threshold, minimum_coverage=minimum_coverage):
                self.update_requirements(
                    min_confidence=threshold, answered_share_floor=minimum_coverage
                )
                self.assertEqual(self.run_cli().code, code)
        self.assertIs(self.get_check("small:1b", "answered share")["met"], False)

    def test_thresholds_share_replies(self):
        variants = {name: {"min_confidence": float(name)} for name in ("0.9", "0.7", "0")}
        self.update_requirements(variants=variants, answered_share_floor=0.5)
        for flags in [], ["--stop-early"]:
            with self.subTest(flags=flags):
                self.delete_run_log()
                self.assert_chosen(self.run_record(*flags), "small:1b", "0.7")
                self.assertEqual(len(self.server.get_requested_texts()), 42)

    def test_threshold_prerequisites(self):
        self.update_requirements(min_confidence=0.9, development_passes_required=27)
        self.assert_rejected("answered_share_floor", '"90%"')

    def test_server_without_logprobs(self):
        self.server.supports_logprobs = False
        self.small.default_handler = reply_correctly
        self.update_requirements(min_confidence=0.7, answered_share_floor=0.5)
        for request_count in 42, 0:
            self.assert_output(self.run_record(), 3, "no logprobs", "Update Ollama")
            self.assertEqual(len(self.server.get_requested_texts()), request_count)
        self.update_requirements(min_confidence=0)
        self.assert_chosen(self.run_cli(), "small:1b")

    def test_malformed_logprobs_ignored(self):
        malformed = [[], "x", [{"token": "a"}], [{"token": "a", "logprob": 9999}], [None]]
        for text, logprobs in zip(DEV_TEXTS, malformed, strict=False):
            self.small.handlers[text] = make_label_handler("bug", logprobs=logprobs)
        self.run_record()
        self.assertEqual(
            sum("confidence" not in r for r in self.read_observations("reply")), len(malformed)
        )

    def record_confidence(self, text, tokens, **keys):
        """Return the confidence stored for `text`, given `tokens` as (text, probability)."""
        logprobs = [
            {"token": t, "logprob": math.log(p), "bytes": list(t.encode())} for t, p in tokens
        ]
        keys = {"logprobs": logprobs, "eval_count": len(tokens) + 1} | keys
        self.small.handlers = {DEV_TEXTS[0]: make_reply_handler(text, **keys)}
        self.delete_run_log()
        self.run_record("--limit", "1")
        return self.read_observations("reply")[0].get("confidence")

    def test_incomplete_logprobs(self):
        for text, tokens, keys in [
            ('"bug"', [('"', 0.9)], {"eval_count": 4}),
            ('"a"', [("Okay", 0.9)], {"thinking": "Okay, so"}),
            ('"缺陷"', [('"', 0.9), ("缺", 1), ("陷", 1), ('"', 1)], {"eval_count": 8}),
        ]:
            with self.subTest(text):
                self.assertIsNone(self.record_confidence(text, tokens, **keys))

    def test_partial_character_in_extracted_text(self):
        self.update_requirements(labels=None, structured=True, fields={"x": {"type": "text"}})
        self.write_cases([case | {"expected": {"x": case["id"]}} for case in make_cases(3)])
        self.assertEqual(
            self.record_confidence('{"x": "李"}', [('{"x": "李"}', 1)], eval_count=4), 0
        )

    def test_partial_characters_after_thinking(self):
        tokens = [
            ("Hmm", 0.1),
            ("\ufffd\ufffd", 0.2),
            ("\ufffd", 1),
            ("\ufffd" * 2, 1),
            ("\ufffd", 1),
        ]
        self.assertEqual(self.record_confidence("缺陷", tokens, thinking="Hmm"), 0.2)

    def test_draft_model_hint(self):
        first_token = make_logprobs('"', 0.9)
        self.small.default_handler = make_label_handler("bug", logprobs=first_token)
        self.assert_output(self.run_record(), 2, '"draft_num_predict": 0')
        self.assertNotIn("No threshold helps", self.notes)

    def test_confidence_excludes_thinking(self):
        self.small.show_overrides = THINKING_CAPABILITIES
        self.update_requirements(think=True)
        self.run_record()
        self.assertEqual(
            {r["confidence"] for r in self.read_observations("reply")}, {0.6, 0.8, 0.97}
        )

    def test_confidence_from_first_repeat(self):
        def reply_by_seed(call):
            is_first = call.body["options"]["seed"] == 42
            make_label_handler("feature" if is_first else "bug", confidence=1 if is_first else 0.1)(
                call
            )

        self.small.handlers = {
            DEV_TEXTS[3]: make_label_handler("bug", done_reason="length"),
            DEV_TEXTS[2]: reply_by_seed,
        }
        self.update_requirements(samples=2, min_confidence=0.7, answered_share_floor=0.5)
        self.assert_chosen(self.run_record(), "small:1b")
        self.assert_counts("small:1b", 22, 1, 0)

    def test_zero_coverage(self):
        self.update_requirements(min_confidence=1, answered_share_floor=0.1)
        self.assert_output(self.run_record(), 2, "coverage too low")
        for name in "markdown", "csv":
            with self.subTest(name=name):
                self.assertEqual(self.run_cli("--format", name).code, 2)

    def test_show_sorts_by_confidence(self):
        self.small.handlers = {DEV_TEXTS[8]: make_label_handler("bug", confidence=0.99)}
        self.run_record()
        out = self.run_cli("show").out
        self.assertRegex(out, r"\n  0\.9 +70% +95% ")
        self.assertEqual(re.findall(r"\[(d\d+)\]", out)[:2], ["d8", "d0"])


class PredictTest(SubprocessMixin, TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.update_requirements(
            development_passes_required="90%",
            min_confidence=0.9,
            answered_share_floor=0.5,
            max_report_characters=20,
        )
        self.assert_chosen(self.run_record(), "small:1b")

    def run_predict(self, *arguments, stdin=""):
        """Return the result of `predict`, and its output lines as objects."""
        with mock.patch("sys.stdin", io.StringIO(stdin)):
            result = self.run_cli("predict", *arguments)
        return result, list(map(json.loads, result.out.splitlines()))

    def predict_file(self, name, content, *flags):
        (self.directory / name).write_text(content, "utf-8")
        self.server.clear_log()
        result, lines = self.run_predict(self.directory / name, *flags)
        self.assert_output(result, 0)
        return lines

    def test_standard_input(self):
        self.small.handlers = {"bug maybe": make_label_handler("bug", confidence=0.5)}
        result, lines = self.run_predict(stdin="feature x\r\n\nbug maybe\n")
        expected = [("feature", 1, False), (None, None, True), (None, 0.5, True)]
        keys = "answer", "confidence", "abstained"
        self.assertEqual(lines, [dict(zip(keys, row, strict=True)) for row in expected])
        self.assertEqual((result.code, result.err), (0, ""))

    def test_request_matches_recording(self):
        for structured, overrides in (
            (False, {}),
            (True, {}),
            ("label", {}),
            (False, DECISION_CAPABILITIES),
        ):
            with self.subTest(structured=structured, overrides=overrides):
                self.small.show_overrides = overrides
                self.update_requirements(structured=structured)
                self.run_record("--again")
                recorded = self.server.find_request(DEV_TEXTS[1], "small:1b")
                self.server.clear_log()
                prediction = sm.load_predictor(self.directory)(DEV_TEXTS[1] + " " * 20 + "cut")
                self.assertEqual(prediction, ("question", 1, False))
                self.assertEqual(self.server.get_model_requests(), [recorded])

    def test_fields_answer(self):
        self.update_requirements(labels=None, fields={"n": {"type": "number"}})
        self.write_cases([case | {"expected": {"n": n}} for n, case in enumerate(make_cases(9))])
        self.small.default_handler = lambda call: make_reply_handler(f'{{"n": "{call.text[-1]}"}}')(
            call
        )
        self.assert_chosen(self.run_record(), "small:1b")
        predictor = sm.load_predictor(self.directory)
        self.assertEqual([predictor("a 7").answer, predictor("a b").abstained], [{"n": 7}, True])

    def test_ships_without_cases(self):
        self.write_json(sm.DEVELOPMENT, {"cases": make_cases(9), "import": {"report": ["a", "b"]}})
        self.run_cli()
        for name in *sm.CASE_FILES, sm.CANDIDATES, sm.RUN_LOG:
            (self.directory / name).unlink()
        self.small.default_handler = make_label_handler("bug")
        lines = self.predict_file("new.csv", "id,b,a\n7,y,x\n8,,\n")
        self.assertEqual(
            [(line["id"], line["answer"]) for line in lines], [("7", "bug"), ("8", None)]
        )
        self.assertEqual(self.server.get_requested_texts(), ["a: x\n\nb: y"])

    def test_image_only_file(self):
        (self.directory / "a.png").write_bytes(make_png(1))
        self.small.default_handler = make_label_handler("bug")
        self.assertEqual(self.predict_file("new.csv", "id,image\nx,a.png\n")[0]["answer"], "bug")

    def test_closed_pipe_stops(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.server.clear_log()
        process = self.start_process("predict", stdin=subprocess.PIPE, stdout=writer)
        os.close(writer)
        process.communicate(b"bug x\nbug y\n")
        self.assertEqual(self.server.get_requested_texts(), ["bug x"])

    def test_single_column_file(self):
        self.predict_file("new.csv", 'Text\nbug a, b; c\n"bug d,\ne"\nTotal\n')
        self.assertEqual(self.server.get_requested_texts(), ["bug a, b; c", "bug d,\ne", "Total"])

    def test_ungradable_reply_abstains(self):
        for handler in [
            make_reply_handler("no label"),
            make_reply_handler("bug", done_reason="length"),
            make_error_handler(400, "the input length exceeds the context length"),
        ]:
            self.small.default_handler = handler
            self.assertTrue(sm.load_predictor(self.directory)("bug x").abstained)

    def test_server_error_is_error(self):
        self.small.handlers = {"bug y": make_error_handler(500, "out of memory")}
        result, lines = self.run_predict(stdin="bug x\nbug y\nbug z\n")
        self.assert_output(result, 1, "out of memory")
        self.assertEqual(len(lines), 1)

    def test_missing_logprobs_is_error(self):
        self.server.supports_logprobs = False
        self.assert_output(self.run_predict(stdin="bug x\n")[0], 1, "min_confidence")

    def assert_refused(self, *names):
        self.server.clear_log()
        self.assert_output(self.run_predict(stdin="bug x\n")[0], 1, *names)
        self.assertEqual(self.server.get_model_requests(), [])

    def test_changed_requirements_refused(self):
        self.update_requirements(min_confidence=0.8)
        self.assert_refused(sm.REQUIREMENTS, "changed")

    def test_no_choice_refused(self):
        self.write_cases(make_cases(20))
        self.assert_undecided(self.run_cli())
        self.assert_refused("no model is chosen")

    def test_other_digest_refused(self):
        self.small.digest = "e" * 64
        self.assert_refused("eeeeeeeeeeee")

    def test_remote_stub_refused(self):
        self.small.tags_overrides = {"remote_host": "http://127.0.0.1:1"}
        self.assert_refused("remotely")

    def test_unconfirmed_choice_warns(self):
        self.write_cases(make_cases(9), make_cases(4, "held"))
        self.run_cli()
        result, lines = self.run_predict(stdin="bug x\n")
        self.assertEqual((result.code, len(lines)), (0, 1))
        self.assertIn("pending", result.err)

    def test_long_file_shows_progress(self):
        self.small.ms = 20_000
        (self.directory / "new.csv").write_text("text\n" + "bug x\n" * 5)
        result, _ = self.run_predict(self.directory / "new.csv")
        self.assertEqual(result.err, "2/5, about 1:00 left\n4/5, about 0:20 left\n")


# ==== Inputs and artifacts ========================================================================


def make_messages(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


class InputValidationTest(TwoModelTestCase):
    def test_errors_reported_together(self):
        self.update_requirements(
            tie_brake="faster", options={"temprature": 0}, context_tokens="big"
        )
        self.write_json(sm.CANDIDATES, {"candidates": [{"tag": "small:1b", "digest": "abc"}]})
        self.write_cases(make_cases(9), [{"id": "h", "report": "x", "expected": "Bug"}])
        self.assert_rejected('"tie_break"', '"temperature"', '"big"', '"abc"', "json, case h")

    def test_invalid_requirements(self):
        valid_content = self.read_json(sm.REQUIREMENTS)
        for change, name in [
            ({"system_prompt": None}, "system_prompt"),
            ({"labels": None}, "labels, fields, grader"),
            ({"labels": ["bug", "bug"]}, "labels"),
            ({"labels": [0, 1]}, "labels"),
            ({"accuracy_target": 0.9}, "accuracy_target"),
            ({"development_passes_required": 8.5}, "8.5"),
            ({"development_passes_required": True}, "true"),
            ({"development_passes_required": 10}, "10 of 9"),
            ({"development_passes_required": "101%"}, '"90%"'),
            ({"development_passes_required": "30%"}, "3 of 9"),
            ({"labels": None, "fields": {"a": {"fields": {"b": {"type": "text"}}}}}, '"list"'),
            ({"prompt": "no placeholder"}, "{report}"),
            ({"history": [*make_messages("a"), {"role": "x"}]}, "entry 2 of history"),
            ({"examples": [{"report": "a"}]}, "entry 1 of examples"),
            ({"examples": [{"report": "a", "expected": "spam"}]}, "example 1"),
            ({"tie_break": "fastest"}, '"faster"'),
            ({"options": {"temperature": "hot"}}, '"hot"'),
            ({"options": {"num_ctx": 512}}, "context_tokens"),
            ({"output_tokens": 2048}, "context_tokens"),
            ({"labels": None, "fields": {"a": {"type": "integer"}}}, 'field "a"'),
            ({"labels": None, "fields": {"a": "text"}}, "fields"),
            ({"labels": None, "fields": {"a": {"type": "text"}}, "structured": "label"}, '"label"'),
            ({"fields": {"a": {"type": "text"}}, "grader": "g.py:f"}, "labels, fields"),
            ({"labels": None, "grader": "gone.py:f"}, "gone.py"),
            ({"labels": None, "grader": "g.py:f", "structured": True}, "structured"),
            ({"variants": {"a": {"accuracy_target": 0.5}}}, 'variant "a"'),
            ({"variants": {"a": {"think": 2}}}, 'variant "a"'),
            ({"variants": {"a`": {}}}, 'variant "a`"'),
        ]:
            with self.subTest(change):
                self.write_json(sm.REQUIREMENTS, valid_content | change)
                self.assert_rejected(sm.REQUIREMENTS, name)

    def test_invalid_cases(self):
        valid_cases = make_cases(9)
        for development, held_out, name in [
            ([], [], sm.DEVELOPMENT),
            (valid_cases, [valid_cases[0] | {"report": "new"}], "held-out.json, case d0"),
            (valid_cases, [valid_cases[0] | {"id": "h"}], "case h"),
            ([*valid_cases, valid_cases[1] | {"id": "x"}], [], "case x"),
            ([*valid_cases, {"id": "x", "report": "x"}], [], "case x"),
            ([*valid_cases, {"report": "x", "expected": "bug"}], [], "case 10"),
            ([*valid_cases, {"id": "x", "report": " ", "expected": "bug"}], [], "case x"),
            ([*valid_cases, {"id": "x", "report": "x", "expected": None}], [], "case x"),
            ([*valid_cases, {"id": "x", "report": "x", "expected": []}], [], "case x"),
            (["text"], [], '{"cases"'),
        ]:
            with self.subTest(development[-1:]):
                self.write_cases(development, held_out)
                self.assert_rejected(name)

    def test_leaked_cases_rejected(self):
        valid_content = self.read_json(sm.REQUIREMENTS)
        example = {"report": DEV_TEXTS[4], "expected": "question"}
        for change, name in [
            ({"history": make_messages(DEV_TEXTS[1], "question")}, "case d1"),
            (
                {
                    "history": make_messages(f"Text:  {HELD_OUT_TEXTS[0].upper()}", "bug"),
                    "prompt": "Text: {report}",
                },
                "h0",
            ),
            ({"examples": [example]}, "case d4"),
            ({"examples": [example | {"report": DEV_TEXTS[4] + "?!"}]}, "case d4"),
            ({"examples": [example | {"report": DEV_TEXTS[4] + "."}]}, "case d4"),
            ({"variants": {"a": {}, "b": {"examples": [example]}}}, "case d4"),
            (
                {
                    "examples": [example | {"report": DEV_TEXTS[4] + " x"}],
                    "max_report_characters": 14,
                },
                "d4",
            ),
        ]:
            with self.subTest(change):
                self.write_json(sm.REQUIREMENTS, valid_content | change)
                self.assert_rejected(name)

    def test_leak_in_case_history_rejected(self):
        self.write_cases(
            [*make_cases(8), make_cases(9)[8] | {"history": make_messages(DEV_TEXTS[8], "feature")}]
        )
        self.assert_rejected("case d8")

    def test_truncation_duplicates_rejected(self):
        self.update_requirements(variants={"whole": {}, "short": {"max_report_characters": 12}})
        self.assert_rejected("case d4", "case d1", "max_report_characters")

    def test_existing_near_duplicates_accepted(self):
        near_duplicates = [
            {"id": text, "report": text, "expected": "bug"} for text in ("bug DEV 0", "bug dev 0.")
        ]
        self.write_cases(make_cases(9) + near_duplicates)
        self.assert_chosen(self.run_record(), "small:1b")

    def test_duplicate_candidate_rejected(self):
        self.pin_models(Model("Tiny"), Model("library/tiny:latest"))
        self.assert_rejected("library/tiny:latest")

    def test_baseline_accuracy_rejected(self):
        self.write_cases(make_cases(200))
        self.update_requirements(development_passes_required=67)
        self.assert_rejected("67 of 200")
        self.update_requirements(development_passes_required=68)
        self.assertEqual(self.run_record("--limit", "1").code, 3)

    def test_single_label_rejected(self):
        self.write_cases(make_cases(27)[::3], make_cases(3, "held"))
        self.assert_rejected(sm.DEVELOPMENT, '"bug"')

    def test_equivalent_json_encodings(self):
        self.update_requirements(options={"temperature": 0})
        self.run_record()
        originals = {
            name: self.read_json(name) for name in read_files(self.directory) if name != sm.DECISION
        }
        for encoding in "utf-8-sig", "utf-16":
            with self.subTest(encoding=encoding):
                for name, content in originals.items():
                    text = json.dumps(content, indent=1, sort_keys=True).replace("\n", "\r\n")
                    text = re.sub(r'(required": 9|ture": 0)', r"\1.0", text)
                    (self.directory / name).write_bytes(text.encode(encoding))
                self.assertEqual(self.run_cli("--check").code, 0)

    def test_malformed_json_rejected(self):
        for text, name in [
            ('{"labels": 1, "labels": 2}', '"labels"'),
            ('{"a": 1,\n}', "line "),
            ('{"memory_mb_limit": NaN}', "NaN"),
            ('{"memory_mb_limit": 1e999}', "1e999"),
            ("[" * 100_000, ""),
            ("[]", ""),
        ]:
            with self.subTest(text[:20]):
                (self.directory / sm.REQUIREMENTS).write_text(text)
                self.assert_rejected(sm.REQUIREMENTS, name)

    def test_case_count_limit(self):
        self.write_cases([{}] * 100_001)
        self.assert_rejected("100,000")

    def test_file_size_limit(self):
        os.truncate(self.directory / sm.DEVELOPMENT, 256_000_001)
        self.assert_rejected(sm.DEVELOPMENT, "256 MB")

    def test_missing_run_log_hint(self):
        self.assert_output(self.run_cli(), 1, "`record`")

    def test_missing_candidates_hint(self):
        (self.directory / sm.CANDIDATES).unlink()
        self.assert_rejected("`pin TAG...`")


class CommandLineTest(TwoModelTestCase):
    def test_usage_error_exits_1(self):
        for arguments in "recrod", "--nope", "record --limit 0", "--check show", "--limit=3":
            with self.subTest(arguments=arguments):
                self.assert_output(self.run_cli(*arguments.split()), 1, "--help")
        self.assertEqual(self.server.log, [])

    def test_flags_before_mode(self):
        result = self.run_cli("--format", "json", "--limit=3", "record")
        self.assertEqual(json.loads(result.out)["outcome"], "undecided")
        self.assertEqual(self.server.get_requested_texts("small:1b"), DEV_TEXTS[:3])

    def test_record_without_sqlite(self):
        with mock.patch.dict(sys.modules, sqlite3=None):
            self.assert_chosen(self.run_record(), "small:1b")


class ArtifactCheckTest(TwoModelTestCase):
    def assert_excluded(self, *names):
        self.delete_run_log()
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertEqual(self.server.get_model_requests("small:1b"), [])
        check = self.get_check("small:1b", "artifact checks")
        self.assertIs(check["met"], False)
        for name in names:
            self.assertIn(name, check["value"])

    def set_licenses(self, card=None, stated=None, text=None, more=(), extra_licenses=(), **keys):
        info = (
            Model("any").make_show_response()["model_info"]
            | {"general.license": stated}
            | dict(more)
        )
        self.small.show_overrides = {"license": text, "model_info": info}
        document = self.read_json(sm.CANDIDATES)
        document["candidates"][1] |= {"card_license": card, **keys}
        self.write_json(sm.CANDIDATES, document)
        self.update_requirements(licenses=["Apache-2.0", "MIT", "llama3", *extra_licenses])

    def test_uninstalled_model_excluded(self):
        self.server.uninstall_models(self.small)
        self.assert_excluded("ollama pull small:1b")

    def test_digest_mismatch_excluded(self):
        self.small.digest = "f" * 64
        self.assert_excluded("ffffffffffff", "pin small:1b")

    def test_all_errors_listed(self):
        info = {"general.architecture": "x", "x.context_length": 2047}
        self.small.show_overrides = {
            "capabilities": ["embedding"],
            "model_info": info,
            "license": "Ours",
        }
        self.update_requirements(licenses=["Apache-2.0"])
        self.assert_excluded("completion", "2047", '"Ours"')

    def test_unknown_context_length_excluded(self):
        self.small.show_overrides = {"model_info": None}
        self.update_requirements(context_tokens=8192)
        self.assert_excluded("8192")

    def test_thinking_requires_capability(self):
        self.big.show_overrides = THINKING_CAPABILITIES
        self.update_requirements(think="low")
        self.assert_excluded("thinking")
        self.assertEqual(self.server.find_request(DEV_TEXTS[0])["think"], "low")

    def test_license_rejected(self):
        for statements, name in [
            ({}, "--card-license"),
            ({"card": "gemma"}, '"gemma"'),
            ({"text": "Gemma Terms of Use\nMore"}, '"Gemma Terms of Use"'),
            ({"text": "Research terms\nThird parties:\nMIT License"}, '"Research terms"'),
            ({"text": "Copyright X\nPermission is hereby granted for research"}, '"Copyright X"'),
            ({"text": "Modified MIT License\n"}, '"Modified MIT License"'),
            ({"stated": "other", "more": {"general.license.name": "qwen"}}, '"qwen"'),
            ({"stated": "llama3", "text": APACHE_HEADER}, '"llama3"'),
            ({"stated": "apache-2.0", "text": "For research only."}, "license_reviewed"),
            ({"stated": "apache-2.0", "text": "Apache 2.0 base, our own terms"}, "own terms"),
            (
                {"stated": "apache-2.0", "text": APACHE_HEADER + "\nResearch use only."},
                "Research use",
            ),
            ({"text": APACHE_FULL_TEXT + "\nNon-commercial research use only"}, "Non-commercial"),
            ({"text": APACHE_FULL_TEXT + "\nOur Own Terms\nAsk us first."}, "Our Own Terms"),
            ({"text": "LLAMA 3.1 COMMUNITY LICENSE AGREEMENT"}, "3.1"),
            (
                {"card": "llama3", "text": "Llama 3\n" + "Terms. " * 900 + "\nResearch only"},
                "Research",
            ),
            ({"card": "MIT", "text": APACHE_HEADER}, "license_reviewed"),
            ({"card": "gemma", "text": APACHE_HEADER, "license_reviewed": True}, '"gemma"'),
        ]:
            with self.subTest(statements):
                self.set_licenses(**statements)
                self.assert_excluded(name)

    def test_license_accepted(self):
        for statements in [
            {"card": "apache 2.0"},
            {"text": APACHE_FULL_TEXT + "\n" + APACHE_FULL_TEXT},
            {"text": APACHE_HEADER + "\nEND OF TERMS AND CONDITIONS\n\nCopyright 2026 Someone\n"},
            {"card": "gemma", "text": "Gemma Terms of Use\n\nMore", "extra_licenses": ["gemma"]},
            {
                "card": "llama3.2",
                "text": "LLAMA 3.2 COMMUNITY LICENSE",
                "extra_licenses": ["llama3.2"],
            },
            {
                "text": "GPL 2\nfor noncommercial distribution; noncommercially",
                "extra_licenses": ["gpl-2"],
            },
            {"card": "Apache-2.0", "stated": "apache-2.0", "text": APACHE_HEADER},
            {"stated": "llama3", "text": "META LLAMA 3 COMMUNITY LICENSE AGREEMENT\nMore"},
            {"card": "mit", "text": "Someone.\nCopyright (c) Someone.\n\nMIT License\n\nMore"},
            {"card": "MIT", "stated": "x", "text": "Odd heading", "license_reviewed": True},
        ]:
            with self.subTest(statements):
                self.set_licenses(**statements)
                self.assert_chosen(self.run_record(), "small:1b")

    def test_license_layers_rechecked(self):
        layers = ["Llama 3 License\n" + "Terms. " * 2000, "Our terms for this Llama 3 fine-tune"]
        self.set_licenses(card="llama3", text=layers[0])
        self.assert_chosen(self.run_record(), "small:1b")
        self.small.show_overrides["license"] = "\n".join(layers)
        self.small.show_overrides["modelfile"] = "".join(
            f'LICENSE """{text}"""\n' for text in layers
        )
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertLess(len(json.dumps(self.read_observations("artifact")[-1])), 700)

    def test_license_review_tied_to_digest(self):
        self.set_licenses(card="MIT", text="Non-commercial terms", license_reviewed=True)
        self.run_cli("pin", "small:1b")
        self.assert_chosen(self.run_record(), "small:1b")
        self.small.digest = "e" * 64
        self.run_cli("pin", "small:1b")
        self.assert_excluded("Non-commercial")

    def test_no_model_installed(self):
        self.server.models.clear()
        before = read_files(self.directory)
        self.assert_output(self.run_record(), 1, "ollama pull big:4b", "ollama pull small:1b")
        self.assertEqual(read_files(self.directory), before)

    def test_no_candidate_available(self):
        self.server.uninstall_models(self.small)
        self.run_record()
        self.run_cli("pin", "--remove", "big:4b")
        self.assert_output(self.run_cli(), 1, "ollama pull small:1b")

    def test_tag_normalization(self):
        self.server.install_models(tiny := Model("tiny:latest", 1))
        self.pin_models(Model("library/TINY", digest=tiny.digest))
        self.assert_chosen(self.run_record(), "library/TINY")


class CurrentServerTest(TwoModelTestCase):
    def test_thinking_level(self):
        self.big.show_overrides = THINKING_CAPABILITIES
        levels = {"values": [False, "low", "xhigh"], "default": "low"}
        self.small.show_overrides = THINKING_CAPABILITIES | {"thinking": levels}
        for level, tag, excluded in ("xhigh", "small:1b", "big:4b"), ("high", "big:4b", "small:1b"):
            with self.subTest(level):
                self.update_requirements(think=level)
                self.assert_chosen(self.run_record(), tag)
                self.assertIn(level, self.get_check(excluded, "artifact checks")["value"])

    def test_license_layers(self):
        layers = ["Apache License 2.0\n\nTerms.", "MIT License\n\nTerms."]
        self.small.show_overrides = {"licenses": layers, "license": "\n".join(layers)}
        for allowed, tag in (["Apache-2.0", "MIT"], "small:1b"), (["Apache-2.0"], "big:4b"):
            with self.subTest(allowed):
                self.update_requirements(licenses=allowed)
                self.assert_chosen(self.run_record(), tag)

    def test_draft_option_reloads(self):
        self.pin_models(self.small)
        self.update_requirements(variants={"a": {}, "b": {"options": {"draft_num_predict": 0}}})
        self.run_record()
        self.assertEqual(self.server.get_loaded_names(), ["small:1b"] * 2)

    def test_whitespace_loop_hint(self):
        self.small.default_handler = make_reply_handler("{" + " \n" * 20, done_reason="length")
        self.run_record()
        self.assertIn("whitespace", self.notes)
        self.assertNotIn("output_tokens", self.notes)


class PinTest(TwoModelTestCase):
    def test_pin_preserves_other_entries(self):
        other = {"tag": "gone:1b", "digest": "a" * 64}
        small = {"tag": "SMALL:1b", "note": "é"}
        self.write_json(sm.CANDIDATES, {"variants": ["x"], "candidates": [small, other]})
        self.assertEqual(self.run_cli("pin", "small:1b").code, 0)
        self.assertEqual(self.run_cli("pin", "big:4b", "--card-license", "MIT").code, 0)
        small["digest"] = self.small.digest
        big = {"tag": "big:4b", "digest": self.big.digest, "card_license": "MIT"}
        self.assertEqual(
            self.read_json(sm.CANDIDATES), {"variants": ["x"], "candidates": [small, other, big]}
        )

    def test_pin_without_tag_lists_models(self):
        self.server.install_models(
            Model("stub:1", 242, tags_overrides={"remote_host": "http://127.0.0.1:1"})
        )
        before = read_files(self.directory)
        lines = self.run_cli("pin").out.splitlines()
        self.assertEqual([line.split()[-1] for line in lines], ["small:1b", "big:4b"])
        self.assertEqual(read_files(self.directory), before)

    def test_pin_unavailable_model(self):
        self.server.install_models(Model("stub:1", tags_overrides={"remote_model": "x"}))
        before = read_files(self.directory)
        result = self.run_cli("pin", "big:4b", "smal:1b", "stub:1", "x:cloud")
        self.assert_output(result, 1, "ollama pull smal:1b", '"small:1b"', "stub:1", "x:cloud")
        self.assertEqual(read_files(self.directory), before)

    def test_remove_unknown_tag(self):
        self.server.is_down = True
        self.assert_output(self.run_cli("pin", "--remove", "big:4b", "smal:1b"), 1, '"small:1b"')

    def test_remove_offline(self):
        self.server.is_down = True
        self.assertEqual(self.run_cli("pin", "--remove", "SMALL:1b").code, 0)
        self.assertEqual(
            [e["tag"] for e in self.read_json(sm.CANDIDATES)["candidates"]], ["big:4b"]
        )

    def test_pin_selects_active_manifest(self):
        self.small.other_runners = ("0" * 64, "f" * 64)
        self.write_json(sm.CANDIDATES, {"candidates": []})
        self.run_cli("pin", "small:1b", "big:4b")
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(self.get_entry("small:1b")["digest"], self.small.digest)
        self.small.other_runners = (self.small.digest,)
        self.small.digest = "f" * 64
        self.write_cases(make_cases(12))
        self.update_requirements(development_passes_required=12)
        self.assert_undecided(self.run_record())
        self.assertEqual(self.server.get_requested_texts("small:1b"), [])


# ==== Requests ====================================================================================


class RequestTest(TwoModelTestCase):
    def get_message_contents(self, text):
        return [message["content"] for message in self.server.find_request(text)["messages"]]

    def test_request_matches_decision(self):
        self.update_requirements(
            history=make_messages("Hi", "bug"), prompt="{report} {x} {report}", options={"top_k": 1}
        )
        self.run_record()
        options = {"temperature": 0, "seed": 42, "top_k": 1, "num_ctx": 2048, "num_predict": 16}
        flags = {"think": False, "stream": False, "truncate": False, "shift": False}

        def make_request(text):
            messages = [
                {"role": "system", "content": "Label it."},
                *make_messages("Hi", "bug", text),
            ]
            return {"model": "small:1b", "messages": messages, "options": options, **flags}

        filled = "bug dev 0 {x} bug dev 0"
        self.assertEqual(
            self.server.find_request(filled), make_request(filled) | {"keep_alive": "10m"}
        )
        self.assertEqual(self.decision["request"], make_request("{report} {x} {report}"))

    def test_structured_label_formats(self):
        label = {"type": "string", "enum": LABELS}
        whole = {"type": "object", "properties": {"answer": label}, "required": ["answer"]}
        self.update_requirements(
            prompt="Text: {report}", examples=[{"report": "Oh", "expected": LABELS}]
        )
        for structured, schema, reply in [
            (False, None, "bug"),
            ("label", label, '"bug"'),
            (True, whole, '{"answer": "bug"}'),
        ]:
            with self.subTest(structured=structured):
                self.update_requirements(structured=structured)
                self.assert_chosen(self.run_record(), "small:1b")
                system, *others = self.get_message_contents(DEV_TEXTS[0])
                self.assertEqual(self.server.find_request(DEV_TEXTS[0]).get("format"), schema)
                self.assertEqual('"bug" | "question" | "feature"' in system, bool(structured))
                self.assertEqual(others, ["Text: Oh", reply, "Text: bug dev 0"])

    def test_case_history_follows_shared(self):
        self.update_requirements(history=make_messages("shared"))
        self.write_cases(
            [make_cases(1)[0] | {"id": "own", "history": make_messages("own")}, *make_cases(9)]
        )
        self.run_record()
        self.assertEqual(
            self.get_message_contents(DEV_TEXTS[0]), ["Label it.", "shared", "own", "bug dev 0"]
        )
        self.assertEqual(self.server.get_requested_texts("small:1b").count(DEV_TEXTS[0]), 2)

    def test_repeats_use_distinct_seeds(self):
        def reply_by_seed(call):
            make_reply_handler("bug" if call.body["options"]["seed"] < 44 else "x")(call)

        self.small.handlers[DEV_TEXTS[0]] = reply_by_seed
        self.run_record()
        self.update_requirements(samples=3)
        self.assert_chosen(self.run_record(), "big:4b")
        self.assert_counts("small:1b", 8, 1, 0)
        bodies = [
            body
            for body in self.server.get_model_requests("small:1b")
            if get_input_text(body) == DEV_TEXTS[0]
        ]
        self.assertEqual([body["options"]["seed"] for body in bodies], [43, 44])

    def test_pending_repeat_outranks_failed_repeat(self):
        self.update_requirements(samples=2)
        for pending_seed in 42, 43:

            def handler(call, pending_seed=pending_seed):
                is_pending = call.body["options"]["seed"] == pending_seed
                (make_error_handler(500, "oops") if is_pending else make_reply_handler("feature"))(
                    call
                )

            with self.subTest(pending_seed=pending_seed):
                self.delete_run_log()
                self.small.handlers = {DEV_TEXTS[0]: handler}
                self.assert_undecided(self.run_record())
                self.assert_counts("small:1b", 8, 0, 0)

    def test_latency_from_first_repeat(self):
        def reply_from_cache(call):
            is_first = call.body["options"]["seed"] == 42
            (make_reply_handler("bug", ms=300) if is_first else make_reply_handler("x", ms=10))(
                call
            )

        self.small.default_handler = reply_from_cache
        self.update_requirements(samples=3)
        self.run_record()
        self.assertEqual(self.get_entry("small:1b")["median_reply_ms"], 300)

    def test_truncation_resends_affected_cases(self):
        long = {"id": "x", "report": "bug " + "very " * 10 + "long", "expected": "bug"}
        self.write_cases([*make_cases(9), long])
        self.run_record()
        self.update_requirements(max_report_characters=19)
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(self.server.get_requested_texts("small:1b"), ["bug very very very"])
        self.assertEqual(self.decision["max_report_characters"], 19)
        self.assertIn("max_report_characters", self.notes)
        self.update_requirements(max_report_characters=None)
        self.assert_chosen(self.run_cli(), "small:1b")

    def test_thinking_token_budget(self):
        self.small.show_overrides = THINKING_CAPABILITIES
        valid_content = self.read_json(sm.REQUIREMENTS)
        sizes = {"context_tokens": 1024, "output_tokens": 16}
        for change, expected in [
            ({"think": True}, (4096, 2048)),
            ({"think": True, "context_tokens": 1024}, (1024, 512)),
            ({"think": True, **sizes}, (1024, 16)),
            ({"variants": {"t": {"think": True}}}, (4096, 2048)),
            ({"variants": {"t": {"think": True}}, **sizes}, (3072, 2064)),
            ({"variants": {"t": {"think": True, "output_tokens": 99}}, **sizes}, (3072, 99)),
        ]:
            with self.subTest(change=change):
                self.write_json(sm.REQUIREMENTS, valid_content | change)
                self.assertEqual(self.run_record().code, 0)
                options = self.decision["request"]["options"]
                self.assertEqual((options["num_ctx"], options["num_predict"]), expected)


class DecisionModelTest(TwoModelTestCase):
    FIELDS = {
        "kind": {"labels": {"a": "the first", "b": None}, "description": "its kind"},
        "tags": {"list": True, "labels": ["x", "y"]},
        "urgent": {"type": "boolean"},
    }

    def setUp(self):
        super().setUp()
        self.small.show_overrides = DECISION_CAPABILITIES

    def test_label_task_request(self):
        self.update_requirements(labels={"question": None, "bug": "it is broken", "feature": None})
        self.assert_chosen(self.run_record(), "small:1b")
        criteria = {"bug": "it is broken", "feature": None, "question": None}
        question = {"type": "choice", "instructions": "Label it.", "criteria": criteria}
        request = {"model": "small:1b", "state": "{report}", "questions": {"answer": question}}
        self.assertEqual(
            (self.decision["endpoint"], self.decision["request"]), ("/v1/systemone", request)
        )
        sent = request | {"state": DEV_TEXTS[0], "keep_alive": "10m"}
        self.assertEqual(self.server.find_request(DEV_TEXTS[0], "small:1b"), sent)
        self.assertEqual(self.server.loads, [("small:1b", []), ("big:4b", [])])
        self.assertEqual(self.get_entry("small:1b")["memory_bytes"], 500 * MB)

    def test_label_descriptions_in_system_message(self):
        self.update_requirements(labels={"question": None, "bug": "it is broken", "feature": None})
        self.run_record()
        system, _ = self.server.find_request(DEV_TEXTS[0], "big:4b")["messages"]
        self.assertEqual(system["content"], "Label it.\n\nbug: it is broken")

    def test_fields_become_structured_reply(self):
        answers = [
            {"kind": "a", "tags": ["y"], "urgent": True},
            {"kind": None, "tags": [], "urgent": False},
        ]
        self.update_requirements(labels=None, fields=self.FIELDS, development_passes_required=2)
        self.write_cases([c | {"expected": a} for c, a in zip(make_cases(2), answers, strict=True)])
        self.small.handlers = {
            DEV_TEXTS[0]: make_decision_handler(
                {"kind": "a", "tags: y": True, "urgent": True}, 1, 0.9
            ),
            DEV_TEXTS[1]: make_decision_handler({"kind": "null"}),
        }
        self.assert_chosen(self.run_record(), "small:1b")
        replies = self.read_observations("reply")[:2]
        self.assertEqual([json.loads(reply["text"]) for reply in replies], answers)
        self.assertEqual([reply["confidence"] for reply in replies], [0.6561, 1])
        kind = self.decision["request"]["questions"]["kind"]
        self.assertEqual(kind["instructions"], "Label it.\n\nkind: its kind")

    def test_other_field_excludes_model(self):
        self.update_requirements(labels=None, fields={"n": {"type": "number"}})
        self.write_cases([case | {"expected": {"n": n}} for n, case in enumerate(make_cases(9))])
        self.assert_output(self.run_record(), 2, "small:1b: excluded", "the field n")
        self.assertEqual(self.server.get_model_requests("small:1b"), [])

    def test_capability_key_excludes_model(self):
        self.update_requirements(capability="completion")
        self.assert_chosen(self.run_record(), "big:4b")

    def test_chat_settings_share_replies(self):
        example = {"report": "Oh", "expected": "bug"}
        other = {"examples": [example], "think": True, "options": {"top_k": 1}, "structured": True}
        self.update_requirements(
            variants={"a": {}, "b": other | {"prompt": "Is {report}?"}}, samples=2
        )
        self.assert_chosen(self.run_record(), "small:1b", "a")
        self.assertEqual(self.server.get_requested_texts("small:1b"), DEV_TEXTS + HELD_OUT_TEXTS)
        self.assertIs(self.get_entry("small:1b", "b")["eligible"], True)

    def test_too_many_options(self):
        self.update_requirements(labels=LABELS + [f"k{n}" for n in range(57)])
        for request_count in 1, 0:
            result = self.run_record()
            self.assert_chosen(result, "big:4b")
            self.assert_output(result, 0, "small:1b: excluded", "at most 52")
            requests = [path for path, _ in self.server.log if path == "/v1/systemone"]
            self.assertEqual(len(requests), request_count)

    def test_long_state_is_incomplete(self):
        too_long = make_error_handler(413, "text and schema must not exceed 64 KiB")
        self.small.handlers = {DEV_TEXTS[0]: too_long}
        self.assert_chosen(self.run_record(), "big:4b")
        self.assert_counts("small:1b", 8, 0, 1)

    def test_malformed_response_is_pending(self):
        self.small.handlers = {DEV_TEXTS[0]: lambda call: call.send({"answers": {"answer": 1}})}
        self.assert_undecided(self.run_record())

    def test_images_need_vision(self):
        (self.directory / "a.png").write_bytes(make_png(1))
        self.write_cases([make_cases(1)[0] | {"images": ["a.png"]}, *make_cases(9)[1:]])
        self.assert_none_qualifies(self.run_record())
        self.small.show_overrides = {"capabilities": ["decision", "vision"]}
        self.assert_chosen(self.run_record(), "small:1b")
        images = self.server.find_request(DEV_TEXTS[0])["images"]
        self.assertEqual(list(map(base64.b64decode, images)), [make_png(1)])


class VariantTest(TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.update_requirements(variants={"plain": {}, "hint": {"system_prompt": "A hint."}})

    def require_hint(self, model, *numbers):
        for text, incorrect_handler in make_incorrect_handlers(*numbers).items():
            model.handlers[text] = lambda call, incorrect_handler=incorrect_handler: (
                reply_correctly if "hint" in call.system else incorrect_handler
            )(call)

    def test_choice_across_variants(self):
        self.require_hint(self.small, 0)
        self.assert_chosen(self.run_record(), "small:1b", "hint")
        self.assertEqual(self.decision["request"]["messages"][0]["content"], "A hint.")
        self.assertEqual([e["eligible"] for e in self.decision["candidates"]], [1, 1, 0, 1])
        self.assertEqual(self.server.get_loaded_names(), ["small:1b", "big:4b"])

    def test_tie_prefers_earlier_variant(self):
        self.assert_chosen(self.run_record(), "small:1b", "plain")
        before = self.decision["inputs"]
        self.update_requirements(variants={"hint": {"system_prompt": "A hint."}, "plain": {}})
        self.assert_chosen(self.run_cli(), "small:1b", "hint")
        self.assertNotEqual(self.decision["inputs"], before)

    def test_unsupported_variant_skipped(self):
        self.big.show_overrides = THINKING_CAPABILITIES
        self.update_requirements(
            variants={"plain": {}, "deep": {"think": True}, "short": {"output_tokens": 8}}
        )
        self.assert_chosen(self.run_record(), "small:1b", "plain")
        pairs = [(e["tag"], e["variant"]) for e in self.decision["candidates"]]
        self.assertEqual((len(pairs), ("small:1b", "deep") in pairs), (5, False))
        self.assertEqual(self.server.get_loaded_names(), ["small:1b", "big:4b", "big:4b"])
        self.assertEqual(self.notes, "")

    def test_only_unsupported_variant(self):
        self.update_requirements(variants={"plain": {}, "deep": {"think": True}})
        self.assert_output(self.run_record("--only", "deep"), 1, "deep", "can think")
        self.assertEqual(self.server.get_loaded_names(), [])

    def test_added_variant_reuses_replies(self):
        self.update_requirements(variants=None)
        self.run_record()
        self.update_requirements(
            variants={"a": {}, "b": {"prompt": "{report} "}, "c": {"prompt": "{report} "}}
        )
        self.assert_chosen(self.run_record(), "small:1b", "a")
        self.assertEqual(
            self.server.get_requested_texts("small:1b"),
            [text + " " for text in DEV_TEXTS + HELD_OUT_TEXTS],
        )

    def test_only_filters_configurations(self):
        self.assert_undecided(self.run_record("--only", "hint", "BIG:4b"))
        self.assertEqual(self.server.get_requested_texts(), DEV_TEXTS + HELD_OUT_TEXTS)
        self.assertEqual(self.get_entry("big:4b", "hint")["development"]["pass"], 9)
        self.assert_chosen(self.run_record("--only", "small:1b"), "small:1b", "plain")
        self.assertEqual(self.server.get_model_requests("big:4b"), [])

    def test_only_unknown_name(self):
        self.assert_output(self.run_record("--only", "hnt"), 1, '"hint"')

    def test_stop_early_loads_once(self):
        self.update_requirements(development_passes_required=8)
        self.require_hint(self.small, 0)
        self.assert_chosen(self.run_record("--stop-early"), "small:1b", "hint")
        self.assertEqual(
            (self.server.get_loaded_names(), len(self.server.get_requested_texts())),
            (["small:1b"], 21),
        )


class ImageTest(TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.big.show_overrides = VISION_CAPABILITIES
        (self.directory / "a.png").write_bytes(make_png(1))
        self.set_image("a.png")

    def set_image(self, path):
        self.write_cases([make_cases(9)[0] | {"images": [path]}, *make_cases(9)[1:]])

    def test_images_sent_to_vision_models(self):
        self.assert_chosen(self.run_record(), "big:4b")
        images = self.server.find_request(DEV_TEXTS[0])["messages"][-1]["images"]
        self.assertEqual(list(map(base64.b64decode, images)), [make_png(1)])
        self.assertEqual(self.server.get_model_requests("small:1b"), [])

    def test_image_identified_by_content(self):
        self.run_record()
        (self.directory / "a.png").rename(self.directory / "b.png")
        self.set_image("b.png")
        self.assert_chosen(self.run_cli(), "big:4b")
        (self.directory / "b.png").write_bytes(make_png(2))
        self.run_record()
        self.assertEqual(self.server.get_requested_texts(), DEV_TEXTS[:1])

    def test_invalid_image_rejected(self):
        outside = self.make_directory() / "secret.png"
        outside.write_bytes(make_png(3))
        (self.directory / "webp.png").write_bytes(WEBP)
        relative = os.path.relpath(outside, self.directory)
        for path in str(outside), relative, "gone.png", "a\0.png", "webp.png":
            with self.subTest(path=path):
                self.set_image(path)
                self.assert_rejected("case d0", ".png")


# ==== The run log =================================================================================


class StoredDirectoryTest(CliTestCase):
    """Directories that released versions recorded against the fake server, with their decisions."""

    def test_decision_reproduced(self):
        def summarize_decision(decision):
            keys = ("tag", "eligible", "development", "held_out", "median_reply_ms")
            counts = [[entry[key] for key in keys] for entry in decision["candidates"]]
            choice = [decision.get(key) for key in ("chosen", "variant", "min_confidence")]
            return json.dumps([choice, decision["request"], counts])

        self.enterContext(mock.patch.object(sys, "path", list(sys.path)))
        self.server.install_models(
            Model("small:1b"), Model("big:4b", 400 * MB), Model("last:9b", 900 * MB)
        )
        directories = sorted((REPOSITORY / ".ci" / "stored").glob("*/*"))
        self.assertEqual(len(directories), 18)
        for stored in directories:
            with self.subTest(stored.name):
                self.directory = copy_directory(stored, self.make_directory() / "copy")
                self.machine = self.read_observations("runtime")[-1]["machine"]
                before = summarize_decision(self.decision)
                observations = self.read_json(sm.RUN_LOG)["observations"]
                flags = ["--stop-early"] if stored.name == "stopped-early" else []
                for command in ["decide"], ["record", *flags]:
                    self.assertEqual(self.run_cli(*command).code, 0)
                    self.assertEqual(summarize_decision(self.decision), before)
                self.assertEqual(self.server.get_model_requests(), [])
                self.assertIn(self.run_record("--again").code, (0, 2))
                now = self.read_json(sm.RUN_LOG)["observations"]
                self.assertEqual(now[: len(observations)], observations)
                self.server.clear_log()

    def test_import_requests_only_new_case(self):
        self.enterContext(mock.patch.object(sys, "path", list(sys.path)))
        self.server.install_models(Model("small:1b"), Model("big:4b", 400 * MB))
        for stored in sorted((REPOSITORY / ".ci/stored/format-2").iterdir()):
            with self.subTest(stored.name):
                self.directory = copy_directory(stored, self.make_directory() / "copy")
                self.machine = self.read_observations("runtime")[-1]["machine"]
                old = self.read_json(sm.DEVELOPMENT)["cases"]
                rows = []
                for case in [*old, old[0] | {"report": "bug new\n\nSeen once."}]:
                    cells = {"text": case["report"]}
                    if stored.name == "joined-columns":
                        cells = dict(
                            zip(("title", "body"), case["report"].split("\n\n"), strict=True)
                        )
                    answer = case["expected"]
                    rows.append(cells | (answer if isinstance(answer, dict) else {"label": answer}))
                (self.directory / "more.jsonl").write_text(format_json_lines(rows))
                flags = ["--sample=99"] if stored.name == "sampled-import" else []
                self.assert_output(self.run_cli("import", self.directory / "more.jsonl", *flags), 0)
                self.assertEqual(self.read_json(sm.DEVELOPMENT)["cases"][: len(old)], old)
                self.assertIn(self.run_record().code, (0, 2, 4))
                self.assertEqual(set(self.server.get_requested_texts()), {"bug new\n\nSeen once."})

    def test_format_1_import_doubles_no_case(self):
        for stored in sorted((REPOSITORY / ".ci/stored/format-1").iterdir()):
            with self.subTest(stored.name):
                self.directory = copy_directory(stored, self.make_directory() / "copy")
                old = [*self.read_json(name)["cases"] for name in sm.CASE_FILES]
                rows = [*old, old[0] | {"id": "new", "report": "new"}]
                (self.directory / "more.jsonl").write_text(format_json_lines(rows))
                self.assert_output(self.run_cli("import", self.directory / "more.jsonl"), 0)
                cases = [*self.read_json(name)["cases"] for name in sm.CASE_FILES]
                self.assertCountEqual(cases, rows)

    def test_import_uses_stored_answer_schema(self):
        items = [{"count": 2, "name": "tea"}]
        for name, cell, expected in [
            ("lists", "docs, ui", ["docs", "ui"]),
            ("line-items", [{"name": "tea", "count": "2"}], items),
            ("boolean", "No", False),
        ]:
            with self.subTest(name):
                self.directory = copy_directory(
                    REPOSITORY / ".ci/stored/format-2" / name, self.make_directory() / "copy"
                )
                (self.directory / "more.jsonl").write_text(
                    format_json_lines([{"text": "new", "label": cell}])
                )
                self.assert_output(self.run_cli("import", self.directory / "more.jsonl"), 0)
                cases = (
                    self.read_json(sm.DEVELOPMENT)["cases"] + self.read_json(sm.HELD_OUT)["cases"]
                )
                answers = {case["report"]: case["expected"] for case in cases}
                self.assertEqual(answers["new"], {"label": expected})

    def test_import_uses_stored_sample_rate(self):
        """The directory holds 12 cases sampled from 27 rows, so 54 new rows add 24 cases."""
        self.directory = copy_directory(
            REPOSITORY / ".ci/stored/format-2/sampled-import", self.make_directory() / "copy"
        )
        (self.directory / "more.csv").write_text(make_csv(84, start=30))
        self.assert_output(self.run_cli("import", self.directory / "more.csv"), 0)
        cases = self.read_json(sm.DEVELOPMENT)["cases"] + self.read_json(sm.HELD_OUT)["cases"]
        self.assertEqual(len(cases), 36)

    def test_format_1_reply_outlives_failure(self):
        self.directory = copy_directory(
            REPOSITORY / ".ci/stored/format-1/plain-labels", self.make_directory() / "c"
        )
        document = self.read_json(sm.RUN_LOG)
        fault = self.read_observations("reply")[-12] | {"failure": "HTTP 500", "text": ""}
        document["observations"] += [fault, self.read_observations("sighting")[-1]]
        self.write_json(sm.RUN_LOG, document)
        self.assert_chosen(self.run_cli(), "big:4b")


class RecordedTestCase(TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.assert_chosen(self.run_record(), "small:1b")

    def add_case(self):
        self.write_cases(make_cases(10), make_cases(3, "held"))
        self.update_requirements(development_passes_required=10)


class ReplyReuseTest(RecordedTestCase):
    def test_unchanged_inputs(self):
        before = read_files(self.directory)
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(
            (self.server.get_model_requests(), read_files(self.directory)), ([], before)
        )

    def test_added_case(self):
        self.add_case()
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual((self.server.get_requested_texts(), self.notes), (["bug dev 9"] * 2, ""))

    def test_added_candidate(self):
        self.set_candidates(self.big, self.small, Model("tiny:1", 1))
        self.assert_undecided(self.run_cli())
        self.assert_chosen(self.run_record(), "tiny:1")
        self.assertEqual({body["model"] for body in self.server.get_model_requests()}, {"tiny:1"})

    def test_criteria_reevaluated_offline(self):
        self.server.clear_log()
        self.write_cases([make_cases(9)[0] | {"expected": "feature"}, *make_cases(9)[1:]])
        self.assert_none_qualifies(self.run_cli())
        self.write_cases(make_cases(9))
        for key, value in {
            "median_reply_ms_limit": 99,
            "licenses": ["MIT"],
            "reply_ceiling_ms": 99,
        }.items():
            with self.subTest(key=key, value=value):
                self.update_requirements(**{key: value})
                self.assert_none_qualifies(self.run_cli())
                self.update_requirements(**{key: None})
        self.assertEqual(self.server.log, [])

    def test_request_edit_invalidates_replies(self):
        original = self.read_json(sm.REQUIREMENTS)
        for change in [
            {"system_prompt": "Sort it."},
            {"prompt": "{report}?"},
            {"history": make_messages("x")},
            {"examples": [{"report": "x", "expected": "bug"}]},
            {"options": {"temperature": 0.5}},
            {"context_tokens": 1024},
            {"output_tokens": 8},
            {"structured": True},
        ]:
            with self.subTest(change):
                self.write_json(sm.REQUIREMENTS, original | change)
                self.assert_undecided(self.run_cli())
                self.write_json(sm.REQUIREMENTS, original)
                self.assert_chosen(self.run_cli(), "small:1b")

    def test_changed_pin(self):
        self.set_candidates(
            self.big, Model("small:1b", handlers=make_incorrect_handlers(0), digest="e" * 64)
        )
        self.assert_undecided(self.run_cli())
        self.assert_chosen(self.run_record(), "big:4b")
        self.pin_models(self.big, self.small)
        self.assert_chosen(self.run_cli(), "small:1b")

    def test_changed_ollama_version(self):
        for version, request_count in ("0.35.0", 24), ("0.24.0", 0):
            self.server.version = version
            self.assert_chosen(self.run_record(), "small:1b")
            self.assertEqual(len(self.server.get_requested_texts()), request_count)

    def test_changed_machine(self):
        self.machine = {"cpus": "999 CPUs"}
        self.assertEqual(self.run_cli("--check").code, 0)
        self.run_record()
        self.assertEqual(len(self.server.get_requested_texts()), 24)

    def test_mac_processor_identity(self):
        for processor, request_count in (
            ("arm", 24),
            ("Apple M1", 0),
            ("Apple M4", 24),
            ("Apple M1", 0),
        ):
            self.machine = {"system": "Darwin", "processor": processor}
            self.assert_chosen(self.run_record(), "small:1b")
            self.assertEqual(len(self.server.get_requested_texts()), request_count)

    def test_mac_processor_lookup(self):
        answer = subprocess.CompletedProcess([], 0, "Apple M4\n")
        with (
            mock.patch("platform.system", lambda: "Darwin"),
            mock.patch("subprocess.run", return_value=answer),
            mock.patch("pathlib.Path.read_text", side_effect=OSError),
        ):
            self.assertEqual(sm.detect_machine()["processor"], "Apple M4")

    def test_metadata_edit_keeps_replies(self):
        self.pin_models(self.big, Model("Library/Small:1B", digest=self.small.digest))
        self.write_cases([case | {"id": f"new-{case['id']}"} for case in make_cases(9)])
        self.assert_chosen(self.run_record("--hardware", "A test box"), "Library/Small:1B")
        self.assertEqual(self.server.get_model_requests(), [])
        self.assert_output(self.run_record(), 0, "A test box")

    def test_same_digest_shares_replies(self):
        self.delete_run_log()
        self.set_candidates(Model("twin:1", digest=self.small.digest), self.small)
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(self.server.get_requested_texts(), DEV_TEXTS + HELD_OUT_TEXTS)

    def test_run_log_one_observation_per_line(self):
        text = (self.directory / sm.RUN_LOG).read_bytes().decode()
        self.assertEqual(len(text.split("\n")), len(self.read_json(sm.RUN_LOG)["observations"]) + 3)

    def test_run_log_omits_private_data(self):
        text = (self.directory / sm.RUN_LOG).read_bytes().decode()
        for word in (
            "/home",
            self.directory.name,
            "127.0.0.1",
            f'"{socket.gethostname()}"',
            "pass",
            "\r",
        ):
            with self.subTest(word=word):
                self.assertNotIn(word, text)

    def test_run_log_reply_format(self):
        reply = {"kind": "reply", "hash": mock.ANY, "case": "d0", "ms": 100, "text": "bug"}
        reply |= {"done_reason": "stop", "prompt_tokens": 27, "output_tokens": 2}
        self.assertIn(reply | {"server_ms": 349.7}, self.read_observations("reply"))


class MissingModelTest(RecordedTestCase):
    def test_results_survive_deletion(self):
        self.server.uninstall_models(self.small)
        self.assert_chosen(self.run_record("--again"), "small:1b")
        self.assertIn("ollama pull small:1b", self.notes)
        self.assert_output(self.run_record("--again", "small:1b"), 1, "small:1b")

    def test_deleted_model_with_pending_case(self):
        self.server.uninstall_models(self.small)
        self.add_case()
        self.assert_output(self.run_record(), 3, "ollama pull small:1b", "pin --remove small:1b")
        self.run_cli("pin", "--remove", "small:1b")
        self.assert_chosen(self.run_cli(), "big:4b")

    def test_all_deleted_with_edited_prompt(self):
        self.server.uninstall_models(self.small, self.big)
        self.update_requirements(system_prompt="Sort it.")
        self.assert_undecided(self.run_record())

    def test_summary_counts_available_candidates(self):
        self.server.uninstall_models(self.small)
        self.machine = {"cpus": "999 CPUs"}
        self.server.version = "0.35.0"
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertIn("1 of 2", self.decision["summary"])

    def test_candidate_restored_with_runtime(self):
        self.server.uninstall_models(self.small)
        self.server.version = "0.35.0"
        self.run_record()
        self.server.version = "0.24.0"
        self.add_case()
        self.assert_undecided(self.run_record())


class RemeasurementTest(InterruptMixin, RecordedTestCase):
    def interrupt_remeasurement(self):
        self.small.handlers = {DEV_TEXTS[4]: self.interrupt_request}
        self.assertEqual(self.run_record("--again").code, 130)
        self.small.handlers = {}

    def test_again_supersedes_replies(self):
        before = self.read_json(sm.RUN_LOG)["observations"]
        self.small.handlers = make_incorrect_handlers(0)
        self.assert_chosen(self.run_record("--again"), "big:4b")
        self.assertEqual(self.server.get_loaded_names(), ["big:4b", "small:1b"])
        self.assertEqual(self.read_json(sm.RUN_LOG)["observations"][: len(before)], before)
        self.small.handlers = {}
        self.assert_chosen(self.run_record("--again", "SMALL:1b"), "small:1b")
        self.assertEqual(self.server.get_model_requests("big:4b"), [])

    def test_again_with_failing_model(self):
        out_of_memory = make_error_handler(500, "out of memory")
        for texts, second_flags in itertools.product(
            [[LOAD], DEV_TEXTS + HELD_OUT_TEXTS], [[], ["--again"]]
        ):
            with self.subTest(texts=texts, second_flags=second_flags):
                self.small.handlers = dict.fromkeys(texts, out_of_memory)
                self.assert_undecided(self.run_record("--again"))
                self.assertIn("out of memory", self.notes)
                self.assert_chosen(self.run_record(*second_flags), "big:4b")
                self.small.handlers = {}
                self.assert_chosen(self.run_record("--again"), "small:1b")

    def test_again_resumes_after_interrupt(self):
        self.interrupt_remeasurement()
        self.assert_undecided(self.run_cli())
        self.assertIn("--again", self.run_record("--again").err)
        self.assertEqual(self.server.get_requested_texts(), DEV_TEXTS[4:] + HELD_OUT_TEXTS)
        self.assertNotIn("--again", self.run_record("--again").err)
        self.assertEqual(self.server.get_requested_texts(), (DEV_TEXTS + HELD_OUT_TEXTS) * 2)

    def test_again_named_model_after_interrupt(self):
        self.interrupt_remeasurement()
        self.assert_chosen(self.run_record("--again", "big:4b"), "small:1b")
        self.assertEqual(self.server.get_requested_texts("big:4b"), DEV_TEXTS + HELD_OUT_TEXTS)


class CheckFlagTest(RecordedTestCase):
    def test_check_ignores_line_endings(self):
        saved = self.directory / sm.DECISION
        saved.write_bytes(saved.read_bytes().replace(b"\n", b"\r\n"))
        self.assertEqual(self.run_cli("--check").code, 0)

    def test_check_stale_decision(self):
        self.update_requirements(median_reply_ms_limit=1)
        before = read_files(self.directory)
        self.assert_output(self.run_cli("--check"), 1, '"small:1b" -> null', "inputs.requirements")
        self.assertEqual(read_files(self.directory), before)

    def test_check_exit_code(self):
        for change, code in ({"median_reply_ms_limit": 1}, 2), ({"system_prompt": "New."}, 3):
            self.update_requirements(**change)
            self.assertEqual([self.run_cli().code, self.run_cli("--check").code], [code, code])

    def test_check_with_uncompacted_journal(self):
        lines = [json.dumps(entry) + "\n" for entry in self.read_json(sm.RUN_LOG)["observations"]]
        (self.directory / sm.JOURNAL).write_text("".join(lines))
        self.delete_run_log()
        self.assert_chosen(self.run_cli(), "small:1b")
        self.assert_output(self.run_cli("--check"), 1, sm.JOURNAL)
        self.run_record()
        self.assertEqual(self.run_cli("--check").code, 0)


class StatefulPropertyTest(InterruptMixin, CliTestCase):
    """Random sequences of edits, faults and recordings, with chat and decision models."""

    TAGS = ("a:1", "b:1", "c:1")

    def make_model(self, tag, digest):
        rng = random.Random(digest)
        size = rng.randint(1, 3) * 50 * MB
        memory = rng.choice((100, 200, 300)) * MB
        model = Model(tag, size, memory=memory, digest=digest, default_handler=self.reply_to_case)
        model.show_overrides = DECISION_CAPABILITIES if tag == "c:1" else {}
        return model

    def reply_to_case(self, call):
        request_key = (call.model.digest, call.server.version, call.system, call.text)
        rng = random.Random(str([request_key, self.reply_revisions[request_key]]))
        label = call.text.split()[0] if rng.random() < 0.85 else "other"
        make_label_handler(label, ms=rng.choice((100, 150, 200, 300)))(call)

    def pull_model(self, tag):
        self.server.install_models(self.make_model(tag, f"{self.rng.getrandbits(256):064x}"))

    def read_pins(self):
        return {
            entry["tag"]: entry["digest"] for entry in self.read_json(sm.CANDIDATES)["candidates"]
        }

    def is_installed(self, tag):
        return tag in self.server.models and self.server.models[tag].digest == self.read_pins().get(
            tag
        )

    def reset_state(self, seed):
        self.rng = random.Random(seed)
        self.reply_revisions = Counter()
        self.reference_choices = {}  # by every input that a reference recording depends on
        self.requested_by_version = {"0.24.0": set(), "0.35.0": set()}
        self.missing = set()  # the pins that the latest recording did not find installed
        self.server.version = self.recorded_version = "0.24.0"
        for path in self.directory.iterdir():
            path.unlink()
        for tag in self.TAGS:
            self.pull_model(tag)
        self.run_cli("pin", *self.TAGS)
        self.write_cases(make_cases(6), make_cases(1, "held"))
        self.write_json(sm.REQUIREMENTS, {"labels": LABELS, "system_prompt": "A"})
        self.update_requirements(**make_random_criteria(self.rng, 6))

    def apply_random_edit(self):
        rng = self.rng
        tag = rng.choice(self.TAGS)
        variants = rng.choice([None, {"x": {}, "y": {"system_prompt": "B"}}])
        changes = [
            lambda: self.update_requirements(system_prompt=rng.choice("AB")),
            lambda: self.update_requirements(variants=variants),
            lambda: self.update_requirements(**make_random_criteria(rng, 6)),
            lambda: self.write_cases(make_cases(rng.randint(6, 8)), make_cases(1, "held")),
            lambda: self.server.models.pop(tag, None),
            lambda: self.pull_model(tag),
            lambda: self.run_cli("pin", tag),
            lambda: len(self.read_pins()) > 1 and self.run_cli("pin", "--remove", tag),
            lambda: setattr(self.server, "version", rng.choice(list(self.requested_by_version))),
        ]
        rng.choice(changes)()

    def inject_fault(self):
        """Inject a random fault. Error texts are unique, since a repeated error resolves a case."""
        rng = self.rng
        if not self.server.models:
            return
        model = rng.choice(list(self.server.models.values()))
        failure = make_error_handler(500, "".join(rng.choices("abcdefghij", k=12)))

        def stop_server(call):
            self.server.is_down = True
            drop_connection(call)

        def change_digest(call):
            self.pull_model(model.name)
            make_reply_handler("other")(call)

        faults = [
            {rng.choice([LOAD, WARM_UP, *DEV_TEXTS[:6]]): failure},
            dict.fromkeys(DEV_TEXTS, failure),
            {LOAD: make_error_handler(503, "busy")},
            {rng.choice(DEV_TEXTS[:6]): stop_server},
            {rng.choice(DEV_TEXTS[:6]): change_digest},
        ]
        model.handlers = rng.choice(faults)

    def run_random_record(self):
        rng = self.rng
        tag = rng.choice(list(self.read_pins()))
        flags = rng.choice(
            [[], [], ["--limit", "3"], ["--again"], ["--only", tag], ["--again", tag]]
        )
        if flags == ["--again", tag] and self.is_installed(tag) and not self.is_unfinished():
            self.change_replies(tag)
        flags += rng.choice([[], ["--stop-early"]])
        if rng.random() < 0.4:
            self.inject_fault()
        if rng.random() < 0.25:
            self.ticks_to_interrupt = rng.randint(1, 70)
        self.run_tracked_record(*flags)

    def is_unfinished(self):
        remeasurements = (
            self.read_observations("again") if (self.directory / sm.RUN_LOG).exists() else []
        )
        return bool(remeasurements) and remeasurements[-1]["running"]

    def change_replies(self, tag):
        """Change the replies of model `tag` to the current requests, as `--again` would detect."""
        requirements = self.read_json(sm.REQUIREMENTS)
        systems = (
            {requirements["system_prompt"], "B"}
            if "variants" in requirements
            else {requirements["system_prompt"]}
        )
        for system, case in itertools.product(systems, self.read_json(sm.DEVELOPMENT)["cases"]):
            self.reply_revisions[
                self.read_pins()[tag], self.server.version, system, case["report"]
            ] += 1

    def run_tracked_record(self, *flags):
        present = {pin: self.is_installed(pin[0]) for pin in self.read_pins().items()}
        result = self.run_record(*flags)
        if result.code != 1:
            self.recorded_version = self.server.version
            self.missing -= present.keys()
            self.missing |= {pin for pin in present if not present[pin]}
            loads = [body for body in self.server.get_model_requests() if body["keep_alive"]]
            self.requested_by_version[self.server.version] |= {body["model"] for body in loads}
        self.ticks_to_interrupt = -1
        self.server.is_down = False
        self.server.resident.clear()
        self.server.unloading.clear()
        for model in self.server.models.values():
            model.handlers = {}
        return result

    def get_reference_choice(self):
        """Return the memoized result of one full, fault-free recording of the available pins."""
        requested_tags = self.requested_by_version[self.recorded_version]
        pins = [
            pin
            for pin in self.read_pins().items()
            if pin[0] in requested_tags or pin not in self.missing
        ]
        inputs = [
            (self.directory / name).read_bytes() for name in (sm.REQUIREMENTS, sm.DEVELOPMENT)
        ]
        key = (self.recorded_version, *inputs, *pins, frozenset(self.reply_revisions.items()))
        if key not in self.reference_choices:
            self.reference_choices[key] = self.record_reference(pins)
        return self.reference_choices[key]

    def record_reference(self, pins):
        """Return the exit code, tag and variant of recording `pins` in an empty directory."""
        directory = self.directory
        server = self.server
        self.directory = self.reference_directory
        self.server = self.reference_server
        self.server.version = self.recorded_version
        for name in sm.REQUIREMENTS, sm.DEVELOPMENT:
            shutil.copy(directory / name, self.directory)
        (self.directory / sm.RUN_LOG).unlink(missing_ok=True)
        self.set_candidates(*(self.make_model(*pin) for pin in pins))
        code = self.run_record("--base-url", self.server.url).code
        choice = (code, self.decision["chosen"], self.decision["variant"])
        self.directory = directory
        self.server = server
        return choice

    def test_verdict_matches_reference_recording(self):
        self.reference_directory = self.make_directory()
        self.reference_server = start_server(self)
        codes = Counter()
        first = int(os.environ.get("FIRST_SEQUENCE", "0"))
        for seed in range(first, first + int(os.environ.get("SEQUENCES", "20"))):
            with self.subTest(seed=seed):
                self.reset_state(seed)
                for step in range(10):
                    if step == 0 or self.rng.random() < 0.5:
                        self.run_random_record()
                    else:
                        self.apply_random_edit()
                    code = self.run_cli().code % 4  # exit code 4 is also a choice
                    codes[code] += 1
                    if code in (0, 2):
                        choice = (code, self.decision["chosen"], self.decision["variant"])
                        self.assertEqual(
                            choice, self.get_reference_choice(), f"seed {seed}, step {step}"
                        )
                self.server.install_models(
                    *(self.make_model(*pin) for pin in self.read_pins().items())
                )
                self.assertIn(
                    self.run_tracked_record().code, (0, 2, 4), f"seed {seed} ends undecided"
                )
        self.assertGreater(min(codes[0], codes[2], codes[3]), 10)


# ==== Grading =====================================================================================


class GradingTest(OutcomeMixin, TwoModelTestCase):
    def test_label_exact_match(self):
        texts = [" bug\n", "Question", "feature.", "feature", "It is a question"]
        reasons = ["MISSPELLED", "MISSPELLED", "INCORRECT", "INVALID_VALUE"]
        expected = [("pass", "CORRECT")] + [("fail", reason) for reason in reasons]
        self.assertEqual(self.record_outcomes(*map(make_reply_handler, texts)), expected)

    def test_any_of_labels(self):
        either = [case | {"expected": ["bug", "question"]} for case in make_cases(3)]
        self.write_cases(either + make_cases(9)[3:])
        actual = self.record_outcomes(
            make_reply_handler("question"), make_reply_handler("bug"), make_reply_handler("feature")
        )
        self.assertEqual([status for status, _ in actual], ["pass", "pass", "fail"])

    def test_model_fault_is_incomplete(self):
        call = {"content": "feature", "tool_calls": [{"function": {"name": "f"}}]}
        replies = {
            make_reply_handler("bug", done_reason="length"): "OUTPUT_LIMIT",
            make_reply_handler("", thinking="Hmm", done_reason="length"): "THINKING_LIMIT",
            make_reply_handler("", message=call): "TOOL_CALL",
            make_reply_handler("bug", done=False, done_reason=None, eval_count=None): "ABORTED",
            make_error_handler(500, "prediction aborted, token repeat limit reached"): "ABORTED",
            make_reply_handler(
                "question", done_reason="length", prompt_eval_count=2040
            ): "PROMPT_TOO_LONG",
            make_reply_handler("feature", prompt_eval_count=2049): "PROMPT_TOO_LONG",
            make_reply_handler(" "): "EMPTY",
            make_reply_handler("", thinking="bug"): "ONLY_THINKING",
        }
        expected = [("incomplete", reason) for reason in replies.values()]
        self.assertEqual(self.record_outcomes(*replies), expected)
        self.assert_chosen(self.run_record(), "big:4b")
        self.assert_counts("small:1b", 0, 0, 9)
        self.assertEqual(self.server.get_model_requests(), [])

    def test_empty_replies_stop_model(self):
        self.small.default_handler = make_reply_handler("")
        for expected_texts in DEV_TEXTS[:3], []:
            self.assert_chosen(self.run_record(), "big:4b")
            self.assertEqual(self.server.get_requested_texts("small:1b"), expected_texts)
            self.assertIn('"think": "low"', self.notes)

    def test_unenforced_schema_detected(self):
        for structured, texts in [
            (True, ["bug", '["question"]', '{"label": "feature"}', '"bug"', '{"answer": "x"}']),
            (True, ['{"answer": null}', '{"answer": "x", "answer": "question"}']),
            ("label", ["bug", '{"answer": "question"}', '"x"', "null"]),
        ]:
            with self.subTest(structured=structured, texts=texts):
                self.delete_run_log()
                self.update_requirements(structured=structured)
                self.assertEqual(
                    set(self.record_outcomes(*map(make_reply_handler, texts))),
                    {("fail", "SCHEMA_IGNORED")},
                )
                self.assertIn(sm.Reason.SCHEMA_IGNORED.value, self.notes)

    def test_hint_requires_majority_cause(self):
        self.small.handlers = {
            DEV_TEXTS[0]: make_reply_handler("Bug"),
            DEV_TEXTS[1]: make_reply_handler("Question"),
            **make_incorrect_handlers(2),
        }
        self.run_record()
        self.assertIn("structured", self.notes)
        self.small.handlers |= make_incorrect_handlers(3)
        self.run_record("--again")
        self.assertEqual(self.notes, "")

    def test_unexpected_thinking_warning(self):
        self.small.handlers = {DEV_TEXTS[0]: make_reply_handler("bug", thinking="Hmm")}
        self.run_record()
        self.assertRegex(self.notes, "^small:1b: thinks")

    def test_missing_thinking_warning(self):
        self.small.handlers = {DEV_TEXTS[0]: make_reply_handler("bug", thinking="Hmm")}
        self.small.show_overrides = self.big.show_overrides = THINKING_CAPABILITIES
        self.big.default_handler = make_reply_handler("bug")
        self.update_requirements(think=True)
        self.run_record()
        self.assertRegex(self.notes, "^big:4b: never")


class ValueMatchingTest(unittest.TestCase):
    def is_match(self, kind, predicted, expected):
        return sm.Field("x", kind).is_correct(predicted, expected)

    def test_matching_values(self):
        for row in [
            ("text", "José", "Jose"),
            ("text", "O\u2019Brien", "O'Brien"),
            ("text", "Cafe\u0301", "Café"),
            ("text", "  ACME\xa0 ltd.", "Acme Ltd"),
            ("text", "AB 123", "AB123"),
            ("text", "YILMAZ", "Yılmaz"),
            ("text", "DİYARBAKIR", "Diyarbakır"),
            ("text", "\uff13階。", "3階"),
            ("text", "ｶﾞｽ", "ガス"),
            ("text", "Duc, Lodz", "Đức, Łódź"),
            ("text", "दिल्ली।", "दिल्ली"),
            ("text", "Nguyen Hưng", "Nguyễn Hưng"),
            ("text", "שָׁלוֹם", "שלום"),
            ("similar", "Jose Garcias", "José García"),
            ("number", "13.5%", 13.5),
            ("number", "\uff11\uff13\uff05", 13),
            ("number", "₹250", 250),
            ("date", "\uff12\uff10\uff12\uff16-03-04", "2026-03-04"),
            ("boolean", False, False),
            ("text", None, None),
            ("text", "", None),
            ("date", " ", None),
            ("text", "b", ["a", "b"]),
            ("text", None, ["a", None]),
            ("similar", "blue mug", "Blue mugs"),
            ("similar", "Mario Rossi", "Maria Rossi"),
            ("number", ".5", 0.5),
            ("number", 24.0, 24),
            ("number", "24", 24),
            ("number", "$1,250.10", 1250.1),
            ("number", "-$5", -5),
            ("number", "5 €", 5),
            ("number", 0, 0),
            ("number", 0.1, "0.10"),
            ("date", "March 4, 2026", "2026-03-04"),
            ("date", "4th of Mar. 2026", "2026-03-04"),
            ("date", "Friday, 4 Sept 2026", "September 4 2026"),
        ]:
            with self.subTest(row):
                self.assertTrue(self.is_match(*row))

    def test_mismatching_values(self):
        for row in [
            ("number", "-$5", 5),
            ("number", "$5€", 5),
            ("number", "2 dozen", 2),
            ("number", "2 dozen", None),
            ("number", "12,50", 1250),
            ("number", "0,500", 500),
            ("number", "10-12", 10),
            ("number", "1/2", 0.5),
            ("number", 0.004, 0.001),
            ("number", [3, 5], 3),
            ("number", 0, None),
            ("number", None, 0),
            ("number", True, 1),
            ("number", 9007199254740993, 9007199254740992),
            ("similar", "ORD-2026-0042", "ORD-2026-0043"),
            ("similar", "mugs", "rugs"),
            ("text", "blue mug", "blue mugs"),
            ("text", "1 2", "12"),
            ("text", "が", "か"),
            ("text", "Hưng", "Hùng"),
            ("similar", "Hưng", "Hùng"),
            ("text", "péche", "peché"),
            ("text", "कल", "काल"),
            ("text", "10²", "102"),
            ("number", "13.5%", 0.135),
            ("boolean", 0, False),
            ("boolean", None, False),
            ("boolean", "true", True),
            ("text", "", "a"),
            ("text", "null", None),
            ("text", ["a"], "a"),
            ("date", "03/04/2026", "2026-03-04"),
            ("date", "03/04/2026", "2026-04-03"),
            ("date", "March 5, 2026", "2026-03-04"),
            ("date", "February 30, 2026", "2026-03-02"),
        ]:
            with self.subTest(row):
                self.assertFalse(self.is_match(*row))


class FieldTest(TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.fields = {"who": {"type": "text"}, "what": {"type": "similar"}}
        self.fields |= {"n": {"type": "number"}, "when": {"type": "date"}}
        self.fields |= {"rush": {"labels": ["yes", "no"]}}
        self.update_requirements(labels=None, fields=self.fields, development_passes_required=3)
        self.correct_answers = [
            {"who": "Ana", "what": "mugs", "n": n, "when": None, "rush": "no"} for n in range(3)
        ]
        self.set_expected({}, {}, {})
        self.set_replies(self.big, {}, {}, {})
        self.set_replies(
            self.small, {}, {"who": "mugs"}, {"n": None, "when": "2026-01-01", "rush": "yes"}
        )

    def set_expected(self, *changes):
        rows = zip(make_cases(3), self.correct_answers, changes, strict=True)
        self.write_cases([case | {"expected": correct | change} for case, correct, change in rows])

    def set_replies(self, model, *changes):
        for text, correct, change in zip(DEV_TEXTS, self.correct_answers, changes, strict=False):
            model.handlers[text] = make_reply_handler(json.dumps(correct | change))

    def test_case_requires_all_fields(self):
        self.assert_chosen(self.run_record(), "big:4b")
        self.assert_counts("small:1b", 1, 2, 0)
        correct = {
            name: counts["right"] for name, counts in self.get_entry("small:1b")["fields"].items()
        }
        self.assertEqual(correct, {"who": 2, "what": 3, "n": 2, "when": 2, "rush": 2})

    def test_best_ranked_by_correct_fields(self):
        self.set_replies(self.small, *[{"who": "Bo", "n": 7}] * 3)
        self.set_replies(self.big, *[{"n": 7}] * 3)
        self.assert_none_qualifies(self.run_record())
        self.assertRegex(self.decision["summary"], "best is big:4b")

    def test_field_order_is_input(self):
        self.run_record()
        before = self.decision["inputs"]
        self.update_requirements(fields=dict(sorted(self.fields.items())))
        self.assert_undecided(self.run_cli())
        self.assertNotEqual(self.decision["inputs"], before)

    def test_field_request_format(self):
        self.fields["who"]["description"] = "the buyer"
        answer = {"rush": "no", "when": "4 May 2026", "n": "$1,250", "what": "", "who": ["Bo", "B"]}
        self.update_requirements(
            fields=self.fields, examples=[{"report": "Hi", "expected": answer}]
        )
        self.run_record()
        request = self.server.find_request(DEV_TEXTS[0])
        system, _, example, _ = [message["content"] for message in request["messages"]]
        self.assertIn("who: the buyer", system)
        normalized = {"who": "Bo", "what": None, "n": 1250, "when": "2026-05-04", "rush": "no"}
        self.assertEqual(example, json.dumps(normalized))
        number = {"anyOf": [{"type": "number"}, {"type": "null"}]}
        self.assertEqual(request["format"]["properties"]["n"], number)

    def test_sorted_fields_warning(self):
        self.big.handlers[DEV_TEXTS[0]] = make_reply_handler(
            json.dumps(self.correct_answers[0], sort_keys=True)
        )
        self.run_record()
        self.assertRegex(self.notes, "^big:4b: .*sorted")
        self.update_requirements(fields=dict(sorted(self.fields.items())))
        self.run_record()
        self.assertEqual(self.notes, "")

    def test_invalid_expected_value(self):
        self.set_expected({"n": "2 dozen", "who": 5}, {"when": "03/04/2026"}, {"extra": 1})
        self.assert_rejected('"2 dozen"', "who is 5", "case d1", "case d2")


class ListFieldTest(TwoModelTestCase):
    TAGS = {"list": True, "labels": ["a", "b", "c"]}
    ITEMS = {"list": True, "fields": {"count": {"type": "number"}, "name": {"type": "text"}}}

    def make_items(self, **counts):
        return [{"count": count, "name": name} for name, count in counts.items()]

    def is_correct(self, entry, predicted, expected):
        written = {"system_prompt": "", "fields": {"x": entry}, "accuracy_target": 0.5}
        reply = json.dumps({"x": predicted})
        return sm.grade_answer(
            sm.parse_requirements(written).base, reply, {"x": expected}
        ).is_correct

    def test_list_matching(self):
        texts = {"list": True, "type": "text"}
        for entry, predicted, expected, passes in [
            (self.TAGS, ["b", "a"], ["a", "b"], True),
            (self.TAGS, ["a", "b", "a"], ["a", "b"], True),
            (self.TAGS, [], [], True),
            (self.TAGS, ["a"], ["a", "b"], False),
            (self.TAGS, ["a", "b", "c"], ["a", "b"], False),
            (self.TAGS, "a", ["a"], False),
            (self.TAGS, None, [], False),
            (self.TAGS, [["a"]], ["a"], False),
            (texts, ["bo.", "Jose"], ["José", "Bo"], True),
            (texts, ["Bo", "Bo", "Al"], ["Bo", "Al", "Al"], False),
            ({"list": True, "type": "number"}, [0], [1], False),
            (self.ITEMS, self.make_items(tea=1, Bun=2), self.make_items(bun=2, tea=1), True),
            (self.ITEMS, self.make_items(tea=None), self.make_items(tea=None), True),
            (self.ITEMS, self.make_items(tea=2, bun=1), self.make_items(bun=2, tea=1), False),
            (self.ITEMS, [{"name": "tea"}], self.make_items(tea=None), False),
        ]:
            with self.subTest(predicted):
                self.assertEqual(self.is_correct(entry, predicted, expected), passes)

    def test_list_matches_any_permutation(self):
        rng = random.Random(3)
        names = ["Hung", "Hùng", "Hưng", "Hừng"]
        for _ in range(300):
            predicted, expected = rng.choices(names, k=4), rng.choices(names, k=4)
            orders = itertools.permutations(predicted)
            passes = any(
                all(map(sm.is_same_text, order, expected, strict=True)) for order in orders
            )
            self.assertEqual(
                self.is_correct({"list": True, "type": "text"}, predicted, expected), passes
            )

    def test_list_comparisons_are_linear(self):
        expected = self.make_items(**{f"thing {n}": n for n in range(500)})
        for predicted in expected[::-1], [item | {"name": "x"} for item in expected]:
            with self.subTest(first=predicted[0]):
                with mock.patch.object(
                    sm.Field, "matches", autospec=True, side_effect=sm.Field.matches
                ) as matches:
                    self.assertEqual(
                        self.is_correct(self.ITEMS, predicted, expected),
                        predicted[0]["name"] != "x",
                    )
                self.assertLess(matches.call_count, 2000)

    def test_list_end_to_end(self):
        self.update_requirements(labels=None, development_passes_required=2)
        self.update_requirements(
            fields={"items": self.ITEMS, "paid": {"type": "boolean"}, "tags": self.TAGS}
        )
        correct = {"items": self.make_items(tea=1, bun=2), "paid": True, "tags": ["a", "b"]}
        answers = [correct, {"items": [], "paid": False, "tags": []}]
        self.write_cases([c | {"expected": a} for c, a in zip(make_cases(2), answers, strict=True)])
        self.big.handlers = {
            text: make_reply_handler(json.dumps(a))
            for text, a in zip(DEV_TEXTS, answers, strict=False)
        }
        incorrect_answer = correct | {"items": self.make_items(bun=2, tea=3), "tags": ["c", "a"]}
        self.small.default_handler = make_reply_handler(json.dumps(incorrect_answer))
        self.assert_chosen(self.run_record(), "big:4b")

        request = self.server.find_request(DEV_TEXTS[0])
        _, paid, tags = request["format"]["properties"].values()
        self.assertEqual(
            tags, {"type": "array", "items": {"type": "string", "enum": ["a", "b", "c"]}}
        )
        self.assertEqual(paid["anyOf"][0], {"type": "boolean"})
        self.assertIn('[{"count": number, "name": string}, ...]', request["messages"][0]["content"])
        faults = ['missing {"count": 1, "name": "tea"} items: extra {"count": 3, "name": "tea"}']
        faults += [
            'tags: missing "b" tags: extra "c"',
            "a 50% 100% 0.67 1 b - 0% 0.00 1 c 0% - 0.00 0",
        ]
        self.assert_output(self.run_cli("show", "small:1b"), 0, *faults)

    def test_nested_list_rejected(self):
        self.update_requirements(
            labels=None, fields={"x": {"list": True, "fields": {"y": self.TAGS}}}
        )
        self.assert_rejected('field "x"', "grader")

    def test_scalar_for_list_rejected(self):
        self.update_requirements(labels=None)
        self.update_requirements(fields={"x": self.TAGS})
        self.write_cases([make_cases(1)[0] | {"expected": {"x": "a"}}])
        self.assert_rejected("case d0", "a list")


class GraderTest(SubprocessMixin, TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.update_requirements(labels=None, grader="grade.py:accept")
        self.small.handlers = {DEV_TEXTS[0]: make_reply_handler("BUG")}
        self.write_grader("reply == expected")
        self.enterContext(mock.patch.object(sys, "path", list(sys.path)))

    def write_grader(self, expression, newline="\n"):
        source = "import pathlib\npathlib.Path(__file__ + '.ran').touch()\nprint('noise')\n"
        source += f"def accept(reply, expected):\n    return {expression}\n"
        (self.directory / "grade.py").write_text(source, newline=newline)

    def test_grader_runs_only_in_record(self):
        self.assertEqual(json.loads(self.run_record("--format", "json").out)["chosen"], "big:4b")
        (self.directory / "grade.py.ran").unlink()
        self.write_grader("reply == expected", "\r\n")
        self.assertEqual([self.run_cli("--check").code, self.run_cli("show").code], [0, 0])
        self.assertFalse((self.directory / "grade.py.ran").exists())

    def test_grader_edit_regrades(self):
        self.run_record()
        self.write_grader("reply.lower() == expected")
        self.assert_undecided(self.run_cli())
        self.server.uninstall_models(self.small)
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(self.server.get_model_requests(), [])

    def test_imported_module_edit(self):
        self.write_grader("__import__('helper').fold(reply) == expected")
        (self.directory / "helper.py").write_text("fold = str.strip")
        self.assert_chosen(self.run_process("record"), "big:4b")
        self.assertEqual(self.run_cli("--check").code, 0)
        (self.directory / "helper.py").write_text("fold = str.lower")
        self.assert_undecided(self.run_cli())
        self.server.clear_log()
        self.assert_chosen(self.run_process("record"), "small:1b")
        self.assertEqual(self.server.get_model_requests(), [])

    def test_imported_module_edit_during_record(self):
        helper = self.directory / "helper.py"
        helper.write_text("fold = str.strip")
        self.write_grader("helper.fold(reply) == expected\nimport helper")
        self.small.handlers[WARM_UP] = make_side_effect_handler(
            lambda: helper.write_text("fold = str.lower")
        )
        self.assert_undecided(self.run_process("record"))

    def test_broken_grader_keeps_replies(self):
        self.run_record()
        self.write_grader("(")
        self.assertEqual(self.run_record("--again").code, 1)
        self.write_grader("reply == expected")
        self.assert_chosen(self.run_cli(), "big:4b")

    def test_record_always_regrades(self):
        self.write_grader("reply in __import__('os').environ['ALLOWED']")
        for allowed, chosen in (LABELS, "big:4b"), ([*LABELS, "BUG"], "small:1b"):
            with mock.patch.dict(os.environ, ALLOWED=" ".join(allowed)):
                self.assert_chosen(self.run_record(), chosen)
        self.assertEqual(self.server.get_model_requests(), [])

    def test_grader_with_labels(self):
        self.update_requirements(labels=LABELS, structured="label")
        self.write_grader("reply.strip('\"').lower() == expected")
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(self.server.find_request(DEV_TEXTS[0])["format"]["enum"], LABELS)

    def test_grade_inputs_invalidate_grades(self):
        self.write_grader("reply == expected\ndef lax(reply, expected):\n    return True")
        self.run_record()
        self.update_requirements(grader="grade.py:lax")
        self.assert_undecided(self.run_cli())
        self.update_requirements(grader="grade.py:accept")
        self.write_cases([make_cases(9)[0] | {"expected": "BUG"}, *make_cases(9)[1:]])
        self.assert_undecided(self.run_cli())
        self.assert_chosen(self.run_record(), "small:1b")

    def test_grader_exception_keeps_replies(self):
        self.write_grader("1 / (expected != 'feature') > 0")
        self.assert_output(self.run_record(), 1, "grade.py:accept, case d2", "ZeroDivisionError")
        self.write_grader("True")
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(
            self.server.get_requested_texts("small:1b"), DEV_TEXTS[3:] + HELD_OUT_TEXTS
        )

    def test_invalid_grader(self):
        for expression in "(", "'no'", "__import__('sys').exit()":
            with self.subTest(expression=expression):
                self.write_grader(expression)
                self.assert_output(self.run_record(), 1, "grade.py:accept")


# ==== Measurement =================================================================================


class ModelLoadingTest(TwoModelTestCase):
    def test_load_sequence(self):
        self.small.handlers = dict.fromkeys([LOAD, WARM_UP], make_reply_handler("", ms=9000))
        self.run_record()
        self.assertEqual(self.server.get_loaded_names(), ["small:1b", "big:4b"])
        load, warm_up, case = map(self.server.find_request, [LOAD, WARM_UP, DEV_TEXTS[0]])
        self.assertEqual(load, case | {"messages": []})
        self.assertEqual(warm_up["messages"][:-1], case["messages"][:-1])
        self.assertEqual(warm_up["options"], case["options"] | {"num_predict": 2})
        self.assertEqual({reply["ms"] for reply in self.read_observations("reply")}, {100})

    def test_unload_confirmed(self):
        self.server.polls_to_unload = 3
        self.server.load_model(self.big)
        self.run_record()
        self.assertEqual(self.server.loads, [("small:1b", []), ("big:4b", [])])
        self.assertEqual(self.server.resident, {})

    def test_unload_timeout(self):
        self.server.polls_to_unload = 10**6
        self.small.handlers = make_incorrect_handlers(0)
        self.timeouts = sm.Timeouts(unload=0.05)
        self.assert_undecided(self.run_record())
        self.assertEqual(self.server.get_model_requests("big:4b"), [])

    def test_other_models_not_evicted(self):
        self.server.load_model(Model("theirs:7b"))
        self.run_record()
        self.assertEqual((self.server.get_model_requests("theirs:7b"), self.notes), ([], ""))
        self.update_requirements(median_reply_ms_limit=900)
        self.run_cli()
        self.assertIn("theirs:7b", self.notes)

    def test_expiring_model_awaited(self):
        self.server.load_model(Model("theirs:7b"))
        self.server.unloading["theirs:7b"] = 4
        self.run_record()
        self.assertIn(("small:1b", []), self.server.loads)


class BusyMachineTest(TwoModelTestCase):
    """`small` takes 900 ms until `big` is loaded, and 100 ms afterwards."""

    def setUp(self):
        super().setUp()
        self.small.ms = 900
        self.big.ms = 300
        self.set_later_latency(100)
        self.update_requirements(median_reply_ms_limit=500)

    def set_later_latency(self, ms):
        self.big.handlers[WARM_UP] = make_side_effect_handler(lambda: setattr(self.small, "ms", ms))

    def test_slow_loser_measured_again(self):
        for flags in [], ["--stop-early"]:
            with self.subTest(flags=flags):
                self.delete_run_log()
                self.small.ms = 900
                self.assert_chosen(self.run_record(*flags), "small:1b")
                self.assertEqual(self.get_entry("small:1b")["median_reply_ms"], 100)

    def test_tie_break_loser_measured_again(self):
        self.update_requirements(median_reply_ms_limit=None, tie_break="faster")
        self.assert_chosen(self.run_record(), "small:1b")

    def test_limit_keeps_other_replies(self):
        self.set_later_latency(900)
        self.run_record()
        self.small.handlers = {DEV_TEXTS[0]: make_side_effect_handler(self.speed_up_after_reply)}
        self.run_record("--again", "small:1b", "--limit=1")
        self.assert_counts("small:1b", 9, 0, 0)

    def speed_up_after_reply(self):
        self.server.now += 2
        self.small.ms = 100
        self.small.handlers = {}

    def test_measured_again_during_again(self):
        self.write_cases(make_cases(9))
        self.pin_models(self.small)
        self.small.handlers = {DEV_TEXTS[8]: make_side_effect_handler(self.speed_up_after_reply)}
        self.assert_chosen(self.run_record("--again"), "small:1b")

    def test_measured_again_only_once(self):
        self.set_later_latency(600)
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertEqual(len(self.server.get_requested_texts("small:1b")), 12 + 5 + 9)

    def test_difference_within_noise(self):
        self.set_later_latency(700)
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertEqual(len(self.server.get_requested_texts("small:1b")), 12 + 5)

    def test_inaccurate_loser_not_timed_again(self):
        self.small.handlers = make_incorrect_handlers(0)
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertEqual(len(self.server.get_requested_texts("small:1b")), 12)

    def test_earlier_recording_not_timed_again(self):
        self.run_record("--only", "small:1b")
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertEqual(self.server.get_model_requests("small:1b"), [])


class MemoryTest(InterruptMixin, TwoModelTestCase):
    def test_memory_under_alias(self):
        self.server.load_model(Model("theirs:7b", memory=5))
        self.small.loads_as = "sibling:1b"
        self.run_record()
        self.assertEqual(self.get_entry("small:1b")["memory_bytes"], 500 * MB)

    def test_memory_at_least_download_size(self):
        self.set_candidates(Model("vision:1", 365 * MB, memory=190 * MB))
        self.update_requirements(memory_mb_limit=250)
        self.assert_none_qualifies(self.run_record())
        self.assertEqual(self.get_entry("vision:1")["memory_bytes"], 365 * MB)

    def test_memory_is_peak(self):
        self.small.handlers = {DEV_TEXTS[8]: self.make_growth_handler(self.small)}
        self.big.handlers = {
            DEV_TEXTS[0]: make_side_effect_handler(lambda: setattr(self.big, "memory", 450 * MB))
        }
        self.update_requirements(memory_mb_limit=600)
        self.assert_chosen(self.run_record("--stop-early"), "big:4b")
        sizes = [entry["memory_bytes"] for entry in self.decision["candidates"]]
        self.assertEqual(sizes, [500 * MB, 900 * MB])

    def make_growth_handler(self, model):
        return make_side_effect_handler(lambda: setattr(model, "memory", 900 * MB))

    def test_held_out_growth_ignored(self):
        self.small.handlers = {
            HELD_OUT_TEXTS[0]: self.make_growth_handler(self.small),
            HELD_OUT_TEXTS[1]: self.interrupt_request,
        }
        self.update_requirements(memory_mb_limit=600)
        self.assertEqual(self.run_record().code, 130)
        self.assert_unconfirmed(self.run_cli(), "small:1b", "pending")

    def test_memory_unknown_after_lost_reading(self):
        self.small.handlers = {
            DEV_TEXTS[8]: make_side_effect_handler(lambda: setattr(self.server, "is_down", True))
        }
        self.update_requirements(memory_mb_limit=600)
        self.run_record()
        self.server.is_down = False
        self.assert_undecided(self.run_record())
        self.small.handlers = {}
        self.assert_chosen(self.run_record("--again", "small:1b"), "small:1b")

    def test_memory_per_variant(self):
        def reply_by_variant(call):
            if call.text == LOAD or call.system == "Label it.":
                self.small.memory = (500 if call.text == LOAD else 900) * MB
            self.server.load_model(self.small)
            reply_correctly(call)

        self.small.handlers = dict.fromkeys([LOAD, DEV_TEXTS[0]], reply_by_variant)
        self.update_requirements(
            memory_mb_limit=600, variants={"a": {}, "b": {"system_prompt": "B"}}
        )
        self.assert_chosen(self.run_record(), "small:1b", "b")
        self.assertEqual(self.server.get_loaded_names(), ["small:1b", "small:1b", "big:4b"])

    def test_evicting_model_ignored(self):
        other_models = {"theirs:70b": Model("theirs:70b", memory=40_000 * MB)}
        self.small.handlers = {
            DEV_TEXTS[8]: make_side_effect_handler(
                lambda: setattr(self.server, "resident", other_models)
            )
        }
        self.run_record()
        self.assertEqual(self.get_entry("small:1b")["memory_bytes"], 500 * MB)

    def test_memory_without_api_ps(self):
        del self.server.routes["/api/ps"]
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertIsNone(self.get_entry("small:1b")["memory_bytes"])
        self.update_requirements(memory_mb_limit=900)
        self.assert_undecided(self.run_cli())
        self.update_requirements(memory_mb_limit=None, tie_break="less memory")
        self.assert_undecided(self.run_cli())


class TimeoutTest(SubprocessMixin, TwoModelTestCase):
    def setUp(self):
        super().setUp()
        self.small.ms = self.big.ms = 1
        self.update_requirements(reply_ceiling_ms=200, development_passes_required=8)

    def test_timeout_costs_one_case(self):
        self.small.handlers = {DEV_TEXTS[1]: make_delay_handler(1)}
        self.assert_chosen(self.run_record(), "small:1b")
        self.assert_counts("small:1b", 8, 0, 1)

    def test_timeout_bounds_slow_stream(self):
        def stream_slowly(call):
            """Send a correct reply one byte at a time, each within the timeout of a read."""
            body = json.dumps({"message": {"content": "question"}, "done": True}).encode()
            for byte in b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body):
                call.wfile.write(bytes([byte]))
                time.sleep(0.01)

        self.small.handlers = {DEV_TEXTS[1]: stream_slowly}
        self.run_record()
        self.assert_counts("small:1b", 8, 0, 1)

    def test_load_has_separate_timeout(self):
        self.small.handlers = {LOAD: make_delay_handler(0.3), WARM_UP: make_delay_handler(0.3)}
        self.run_record()
        self.assert_counts("small:1b", 9, 0, 0)

    def test_raised_timeout_resends(self):
        self.small.handlers = {DEV_TEXTS[1]: make_delay_handler(0.3)}
        self.run_record()
        self.run_record()
        self.assertEqual(self.server.get_requested_texts(), [])
        self.update_requirements(reply_ceiling_ms=5000)
        self.run_record()
        self.assertEqual(self.server.get_requested_texts(), [DEV_TEXTS[1]])
        self.assert_counts("small:1b", 9, 0, 0)

    def test_repeated_timeouts_stop_model(self):
        self.small.handlers = dict.fromkeys(DEV_TEXTS[:3], make_delay_handler(0.3))
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertEqual(self.server.get_requested_texts("small:1b"), DEV_TEXTS[:3])
        self.run_record()
        self.assertEqual(self.server.get_model_requests(), [])
        self.update_requirements(development_passes_required=6)
        self.assert_chosen(self.run_record(), "small:1b")

    def test_second_server_hang_resolves_case(self):
        self.small.handlers = {DEV_TEXTS[1]: make_delay_handler(0.5)}
        self.timeouts = sm.Timeouts(busy=0.1)
        self.assertEqual([self.run_record().code, self.run_record().code], [3, 3])
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(
            self.server.get_requested_texts("small:1b"), DEV_TEXTS[2:] + HELD_OUT_TEXTS
        )

    def test_busy_server_gets_no_case(self):
        self.small.handlers = {DEV_TEXTS[1]: make_delay_handler(30)}
        self.timeouts = sm.Timeouts(busy=0.2)
        self.assert_undecided(self.run_record())
        self.assertEqual(self.server.get_requested_texts(), DEV_TEXTS[:2])
        self.server.released.set()
        self.run_record()
        self.assertEqual(
            self.server.get_requested_texts("small:1b"), DEV_TEXTS[1:] + HELD_OUT_TEXTS
        )

    @posix_only
    def test_suspended_process_resends(self):
        def suspend_process(call):
            self.small.handlers = {}
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.6)
            reply_correctly(call)
            process.send_signal(signal.SIGCONT)

        self.update_requirements(reply_ceiling_ms=500, development_passes_required=9)
        self.small.handlers = {DEV_TEXTS[1]: suspend_process}
        process = self.start_process("record")
        self.assertEqual((process.wait(), self.decision["chosen"]), (0, "small:1b"))
        self.assertEqual(self.server.get_requested_texts("small:1b").count(DEV_TEXTS[1]), 2)

    def test_system_sleep_resends(self):
        def simulate_sleep(call):
            self.small.handlers = {}
            self.enterContext(mock.patch("time.time", lambda: time.time_ns() / 1e9 + 3600))
            make_reply_handler("question", ms=3_600_000)(call)

        self.small.handlers = {DEV_TEXTS[1]: simulate_sleep}
        self.run_record()
        self.assert_counts("small:1b", 9, 0, 0)


class ContextOverflowTest(OutcomeMixin, TwoModelTestCase):
    PADDED_TEXT = DEV_TEXTS[0] + " and a few more words" * 2

    def test_context_error_messages(self):
        texts = [
            "the input length exceeds the context length",
            json.dumps({"error": {"message": "request exceeds the available context size"}}),
            "the prompt is longer than the context length currently available",
            "input length (9000 tokens) exceeds the model's maximum context length (8192 tokens)",
        ]
        actual = self.record_outcomes(*(make_error_handler(400, text) for text in texts))
        self.assertEqual(actual, [("incomplete", "PROMPT_TOO_LONG")] * 4)

    def test_warm_up_overflow_ignored(self):
        self.small.handlers[WARM_UP] = make_error_handler(
            400, "the input length exceeds the context length"
        )
        self.assert_chosen(self.run_record(), "small:1b")

    def test_silent_truncation_detected(self):
        for count, more in itertools.product((2048, 1026, 1027), (0, 10)):
            with self.subTest(count=count, more=more):
                self.small.handlers[DEV_TEXTS[0]] = make_reply_handler(
                    "bug", prompt_eval_count=count
                )
                self.small.handlers[self.PADDED_TEXT] = make_reply_handler(
                    "bug", prompt_eval_count=count + more
                )
                self.assert_chosen(self.run_record("--again"), "small:1b" if more else "big:4b")

    def test_thinking_tokens_not_truncation(self):
        self.small.show_overrides = THINKING_CAPABILITIES
        self.small.handlers = {DEV_TEXTS[0]: make_label_handler("bug", prompt_eval_count=2050)}
        self.update_requirements(think=True, structured="label")
        self.assert_chosen(self.run_record(), "small:1b")

    def test_failed_truncation_probe(self):
        self.small.handlers = {DEV_TEXTS[0]: make_reply_handler("kept", prompt_eval_count=1026)}
        self.small.handlers[self.PADDED_TEXT] = make_error_handler(500, "oops")
        self.assert_undecided(self.run_record())
        self.assertIn("kept", [reply["text"] for reply in self.read_observations("reply")])


class DigestChangeTest(TwoModelTestCase):
    def test_digest_change_during_run(self):
        for flags in [], ["--stop-early"]:
            with self.subTest(flags=flags):
                self.delete_run_log()
                moved = self.small.digest[::-1]
                self.small.handlers = {
                    DEV_TEXTS[4]: make_side_effect_handler(
                        lambda d=moved: setattr(self.small, "digest", d)
                    )
                }
                self.assert_undecided(self.run_record(*flags))
                self.assertIn("pin small:1b", self.notes)
                self.assertIsNone(self.get_entry("small:1b")["development"])
                self.assertEqual(self.get_entry("big:4b")["development"]["pass"], 9)
                self.run_cli("pin", "small:1b")
                self.assert_chosen(self.run_record(), "small:1b")

    def test_digest_change_at_first_load(self):
        self.small.ms = 1000
        self.small.handlers = {
            DEV_TEXTS[0]: make_side_effect_handler(lambda: setattr(self.small, "digest", "e" * 64))
        }
        self.assert_output(self.run_record(), 3, "pin small:1b")
        self.assertLessEqual(len(self.server.get_requested_texts("small:1b")), 4)

    def test_tag_becomes_remote(self):
        stub = make_side_effect_handler(
            lambda: self.small.tags_overrides.update(remote_host="http://127.0.0.1:1")
        )
        self.small.handlers = {HELD_OUT_TEXTS[2]: stub}
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertNotIn(
            0, [body["keep_alive"] for body in self.server.get_model_requests("small:1b")]
        )

    def test_tag_changed_before_run(self):
        self.small.handlers = {
            DEV_TEXTS[0]: make_side_effect_handler(
                lambda: self.big.tags_overrides.update(remote_model="x")
            )
        }
        self.run_record()
        self.assertEqual(self.server.get_model_requests("big:4b"), [])

    def test_resume_requires_same_digest(self):
        pinned = self.small.digest
        self.small.handlers = {
            HELD_OUT_TEXTS[0]: make_side_effect_handler(
                lambda: setattr(self.server, "is_down", True)
            )
        }
        self.assert_undecided(self.run_record())
        self.server.is_down = False
        self.small.handlers = {}
        self.small.digest = "e" * 64
        self.assert_undecided(self.run_record())
        self.small.digest = pinned
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(self.server.get_requested_texts(), DEV_TEXTS + HELD_OUT_TEXTS)


class ServerFaultTest(TwoModelTestCase):
    def test_server_down_at_start(self):
        self.server.stop()
        before = read_files(self.directory)
        for result in self.run_record(), self.run_cli("pin"):
            with self.subTest(result.out[:40]):
                self.assert_output(result, 1, str(self.server.server_port))
        self.assertEqual(read_files(self.directory), before)

    def test_server_down_during_run(self):
        self.small.handlers = {
            DEV_TEXTS[3]: make_side_effect_handler(lambda: setattr(self.server, "is_down", True))
        }
        self.assert_undecided(self.run_record())
        self.server = start_server(self, self.small, self.big)
        self.assert_chosen(self.run_record("--base-url", self.server.url), "small:1b")
        self.assertEqual(
            self.server.get_requested_texts("small:1b"), DEV_TEXTS[4:] + HELD_OUT_TEXTS
        )

    def test_failed_request_stays_pending(self):
        def send_partial_body(call):
            call.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 90\r\n\r\n{"message": {"con')
            call.close_connection = True

        faults = [
            drop_connection,
            send_partial_body,
            make_error_handler(500, "runner crashed"),
            make_error_handler(503, "server busy"),
            make_error_handler(200, "oops"),
            lambda call: call.send("<html>"),
            lambda call: call.send("[" * 100_000),
            lambda call: call.send({"done": True}),
            make_reply_handler(5),
            make_reply_handler("", done=False),
            make_reply_handler("x" * 16_000_000),
        ]
        for number, fault in enumerate(faults):
            with self.subTest(number):
                self.delete_run_log()
                self.small.handlers = {DEV_TEXTS[2]: fault}
                self.assert_undecided(self.run_record())
                self.assertEqual(
                    self.server.get_requested_texts("small:1b"), DEV_TEXTS + HELD_OUT_TEXTS
                )
                self.assert_counts("small:1b", 8, 0, 0)
                self.small.handlers = {}
                self.assert_chosen(self.run_record(), "small:1b")
                self.assertEqual(self.server.get_requested_texts(), [DEV_TEXTS[2]])

    def test_repeated_failure_resolves_case(self):
        for text, code in ("one thing", 3), ("EOF on port 40001", 3), ("EOF on port 40777", 0):
            self.small.handlers = {DEV_TEXTS[2]: make_error_handler(500, text)}
            self.assertEqual(self.run_record().code, code)
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertEqual(self.server.get_model_requests(), [])

    def test_unresponsive_server_stays_pending(self):
        def fail_persistently(call):
            self.small.handlers[WARM_UP] = make_error_handler(500, "GPU lost")
            make_error_handler(500, "GPU lost")(call)

        self.write_cases(make_cases(9))
        for _ in range(3):
            self.small.handlers = {DEV_TEXTS[8]: fail_persistently}
            self.assert_undecided(self.run_record())

    def test_load_failure(self):
        for fault in make_error_handler(500, "needs 5.6 GiB"), drop_connection:
            with self.subTest(fault=fault):
                self.delete_run_log()
                self.small.handlers = {LOAD: fault}
                self.assert_undecided(self.run_record())
                self.assertEqual(self.server.get_requested_texts(), DEV_TEXTS + HELD_OUT_TEXTS)
                self.assert_chosen(self.run_record(), "big:4b")

    def test_busy_server_stays_pending(self):
        for text in LOAD, DEV_TEXTS[0]:
            with self.subTest(text=text):
                self.small.handlers = {text: make_error_handler(503, "server busy")}
                self.assertEqual([self.run_record().code for _ in range(3)], [3, 3, 3])

    def test_partial_metadata_keeps_artifact(self):
        self.run_record()
        self.small.show_overrides = {"model_info": {}, "capabilities": None}
        self.assert_chosen(self.run_record(), "small:1b")

    def test_private_paths_redacted(self):
        paths = [
            "/home/priv ate/.ollama/blobs/x",
            "/home/priv ate",
            r"C:\Users\priv ate\x",
            r"C:\\Users\\private\\x",
            "C:/Users/private/x",
            r"\\private\users\private\x",
            r"\\?\C:\Users\private",
            "model:/home/private/x",
            "path=/srv/o'private/x",
            "file:///home/private/x",
            r"\/home\/private\/x",
            "%2Fhome%2Fprivate%2Fx",
            "~private/x",
            "../private/x",
            "home/private",
            "D:/Jane Private",
            '"/Volumes/private disk/x"',
        ]
        self.write_cases(make_cases(len(paths)))
        for case, path in zip(make_cases(len(paths)), paths, strict=True):
            self.small.handlers[case["report"]] = make_error_handler(
                500, f"open {path}: out of memory"
            )
        self.run_record()
        self.assertNotRegex(b"".join(read_files(self.directory).values()), b"[Pp]riv|[ /]ate")
        failures = {
            reply.get("failure", "").replace('"', "") for reply in self.read_observations("reply")
        }
        self.assertEqual(failures, {"", "HTTP 500: open <path>: out of memory"})

    def test_invalid_metrics_ignored(self):
        names = "total_duration", "load_duration", "prompt_eval_count", "eval_count"
        for text, value in zip(DEV_TEXTS, (None, float("nan"), "7", [], -1), strict=False):
            self.small.handlers[text] = make_reply_handler(
                text.split()[0], **dict.fromkeys(names, value)
            )
        self.assert_chosen(self.run_record(), "small:1b")

    def test_non_ollama_server(self):
        for path in "/api/show", "/api/tags", "/api/version":
            with self.subTest(path=path):
                self.server.routes[path] = lambda call: call.send("<html>", 403)
                self.assert_output(self.run_record(), 1, "403")


class ProcessFaultTest(SubprocessMixin, TwoModelTestCase):
    def start_blocked_record(self):
        """Start `record` in a subprocess, and return once its fifth request is in flight."""
        arrived = threading.Event()
        finish = threading.Event()
        self.small.handlers = {
            DEV_TEXTS[4]: make_side_effect_handler(lambda: (arrived.set(), finish.wait(20)))
        }
        process = self.start_process("record")
        self.assertTrue(arrived.wait(20))
        self.small.handlers = {}
        self.addCleanup(finish.set)
        return process, finish

    @posix_only
    def test_signal_loses_one_request(self):
        self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # or a child may inherit "ignore"
        for number, code in (signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9):
            with self.subTest(number):
                self.delete_run_log()
                process, finish = self.start_blocked_record()
                process.send_signal(number)
                self.assertNotIn(b"Traceback", process.communicate()[1])
                self.assertEqual(process.returncode, code)
                finish.set()
                self.assert_chosen(self.run_record(), "small:1b")
                self.assertEqual(
                    self.server.get_requested_texts("small:1b"), DEV_TEXTS[4:] + HELD_OUT_TEXTS
                )
                self.assertEqual(len(read_files(self.directory)), 6)

    def test_directory_lock(self):
        export = self.make_directory() / "export.csv"
        export.write_text(make_csv(30))
        process, finish = self.start_blocked_record()
        before = read_files(self.directory)
        for arguments in ["record"], ["import", export], ["pin", "--remove", "big:4b"]:
            self.assertEqual(self.run_cli(*arguments).code, 1)
        self.assertEqual(read_files(self.directory), before)
        finish.set()
        self.assertEqual((process.wait(), len(self.read_observations("reply"))), (0, 24))

    @posix_only
    def test_write_preserves_file_attributes(self):
        self.run_record("--limit", "1")
        target_directory = self.make_directory()
        names = list(read_files(self.directory))
        for name in names:
            (self.directory / name).chmod(0o600)
            (self.directory / name).symlink_to(shutil.move(self.directory / name, target_directory))
        modes = []
        self.big.handlers[DEV_TEXTS[5]] = make_side_effect_handler(
            lambda: modes.append((self.directory / sm.JOURNAL).stat().st_mode)
        )
        (target_directory / "export.csv").write_text(make_csv(12))
        for arguments in ["import", target_directory / "export.csv"], ["pin", "big:4b"], ["record"]:
            self.assertEqual(self.run_cli(*arguments).code, 0)
        modes += [(target_directory / name).stat().st_mode for name in names]
        self.assertEqual([mode & 0o777 for mode in modes], [0o600] * 7)
        self.assertTrue(all((self.directory / name).is_symlink() for name in names))

    def test_truncated_journal(self):
        self.run_record()
        lines = [json.dumps(entry) + "\n" for entry in self.read_json(sm.RUN_LOG)["observations"]]
        for line_count in range(0, len(lines), 7):
            with self.subTest(line_count=line_count):
                self.delete_run_log()
                (self.directory / sm.JOURNAL).write_text(
                    "".join(lines[:line_count]) + lines[line_count][:20]
                )
                self.assert_chosen(self.run_record(), "small:1b")
                kept = sum('"kind": "reply"' in line for line in lines[:line_count])
                self.assertEqual(len(self.server.get_requested_texts()), 24 - kept)

    def test_compaction_is_idempotent(self):
        self.run_record()
        before = read_files(self.directory)
        entries = self.read_json(sm.RUN_LOG)["observations"]
        (self.directory / sm.JOURNAL).write_text("".join(json.dumps(e) + "\n" for e in entries))
        self.run_record()
        self.assertEqual(read_files(self.directory), before)

    def test_disk_full_at_compaction(self):
        self.run_record("--limit", "3")
        before = (self.directory / sm.RUN_LOG).read_bytes()
        with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            self.assert_output(self.run_record(), 1, sm.RUN_LOG, "No space left")
        self.assertEqual((self.directory / sm.RUN_LOG).read_bytes(), before)
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(
            (self.server.get_model_requests(), len(read_files(self.directory))), ([], 6)
        )

    @posix_only
    def test_disk_full_during_run(self):
        import resource

        def limit_file_size():
            resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))

        process = self.start_process(
            "record", env={"PYTHONDONTWRITEBYTECODE": "1"}, preexec_fn=limit_file_size
        )
        self.assertNotIn(b"Traceback", process.communicate()[1])
        first = len(self.server.get_requested_texts())
        self.assertEqual((process.returncode, 1 < first < 12), (1, True))
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(first + len(self.server.get_requested_texts()), 25)

    def test_corrupt_run_log(self):
        self.run_record()
        valid_content = (self.directory / sm.RUN_LOG).read_text()
        conflict = '\n<<<<<<< HEAD\n{"kind": "again"},\n=======\n>>>>>>> theirs\n'
        for text, name in [
            (valid_content[:900], ""),
            ("[]", ""),
            (valid_content.replace('"format": 2', '"format": 3'), "format"),
            (valid_content.replace('"ms": 100', '"ms": "fast"'), '"fast"'),
            (valid_content.replace('"kind": "visit"', '"kind": "call"'), '"call"'),
            ('{"format": 1, "observations": [7]}', ""),
            (valid_content.replace("\n", conflict, 1), "git checkout --ours"),
        ]:
            with self.subTest(name=name):
                (self.directory / sm.RUN_LOG).write_text(text)
                before = read_files(self.directory)
                for result in self.run_record(), self.run_cli():
                    self.assert_output(result, 1, sm.RUN_LOG, name)
                self.assertEqual(
                    (read_files(self.directory), self.server.get_model_requests()), (before, [])
                )

    def test_closed_pipes(self):
        reader, writer = os.pipe()
        os.close(reader)
        process = self.start_process("record", stdout=writer, stderr=writer)
        os.close(writer)
        self.assertEqual((process.wait(), self.decision["chosen"]), (0, "small:1b"))


class NetworkIsolationTest(TwoModelTestCase):
    def test_no_request_forwarding(self):
        other = start_server(self, self.small)
        redirect_headers = {"Location": other.url + "/api/chat"}
        self.big.handlers[DEV_TEXTS[0]] = lambda call: call.send("", 302, redirect_headers)
        self.big.handlers[DEV_TEXTS[1]] = lambda call: call.send("", 307, redirect_headers)
        proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), other.url)
        with mock.patch.dict(os.environ, proxies, no_proxy=""):
            self.assert_output(self.run_record(), 0, "302", "307")
        self.assertEqual(other.log, [])

    def test_remote_models_never_requested(self):
        remote = [Model("far:cloud", 1), Model("far:120b-Cloud", 2, other_runners=("0" * 64,))]
        remote += [
            Model(f"far:{k}", 3, tags_overrides={k: "x"}) for k in ("remote_host", "remote_model")
        ]
        self.server.install_models(*remote)
        self.pin_models(self.small, Model("far:absent-cloud"), *remote)
        del self.server.routes["/api/ps"]  # so that every candidate gets an unload request
        self.assert_chosen(self.run_record(), "small:1b")
        self.assertEqual(sum(e["eligible"] is False for e in self.decision["candidates"]), 5)
        self.assertNotIn("far", json.dumps(self.server.log))

    def test_non_loopback_url_rejected(self):
        urls = ["http://example.invalid", "192.0.2.1:11434", "http://127.0.0.1.example.invalid"]
        urls += ["https://127.0.0.1", "http://me:secret@127.0.0.1", "127.0.0.1/v1", "127.0.0.1:x"]
        urls += ["http://127.0.0.1?x", "http://[2001:db8::1]", "2001:db8::1", "http://["]
        urls += ["localhost@example.invalid", "::ffff:192.0.2.1"]
        with mock.patch("socket.create_connection", side_effect=AssertionError("connected")):
            for url in urls:
                result = self.run_record("--base-url", url)
                self.assert_output(result, 1, "loopback")
                self.assertNotIn("secret", result.err)
            with mock.patch.dict(os.environ, OLLAMA_HOST=urls[0]):
                self.assert_output(self.run_cli("pin"), 1, "loopback")

    def test_ollama_host_parsing(self):
        for url, address in {
            "": ("127.0.0.1", 11434),
            "0.0.0.0": ("127.0.0.1", 11434),
            ":8000": ("127.0.0.1", 8000),
            "LocalHost:8000": ("127.0.0.1", 8000),
            "http://127.0.0.2:9/": ("127.0.0.2", 9),
            "http://localhost": ("127.0.0.1", 80),
            ' "127.0.0.1:9" ': ("127.0.0.1", 9),
            "'0.0.0.0'": ("127.0.0.1", 11434),
            "[::]:9": ("::1", 9),
            "::": ("::1", 11434),
            "::1": ("::1", 11434),
            "[0:0:0:0:0:0:0:1]": ("::1", 11434),
        }.items():
            with self.subTest(url=url):
                self.assertEqual(sm.parse_loopback_address(url), address)


class StopEarlyTest(TwoModelTestCase):
    def test_dominated_candidate_not_loaded(self):
        self.small.handlers = dict.fromkeys(HELD_OUT_TEXTS, make_reply_handler("nonsense"))
        self.assert_contradicted(self.run_record("--stop-early"), "small:1b")
        self.assertCountEqual(self.server.get_requested_texts(), DEV_TEXTS + HELD_OUT_TEXTS)
        self.assertEqual(self.server.get_model_requests("big:4b"), [])

    def test_incorrect_cases_scheduled_first(self):
        self.enterContext(mock.patch.object(sm.TextClassifier, "compute_margin", return_value=0))
        self.update_requirements(development_passes_required=8)
        self.small.handlers = make_incorrect_handlers(2, 5, 8)
        self.assert_chosen(self.run_record("--stop-early"), "big:4b")
        first = self.server.get_requested_texts("small:1b")
        self.assertEqual(first, [DEV_TEXTS[0], DEV_TEXTS[2], DEV_TEXTS[5]])
        self.assertEqual(self.server.get_requested_texts("big:4b")[0], DEV_TEXTS[2])
        entry = self.get_entry("small:1b")
        figures = [entry["accuracy"], entry["median_reply_ms"], self.decision["comparison"]]
        self.assertEqual(figures, [None] * 3)
        self.assert_chosen(self.run_record(), "big:4b")
        self.assertCountEqual(first + self.server.get_requested_texts(), DEV_TEXTS + HELD_OUT_TEXTS)

    def test_stopped_median_is_lower_bound(self):
        self.big.ms = 300
        self.small.handlers = make_incorrect_handlers(3)
        self.update_requirements(median_reply_ms_limit=200)
        self.assert_none_qualifies(self.run_record("--stop-early"))
        self.assertEqual(self.get_check("big:4b", "median reply ms")["value"], "at least 300")

    def test_no_best_from_biased_samples(self):
        self.update_requirements(development_passes_required=8)
        self.small.handlers = make_incorrect_handlers(1, 3, 4, 5, 7, 8)
        self.big.handlers = make_incorrect_handlers(0, 2)
        self.assert_none_qualifies(self.run_record("--stop-early"))
        self.assertNotIn(":", self.decision["summary"])
        self.run_record()
        self.assertIn("big:4b: 7 of 9", self.decision["summary"])

    def test_atypical_case_scheduled_first(self):
        texts = {f"crash and error {n}": "bug" for n in "abcd"}
        texts |= {f"please add more {n}": "feature" for n in "efgh"}
        atypical_text = "please add an end to this"
        texts[atypical_text] = "bug"
        self.write_cases([{"id": text, "report": text, "expected": texts[text]} for text in texts])
        self.small.handlers = {text: make_reply_handler(texts[text]) for text in texts} | {
            atypical_text: make_reply_handler("feature")
        }
        self.pin_models(self.small)
        self.update_requirements(development_passes_required=9)
        self.assert_none_qualifies(self.run_record("--stop-early"))
        self.assertEqual(self.server.get_requested_texts(), [atypical_text])

    def test_shared_prefixes_stay_adjacent(self):
        reports = [f"{page * 200} {'why ' * n}" for page in "ab" for n in (1, 3, 2)]
        cases = [{"id": n, "report": r, "expected": LABELS[n % 2]} for n, r in enumerate(reports)]
        self.small.handlers = {
            case["report"]: make_reply_handler(case["expected"]) for case in cases
        }
        self.write_cases(cases)
        self.update_requirements(development_passes_required=6)
        self.assert_chosen(self.run_record("--stop-early"), "small:1b")
        expected = [reports[index] for index in (1, 0, 2, 4, 3, 5)]
        self.assertEqual(self.server.get_requested_texts(), expected)

    def write_equally_typical_cases(self):
        """Return four bug texts of one length, of which only the first and last are similar."""
        self.enterContext(mock.patch.object(sm.TextClassifier, "compute_margin", return_value=0))
        bugs = ["bug card lost", "bug some fees", "bug your pins", "bug card gone"]
        texts = [*bugs, *(f"feature number {n}" for n in range(4))]
        self.write_cases([{"id": t, "report": t, "expected": t.split()[0]} for t in texts])
        self.update_requirements(development_passes_required=7)
        return bugs

    def test_case_similar_to_error_scheduled_next(self):
        first, *_, last = self.write_equally_typical_cases()
        self.small.handlers = dict.fromkeys([first, last], make_reply_handler("other"))
        self.assert_chosen(self.run_record("--stop-early"), "big:4b")
        self.assertEqual(self.server.get_requested_texts("small:1b"), [first, last])

    def test_stored_error_orders_resumed_recording(self):
        first, *_, last = self.write_equally_typical_cases()
        self.small.handlers = {first: make_reply_handler("other")}
        self.run_record("--limit", "1")
        self.run_record("--stop-early")
        self.assertEqual(self.server.get_requested_texts("small:1b")[0], last)

    def test_low_confidence_of_rival_scheduled_first(self):
        unsure_text = self.write_equally_typical_cases()[2]
        self.small.handlers = {unsure_text: make_reply_handler("bug", confidence=0.4)}
        self.update_requirements(min_confidence=0, tie_break="faster")
        self.run_record("--stop-early")
        self.assertEqual(self.server.get_requested_texts("big:4b")[0], unsure_text)

    def test_shared_prefix_ordered_across_blocks(self):
        self.enterContext(mock.patch.object(sm, "BLOCK_CASES", 2))
        self.enterContext(mock.patch.object(sm, "PREFIX_CHARACTERS", 0))
        self.small.handlers = make_incorrect_handlers(6, 8)
        self.big.handlers = make_incorrect_handlers(6, 8)
        self.update_requirements(development_passes_required=8)
        self.run_record("--only", "small:1b")
        self.assert_none_qualifies(self.run_record("--stop-early"))
        texts = self.server.get_requested_texts("big:4b")
        self.assertCountEqual(texts, [DEV_TEXTS[6], DEV_TEXTS[8]])

    def test_blocks_yield_each_case_once(self):
        self.enterContext(mock.patch.object(sm, "BLOCK_CASES", 2))
        self.assert_chosen(self.run_record("--stop-early"), "small:1b")
        self.assertCountEqual(self.server.get_requested_texts(), DEV_TEXTS + HELD_OUT_TEXTS)

    def test_held_out_scheduled_last(self):
        self.update_requirements(tie_break="faster")
        self.big.ms = 300
        self.assert_chosen(self.run_record("--stop-early"), "small:1b")
        texts = self.server.get_requested_texts()
        self.assertEqual(texts[9 + 5 :][:3], HELD_OUT_TEXTS)
        self.assertEqual(self.server.get_requested_texts("big:4b")[:5], texts[9:14])

    def test_choice_matches_reference_rule(self):
        rng = random.Random(5)
        seen = set()
        valid_content = self.read_json(sm.REQUIREMENTS)
        for tie_break in TIE_BREAKS * 12:
            with self.subTest(tie_break=tie_break):
                requirements = (
                    make_random_criteria(rng, 9)
                    | make_random_abstention(rng)
                    | {"tie_break": tie_break}
                )
                possible_results = (True,) * 6 + (
                    False,
                    None if "min_confidence" in requirements else False,
                )
                rows = []
                for tag in "a:1", "b:1", "c:1":
                    results = [
                        (rng.choice(possible_results), rng.choice((100, 150, 200, 300)))
                        for _ in DEV_TEXTS
                    ]
                    model = Model(tag, rng.randint(1, 3), memory=rng.choice((100, 200, 300)) * MB)
                    for text, (passed, ms) in zip(DEV_TEXTS, results, strict=True):
                        label = text.split()[0] if passed else "other"
                        confidence = 0.5 if passed is None else 1
                        model.handlers[text] = make_label_handler(
                            label, ms=ms, confidence=confidence
                        )
                    model.show_overrides = DECISION_CAPABILITIES if tag == "b:1" else {}
                    self.server.install_models(model)
                    rows.append((tag, model.size, model.memory, results))
                self.delete_run_log()
                self.pin_models(*(self.server.models[tag] for tag, *_ in rows))
                self.write_json(sm.REQUIREMENTS, valid_content | requirements)
                expected = compute_reference_choice(requirements, rows)
                code = self.run_record("--stop-early").code
                self.assertEqual((code, self.decision["chosen"]), (0 if expected else 2, expected))
                if expected:
                    self.assertCountEqual(
                        self.server.get_requested_texts(expected), DEV_TEXTS + HELD_OUT_TEXTS
                    )
                seen.add((tie_break, bool(expected)))
        self.assertEqual(len(seen), 8)

    def test_scheduling_cost_is_linear(self):
        self.update_requirements(variants={f"v{n}": {"system_prompt": f"P{n}"} for n in range(50)})
        self.small.default_handler = make_reply_handler("other")
        original = sm.MetricsAccumulator.compute_metrics
        with mock.patch.object(
            sm.MetricsAccumulator, "compute_metrics", autospec=True, side_effect=original
        ) as compute_metrics:
            self.assert_chosen(self.run_record("--stop-early"), "big:4b", "v0")
        self.assertLess(compute_metrics.call_count, 30 * 100)

    def test_long_recording_suggests_flag(self):
        self.assertNotIn("--stop-early", self.run_record().err)
        self.small.ms = 20_000
        self.delete_run_log()
        self.assertEqual(self.run_record().err.count("--stop-early"), 1)


# ==== Output ======================================================================================


class GoldenOutputTest(TwoModelTestCase):
    """The only tests that pin wording and layout."""

    def setUp(self):
        super().setUp()
        self.small.handlers = make_incorrect_handlers(0, 1, 3) | {
            DEV_TEXTS[8]: make_reply_handler("Feature", thinking="Is it new?")
        }
        self.big.ms = 480
        self.big.gpu_share = 1
        self.pin_models(self.small, self.big, Model("other:4b"))
        self.update_requirements(application="Label a report.", development_passes_required=8)
        os.environ["COLUMNS"] = "80"

    def assert_prints(self, result, golden):
        self.assertEqual(result.out, golden.removeprefix("\n"))

    def test_chosen(self):
        self.assert_prints(self.run_record("--hardware", "a box"), GOLDEN_CHOSEN)

    def test_none_qualifies(self):
        self.big.handlers = make_incorrect_handlers(0, 3)
        self.small.handlers = make_incorrect_handlers(0, 1, 2, 3)
        self.update_requirements(development_passes_required=7, label_accuracy_floor={"bug": 0.6})
        self.assert_prints(self.run_record("--hardware", "a box"), GOLDEN_NONE)

    def test_undecided(self):
        self.small.handlers = {DEV_TEXTS[1]: make_error_handler(500, "out of memory")}
        self.assert_prints(self.run_record("--hardware", "a box", "--limit", "3"), GOLDEN_UNDECIDED)

    def test_show(self):
        self.run_record()
        self.assert_prints(self.run_cli("show", "small:1b"), GOLDEN_SHOW)

    def test_compare(self):
        self.run_record()
        before = copy_directory(self.directory, self.make_directory() / "before")
        self.small.handlers = make_incorrect_handlers(2)
        self.update_requirements(history=make_messages(*"abcdef"), structured="label")
        self.run_record()
        self.assert_prints(self.run_cli("compare", before), GOLDEN_COMPARE)

    def test_import(self):
        self.directory = self.make_directory()
        rows = [
            f"{n},{c['report']},Seen {n} times.,{n % 2},ana" for n, c in enumerate(make_cases(30))
        ]
        rows += ["30,bug dev 0,Seen 0 times.,0,", "31,Odd,,#N/A,", "32,Blank,,,", "Total,,,15,"]
        (self.directory / "in.csv").write_text(
            "\n".join(["Export", "id,title,body,label,who", *rows])
        )
        self.assert_prints(self.run_cli("import", self.directory / "in.csv"), GOLDEN_IMPORT)


GOLDEN_CHOSEN = r"""
Use big:4b, chosen among the 2 of 3 candidates that could compete: on held-out
cases it got 3 of 3, 100% (43-100). That meets the required 88.89%, but the true
accuracy may be lower.

Label a report.
Required: accuracy 88.89% (8 of 9 development cases). Tie-break: smaller
download.

  model     correct  accuracy (95%)  verdict           0%     | required    100%
  small:1b      5/9  56% (26-82)     accuracy too low        [------o-----]|
> big:4b        9/9  100% (70-100)   chosen                            [---|---o
  other:4b: excluded, as it is not installed (ollama pull other:4b)

  model     median     p90  memory  download  ran on
  small:1b  100 ms  100 ms  500 MB    100 MB  CPU
  big:4b    480 ms  480 ms  500 MB    400 MB  GPU

big:4b by label: bug 3/3, feature 3/3, question 3/3.
Where the two most accurate differ, big:4b is correct in 4 cases and small:1b in
0, which could be chance (p = 0.125).
A pass means exactly the expected label.
Majority-class baseline: 33%.
TF-IDF baseline, cross-validated: 9 of 9, 100% (70-100).
Recorded with Ollama 0.24.0 on a box. Memory is as reported by Ollama.

- small:1b: thinks although think is false. Give it a token budget with "think":
  "low", or pin an instruct build.
"""
GOLDEN_NONE = r"""
No model qualifies among the 2 of 3 candidates that could compete. The best is
big:4b: 7 of 9 correct, 78% (45-94). Its verdict: recall too low (bug: 1 of 3,
needs 2).

Label a report.
Required: accuracy 77.78% (7 of 9 development cases), recall 60% for bug.
Tie-break: smaller download.

  model     correct  accuracy (95%)  verdict           0%     | required    100%
  small:1b      5/9  56% (26-82)     accuracy too low        [------o----|-]
  big:4b        7/9  78% (45-94)     recall too low              [-------|o---]
  other:4b: excluded, as it is not installed (ollama pull other:4b)

  model     median     p90  memory  download  ran on
  small:1b  100 ms  100 ms  500 MB    100 MB  CPU
  big:4b    480 ms  480 ms  500 MB    400 MB  GPU

big:4b by label: bug 1/3, feature 3/3, question 3/3.
Where the two most accurate differ, big:4b is correct in 2 cases and small:1b in
0, which could be chance (p = 0.5).
A pass means exactly the expected label.
Majority-class baseline: 33%.
TF-IDF baseline, cross-validated: 9 of 9, 100% (70-100).
Recorded with Ollama 0.24.0 on a box. Memory is as reported by Ollama.

- `show big:4b` lists its errors; use them on the prompt.
- To let models abstain, add "min_confidence": 0 and run `record`.
"""
GOLDEN_UNDECIDED = r"""
Undecided: it could still be small:1b, big:4b or no model.

Label a report.
Required: accuracy 88.89% (8 of 9 development cases). Tie-break: smaller
download.

  model     correct  accuracy (95%)  verdict
  small:1b      2/2  100% so far     pending
  big:4b        3/3  100% so far     pending
  other:4b: excluded, as it is not installed (ollama pull other:4b)

  model     median     p90  memory  download  ran on
  small:1b  100 ms  100 ms  500 MB    100 MB  CPU
  big:4b    480 ms  480 ms  500 MB    400 MB  GPU

small:1b by label: bug 1/1, feature 1/1, question 0/0.
A pass means exactly the expected label.
Majority-class baseline: 33%.
TF-IDF baseline, cross-validated: 9 of 9, 100% (70-100).
Recorded with Ollama 0.24.0 on a box. Memory is as reported by Ollama.

- small:1b and big:4b: some cases are not yet recorded with this request, pin
  and runtime. Run `record`.
- 1 case of small:1b: the request failed: HTTP 500: out of memory. The next
  `record` retries.
"""
GOLDEN_SHOW = r"""
small:1b: 5 of 9 development cases correct
  label     precision  recall    F1  cases
  bug            100%     33%  0.50      3
  question        50%     67%  0.57      3
  feature         67%     67%  0.67      3
  macro-F1                     0.58

  expected \ predicted  bug  question  feature  other
  bug                     1         2        0      0
  question                0         2        1      0
  feature                 0         0        2      1

      2 x bug predicted as "question"
      1 x question predicted as "feature"
      1 x feature predicted as "Feature"
  [d0] bug dev 0
      expected "bug", predicted "question"
  [d1] question dev 1
      expected "question", predicted "feature"
  [d3] bug dev 3
      expected "bug", predicted "question"
  [d8] feature dev 8
      thinking: Is it new?
      expected "feature", predicted "Feature"
"""
GOLDEN_COMPARE = r"""
2 inputs differ, so no one of them can take the credit:
  history: edited (0 -> 6 entries)
  structured: null -> "label"
Results:
  big:4b -> small:1b: 9 -> 8 correct of 9 cases; 0 gained and 1 lost, which
    could be chance (p = 1.0). Median 480 ms -> 100 ms.
  small:1b: 5 -> 8 correct of 9 cases; 4 gained and 1 lost, which could be
    chance (p = 0.375). Median 100 ms -> 100 ms.
  big:4b: 9 -> 9 correct of 9 cases; 0 gained and 0 lost. Median 480 ms -> 480
    ms.
Outcome:
  Before: Use big:4b, chosen among the 2 of 3 candidates that could compete: on
    held-out cases it got 3 of 3, 100% (43-100). That meets the required 88.89%,
    but the true accuracy may be lower.
  Now: Use small:1b, chosen among the 2 of 3 candidates that could compete: on
    held-out cases it got 3 of 3, 100% (43-100). That meets the required 88.89%,
    but the true accuracy may be lower.
"""
GOLDEN_IMPORT = r"""
Read 34 rows.
  text: "title", "body"
  answer: "label"
  id: "id"
  not used: "who"
     18 added to cases-development.json
      6 added to cases-held-out.json
      1 left out, with a spreadsheet error in a cell: row 34
      1 left out, with no text: row 36
      1 left out, with no answer: row 35
      1 left out, repeating an earlier row: row 33
      6 left out, to serve as examples in requirements.json: rows 16, 18, 22,
        23, 27, 29
Skipped, above the header: row 1.
Wrote requirements.json, with 6 examples. The required accuracy is 90%, in
  replies like this: "0" | "1"
The first case, as it will be sent:
  Text: title: question dev 4

  body: Seen 4 times.

  Which label fits this text?
The correct reply: "0"
- Labels such as "0" need an explanation in system_prompt.
Next: `pin TAG...`, then `record`.
"""


class OutputTest(SubprocessMixin, TwoModelTestCase):
    UNSAFE_TEXT = "=cmd|' <script>`x`[a](b) \x1b[31m\x9b\u2028\u202e\u2066 \ud800 \U0001f600\r\nend"
    FORMATS = ("text", "json", "markdown", "csv")

    def run_on_terminal(self, *arguments, **env):
        controller, terminal = os.openpty()
        self.addCleanup(os.close, controller)
        env = {"NO_COLOR": "", "TERM": "xterm"} | env
        process = self.start_process(*arguments, env=env, stdout=terminal, stderr=terminal)
        os.close(terminal)
        output = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(controller, 65536):
                output += chunk
        self.assertEqual(process.wait(), 0)
        return output.decode()

    @posix_only
    def test_terminal_output(self):
        self.small.handlers = make_incorrect_handlers(0)
        output = self.run_on_terminal("record")
        self.assertIn("small:1b: 4/9, 75%", output)
        self.assertIn("\x1b[1;32m", output)
        for plain in {"NO_COLOR": "1"}, {"TERM": "dumb"}, {"TERM": "", "WT_SESSION": ""}:
            with self.subTest(plain=plain):
                self.assertNotIn("\x1b", self.run_on_terminal("record", "--again", **plain))
        self.assertNotRegex(self.run_record("--again").text, "\x1b|75%")

    def test_lines_fit_width(self):
        long = Model(
            "hf.co/Some-One/A-Rather-Long-Name-1B-Instruct-GGUF:Q4_K_M",
            1,
            make_incorrect_handlers(0),
            5000,
        )
        self.set_candidates(long, self.big)
        self.update_requirements(
            variants={"plain": {}, "with examples": {}}, median_reply_ms_limit=200
        )
        self.update_requirements(memory_mb_limit=1)
        self.run_record()
        for width, mode in itertools.product((80, 97, 120), ("decide", "show")):
            with self.subTest(width=width, mode=mode):
                os.environ["COLUMNS"] = str(width)
                out = self.run_cli(mode).out
                self.assertLessEqual(max(map(len, out.splitlines())), width)
                self.assertEqual(out.count("hf.co"), out.count(long.name))

    def test_plot_marks_required_accuracy(self):
        self.write_cases(make_cases(150))
        self.small.handlers = make_incorrect_handlers(*range(16))
        self.big.handlers = make_incorrect_handlers(*range(15))
        self.update_requirements(development_passes_required=135)
        out = self.run_record().out
        self.assertRegex(out, r"small:1b .*o\|")
        self.assertRegex(out, r"big:4b .*\|o")

    def test_cost_table_values(self):
        self.write_cases(make_cases(20))
        self.small.gpu_share = 0.999
        self.small.handlers = {
            DEV_TEXTS[0]: make_reply_handler("bug", ms=900),
            DEV_TEXTS[3]: make_reply_handler("bug", ms=700),
        }
        self.assertRegex(self.run_record().out, "small:1b +100 ms +700 ms .* 99% GPU")

    def record_unsafe_text(self):
        unsafe_case = {
            "id": self.UNSAFE_TEXT,
            "report": "bug " + self.UNSAFE_TEXT,
            "expected": "bug",
        }
        handlers = {
            unsafe_case["report"]: make_reply_handler(self.UNSAFE_TEXT),
            DEV_TEXTS[0]: make_error_handler(500, self.UNSAFE_TEXT),
            **make_incorrect_handlers(1),
        }
        self.set_candidates(Model("hf.co/Some_One/Tiny-GGUF:Q8_0", 1, handlers), self.big)
        self.update_requirements(application=self.UNSAFE_TEXT)
        self.write_cases([unsafe_case, *make_cases(9)])
        self.assert_chosen(self.run_record("--hardware", self.UNSAFE_TEXT), "big:4b")

    def test_control_characters_escaped(self):
        self.record_unsafe_text()
        self.assertIn(
            self.UNSAFE_TEXT, [reply.get("text") for reply in self.read_observations("reply")]
        )
        results = [self.run_cli("--format", name) for name in self.FORMATS]
        results += [
            self.run_cli("show"),
            self.run_cli("compare", self.directory),
            self.run_cli("show", self.UNSAFE_TEXT),
        ]
        for result in results:
            with self.subTest(result.out[:40]):
                self.assertNotRegex(result.out + result.err, "[\x1b\x9b\u2028\u202e\u2066\ud800\r]")
                self.assertIn("Tiny-GGUF", result.text)
        self.assertEqual(
            self.run_cli("--format", "json").out, (self.directory / sm.DECISION).read_text()
        )

    def test_legacy_console_encodings(self):
        self.record_unsafe_text()
        ascii_environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        cp1252_environment = {"PYTHONIOENCODING": "cp1252"}
        check_process = self.start_process(
            "decide", "--check", env=ascii_environment | {"PYTHONHASHSEED": "7"}
        )
        show_process = self.start_process("show", env=cp1252_environment)
        csv_process = self.start_process("--format", "csv", env=cp1252_environment)
        self.assertIn(b"\\U0001f600", check_process.communicate()[0])
        self.assertIn(b"\\U0001f600", show_process.communicate()[0])
        self.assertIn("\U0001f600".encode(), csv_process.communicate()[0])
        self.assertEqual(
            [p.returncode for p in (check_process, show_process, csv_process)], [0, 0, 0]
        )

    def test_markdown_escaping(self):
        self.record_unsafe_text()
        text = self.run_cli("--format", "markdown").out
        self.assertEqual(text.count(r"=cmd\|' &lt;script&gt;\`x\`\[a\](b)"), 3)
        self.assertIn(r"| hf.co/Some\_One/Tiny-GGUF:Q8\_0 | 7/9 |", text)

    def test_markdown_heading_escaping(self):
        self.record_unsafe_text()
        self.update_requirements(application="\\| *a* ~b~ #1 $c$ &lt;")
        heading = self.run_cli("--format", "markdown").out.splitlines()[0]
        self.assertEqual(heading, r"### \\\| \*a\* \~b\~ \#1 \$c\$ &amp;lt;")
        compared = self.run_cli("compare", self.directory, "--format", "markdown").out
        self.assertIn("\n- hf.co/Some\\_One/Tiny-GGUF:Q8\\_0: 7 -&gt; 7", compared)

    def test_csv_escapes_formulas(self):
        starts = ["=1+1", "+1", "-1", "@SUM(A1)", " =1"]
        self.write_cases(
            [*make_cases(9), *({"id": s, "report": s, "expected": "bug"} for s in starts)]
        )
        self.small.handlers = {DEV_TEXTS[0]: make_reply_handler('=HYPERLINK("x")\nmore')}
        first, *rows = csv.DictReader(io.StringIO(self.run_record("--format", "csv").out))
        self.assertEqual([first["big:4b"], first["big:4b outcome"]], ["bug", "pass"])
        self.assertEqual(first["small:1b"], '\'=HYPERLINK("x")\nmore')
        self.assertEqual([row["report"] for row in rows[8:]], ["'" + start for start in starts])


class DiagnosisTest(TwoModelTestCase):
    def test_show_held_out_flag(self):
        (self.directory / "a.png").write_bytes(make_png(1))
        self.write_cases(make_cases(9), [make_cases(1, "held")[0] | {"images": ["a.png"]}])
        self.small.show_overrides = VISION_CAPABILITIES
        self.small.handlers = make_incorrect_handlers(0) | {
            HELD_OUT_TEXTS[0]: make_reply_handler("feature")
        }
        self.run_record()
        self.assertNotIn("[h0]", self.run_cli("show").out)
        self.assert_output(self.run_cli("show", "--held-out"), 0, "[h0]", "a.png")

    def test_compare_lists_changed_inputs(self):
        self.small.handlers = make_incorrect_handlers(0, 1, 2)
        self.run_record()
        before = copy_directory(self.directory, self.make_directory() / "before")
        self.small.handlers = make_incorrect_handlers(8)
        self.update_requirements(options={"top_k": 5}, median_reply_ms_limit=900)
        self.write_cases([case | {"id": f"n{n}"} for n, case in enumerate(make_cases(10)[::-1])])
        self.server.version = "0.35.0"
        self.machine = self.machine | {"cpus": "999 CPUs"}
        self.big.digest = "e" * 64
        self.pin_models(self.small, self.big)
        self.run_record("--again")
        names = ["options.top_k", "median_reply_ms_limit", "cases: ", "eeeeeeeeeeee"]
        names += ["0.35.0", "999 CPUs", "6 -> 8", "big:4b -> small:1b"]
        self.assert_output(self.run_cli("compare", before), 0, *names)

    def test_compare_missing_directory(self):
        self.run_record()
        before = self.make_directory()
        self.assert_output(self.run_cli("compare", before / "gone"), 1, "gone")

    def test_compare_added_variants(self):
        self.run_record()
        before = copy_directory(self.directory, self.make_directory() / "before")
        self.update_requirements(variants={"a": {}, "b": {}})
        result = self.run_cli("compare", before)
        self.assert_output(result, 0, "big:4b -> big:4b (a)", "big:4b -> big:4b (b)")
        self.assertNotIn("credit", result.out)

    def test_compare_omits_biased_p_value(self):
        self.run_record()
        before = copy_directory(self.directory, self.make_directory() / "before")
        self.small.handlers = make_incorrect_handlers(0)
        self.delete_run_log()
        self.run_record("--stop-early")
        self.assertNotIn("p = ", self.run_cli("compare", before).text)
        self.run_record()
        self.assertIn("p = ", self.run_cli("compare", before).text)


class ResultDetailTest(InterruptMixin, TwoModelTestCase):
    def test_threshold_table_rounding(self):
        self.write_cases(make_cases(49))
        self.update_requirements(development_passes_required="80%", min_confidence=0)
        self.small.handlers = make_incorrect_handlers(*range(10))
        self.assertRegex(self.run_record().out, r"small:1b +39/49 +79\.6% ")
        self.assertRegex(self.run_cli("show", "small:1b").out, r"0\.9 +100% +79\.6% ")

    def test_csv_confidence_columns(self):
        self.update_requirements(min_confidence=0)
        self.small.handlers = {DEV_TEXTS[0]: make_label_handler("bug", confidence=0.25)}
        heading, *rows = csv.reader(io.StringIO(self.run_record("--limit=1", "--format=csv").out))
        self.assertEqual(heading[-2:], ["big:4b confidence", "small:1b confidence"])
        self.assertEqual([rows[0][-2:], rows[1][-2:]], [["1", "0.25"], ["", ""]])

    def test_progress_into_pipe(self):
        self.small.ms = 10_000
        self.assertIn("small:1b: 4/9, 100% correct, about 3:20 left", self.run_record().err)

    def test_show_during_recording(self):
        outputs = []
        self.small.handlers = {
            DEV_TEXTS[4]: make_side_effect_handler(lambda: outputs.append(self.run_show()))
        }
        self.run_record()
        self.assertIn("4 more responses", outputs[0])

    def run_show(self):
        """Return the title of `show`, without redirecting the streams of a running `record`."""
        selection = sm.load_selection(self.directory).selection
        [result] = sm.find_results(selection, ["small:1b"])
        return next(sm.render_errors(selection.rule, result, False, None, sm.Terminal(200)))

    def test_interrupted_model_not_stopped_early(self):
        self.small.handlers = {DEV_TEXTS[4]: self.interrupt_request}
        self.assertEqual(self.run_record("--stop-early").code, 130)
        self.assertRegex(self.run_cli().out, "small:1b .* unfinished +pending")

    def test_markdown_mentions_are_code(self):
        self.update_requirements(application="Ask @ana_b at https://x.invalid/a_b or www.x.invalid")
        heading = self.run_record("--format=markdown").out.splitlines()[0]
        self.assertEqual(heading, "### Ask `@ana_b` at `https://x.invalid/a_b` or `www.x.invalid`")

    def save_baseline(self):
        self.run_record()
        return copy_directory(self.directory, self.make_directory() / "before")

    def test_compare_counts_case_changes(self):
        before = self.save_baseline()
        self.write_cases([make_cases(1)[0] | {"expected": "feature"}, *make_cases(11)[1:]])
        self.assert_output(self.run_cli("compare", before), 0, "2 added, 3 removed, 1 relabelled")

    def test_compare_ignores_removed_candidate(self):
        before = self.save_baseline()
        self.pin_models(self.small)
        self.update_requirements(system_prompt="Sort it.")
        self.assertNotIn("credit", self.run_cli("compare", before).out)

    def test_compare_counts_answered_cases(self):
        self.update_requirements(development_passes_required="90%", min_confidence=0)
        self.small.handlers = {DEV_TEXTS[0]: make_label_handler("feature", confidence=0.5)}
        before = self.save_baseline()
        self.update_requirements(min_confidence=0.9, answered_share_floor=0.5)
        self.assert_output(self.run_cli("compare", before), 0, "8 of 9 -> 8 of 8")


# ==== Import and starters =========================================================================


def make_csv(count, start=0):
    rows = sorted(f"{c['expected']},{c['report']}\n" for c in make_cases(count)[start:])
    return "label,text\n" + "".join(rows)


def format_json_lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


class ImportTestCase(CliTestCase):
    def run_import(self, content, *flags, name="export.csv"):
        path = self.directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = self.run_cli("import", path, *flags)
        path.unlink()
        return result

    def import_fresh(self, content, *flags, **settings):
        """Import `content` into a clean directory. Return the expected answers by input text."""
        for name in sm.REQUIREMENTS, *sm.CASE_FILES:
            (self.directory / name).unlink(missing_ok=True)
        self.last_result = self.run_import(content, *flags, **settings)
        self.assert_output(self.last_result, 0)
        return {case["report"]: case["expected"] for case in self.read_all_cases() + self.examples}

    @property
    def requirements(self):
        return self.read_json(sm.REQUIREMENTS)

    @property
    def examples(self):
        return self.requirements.get("examples", [])

    def read_all_cases(self):
        return self.read_json(sm.DEVELOPMENT)["cases"] + self.read_json(sm.HELD_OUT)["cases"]

    def count_labels(self, name):
        return Counter(case["expected"] for case in self.read_json(name)["cases"])

    def assert_rejected(self, content, flags, *names, **settings):
        before = read_files(self.directory)
        self.assert_output(self.run_import(content, *flags, **settings), 1, *names)
        self.assertEqual(read_files(self.directory), before)


class FirstImportTest(ImportTestCase):
    def test_import_to_decision(self):
        self.import_fresh(make_csv(60))
        self.server.install_models(
            Model("a/good:1b", 2), Model("bad:1b", 1, default_handler=make_label_handler("bug"))
        )
        self.assertEqual(self.run_cli("pin", "a/good:1b", "bad:1b").code, 0)
        self.assert_chosen(self.run_record(), "a/good:1b")
        self.assertEqual(self.decision["request"]["format"]["type"], "string")
        options = self.decision["request"]["options"]
        self.assertEqual((options["repeat_penalty"], options["presence_penalty"]), (1, 0))
        self.assertIs(self.decision["request"]["logprobs"], True)
        self.assertNotIn("pin", self.run_import(make_csv(63)).out)

    def test_default_minimum_recall(self):
        rows = [("spam" if n % 8 == 0 else "ham", n) for n in range(800)]
        self.import_fresh("label,text\n" + "".join(f"{label},{label} {n}\n" for label, n in rows))
        handlers = {f"spam {n}": make_label_handler("ham") for n in range(800) if n % 3}
        self.set_candidates(Model("lax:1b", handlers=handlers))
        self.update_requirements(development_passes_required="85%")
        self.assert_none_qualifies(self.run_record())
        self.assertIs(self.get_check("lax:1b", "development passes")["met"], True)
        self.assertRegex(self.decision["summary"], "recall too low.*spam")

    def test_split_is_stratified(self):
        self.import_fresh(make_csv(120), "--examples", "0")
        self.assertEqual(self.count_labels(sm.HELD_OUT), dict.fromkeys(LABELS, 10))
        self.assertEqual({case["expected"] for case in self.read_all_cases()[:12]}, set(LABELS))

    def test_split_ignores_row_order(self):
        self.import_fresh(make_csv(120))
        first = read_files(self.directory)
        header, *rows = make_csv(120).splitlines()
        self.import_fresh("\n".join([header, *reversed(rows)]))
        self.assertEqual(read_files(self.directory), first)

    def test_split_disabled(self):
        self.import_fresh(make_csv(120), "--held-out", "0")
        self.assertEqual(self.read_json(sm.HELD_OUT)["cases"], [])

    def test_split_with_two_rows_per_label(self):
        self.import_fresh("text,label\n" + "".join(f"t{n},k{n // 2}\n" for n in range(40)))
        self.assertEqual(len(self.read_json(sm.HELD_OUT)["cases"]), 10)

    def test_split_keeps_development_case_per_label(self):
        self.import_fresh(
            make_csv(12) + "rare,one of a kind\n", "--held-out", "0.9", "--examples", "0"
        )
        self.assertEqual(self.count_labels(sm.DEVELOPMENT), dict.fromkeys([*LABELS, "rare"], 1))

    def test_example_count(self):
        for rows, flags, count in (
            (150, [], 24),
            (32, [], 6),
            (14, [], 0),
            (32, ["--examples=9"], 9),
        ):
            with self.subTest(rows=rows, flags=flags, count=count):
                self.assertEqual(len(self.import_fresh(make_csv(rows), *flags)), rows)
                self.assertEqual(
                    (len(self.examples), len(self.read_all_cases())), (count, rows - count)
                )
                for start in range(0, count, 3):
                    self.assertCountEqual(
                        [e["expected"] for e in self.examples[start:][:3]], LABELS
                    )

    def test_examples_are_typical(self):
        rows = [f"a,{n}\nb,{n + 60}\n" for n in range(10, 40)]
        rows += [f"a,crash {n}\nb,how {n + 50}\n" for n in range(9)]
        self.import_fresh("label,text\n" + "".join(rows), "--examples", "4")
        first_words = [example["report"].split()[0] for example in self.examples]
        self.assertCountEqual(first_words, ["crash", "how"] * 2)

    def test_examples_fit_context_length(self):
        rows = [f"{n % 2},{n} {'x' * (14_000 if n % 5 else 50)}\n" for n in range(100)]
        self.import_fresh("label,text\n" + "".join(rows))
        characters = sum(len(example["report"]) for example in self.examples)
        self.assertTrue(0 < characters < 2 * self.requirements["context_tokens"] - 15_000 - 512)

    def test_examples_with_long_texts(self):
        for labels, length, minimum_count in (2, 250, 14), (40, 100, 40):
            with self.subTest(labels=labels, length=length):
                rows = [f"k{n % labels},{n} {'x' * (length + n % 29)}\n" for n in range(240)]
                self.import_fresh("label,text\n" + "".join(rows))
                self.assertGreaterEqual(len(self.examples), minimum_count)

    def test_last_example_label(self):
        for distinctive_label, other in ("a", "b"), ("b", "a"):
            with self.subTest(distinctive_label=distinctive_label, other=other):
                rows = [f"{distinctive_label},win cash {n}\n{other},word{n}\n" for n in range(40)]
                self.import_fresh("label,text\n" + "".join(rows))
                self.assertEqual(self.examples[-1]["expected"], distinctive_label)

    def test_examples_preserve_rare_label(self):
        rows = [f"{'spam' if n < 14 else 'ham'} {n}" for n in range(120)]
        self.import_fresh("text,label\n" + "".join(f"{row},{row.split()[0]}\n" for row in rows))
        self.assertEqual([e["expected"] for e in self.examples].count("spam"), 2)
        self.assertEqual(self.count_labels(sm.HELD_OUT)["spam"], 3)
        self.set_candidates(
            Model("lax:1b", handlers=dict.fromkeys(rows[:7], make_label_handler("ham")))
        )
        self.assert_none_qualifies(self.run_record())

    def test_default_required_accuracy(self):
        def make_rows(count, rare):
            return "text,label\n" + "".join(f"t{n},{'ab'[n >= rare]}\n" for n in range(count))

        for count, rare, required_accuracy in (
            (132, 60, "90%"),
            (400, 8, "90%"),
            (80, 4, "96%"),
            (800, 2, "100%"),
        ):
            with self.subTest(count=count, rare=rare, required_accuracy=required_accuracy):
                self.import_fresh(make_rows(count, rare), "--examples", "0")
                self.assertEqual(
                    self.requirements["development_passes_required"], required_accuracy
                )
        self.assert_output(
            self.run_import("text,label\n" + "".join(f"u{n},a\n" for n in range(9))), 0
        )
        self.assertEqual(self.requirements["development_passes_required"], "90%")

    def test_context_length_counts_bytes(self):
        self.import_fresh("text,label\n" + "".join(f"{'क' * 900}{n},k{n % 2}\n" for n in range(30)))
        example_bytes = sum(len(example["report"].encode()) for example in self.examples)
        self.assertGreater(self.requirements["context_tokens"], example_bytes + 2700 + 256)

    def test_output_tokens_fit_longest_reply(self):
        answers = [{f"field {k}": f"value {k} of the row {n}" for k in range(30)} for n in range(5)]
        self.import_fresh(
            format_json_lines({"text": n, "expected": a} for n, a in enumerate(answers)),
            name="x.jsonl",
        )
        self.assertGreaterEqual(self.requirements["output_tokens"], len(json.dumps(answers[0])))

    def test_near_duplicates_merged(self):
        rows = "text,label\nIt hangs,a\nIT HANGS,a\nit  hangs.,a\n壊れた。,b\n壊れた,b\n"
        self.assertEqual(self.import_fresh(rows), {"It hangs": "a", "壊れた。": "b"})
        self.run_import("text,label\nit hangs,a\n")
        self.assertEqual(len(self.read_all_cases()), 2)


class SamplingTest(ImportTestCase):
    def setUp(self):
        super().setUp()
        # BaselineTest covers the classifier, which would take most of the time here.
        self.enterContext(mock.patch.object(sm, "evaluate_classifier", return_value=None))

    def make_rows(self, count, start=0):
        """Return a CSV of `count` rows: 90% have one label, and the rest 40 rare labels."""
        labels = (f"r{n // 10 % 40}" if n % 10 == 0 else "usual" for n in itertools.count(start))
        return "text,label\n" + "".join(f"t{start + n},{next(labels)}\n" for n in range(count))

    def test_sample_is_stratified(self):
        for size in 100, 190, 200:
            with self.subTest(size=size):
                self.import_fresh(self.make_rows(4000), "--sample", size, "--examples", "0")
                labels = Counter(case["expected"] for case in self.read_all_cases())
                self.assertAlmostEqual(labels.total(), size, delta=1)
                self.assertAlmostEqual(labels["usual"], 0.9 * size, delta=2)

    def test_sample_rate_persists(self):
        self.import_fresh(self.make_rows(3000))
        self.assertIn("--sample", self.last_result.out)
        self.import_fresh(self.make_rows(3000), "--sample", "100")
        small = self.read_all_cases()
        self.run_import(self.make_rows(3000))
        self.assertEqual(self.read_all_cases(), small)
        self.run_import(self.make_rows(300, start=3000))
        self.assertAlmostEqual(len(self.read_all_cases()), 110, delta=2)
        self.run_import(self.make_rows(3000), "--sample", "300")
        self.assertAlmostEqual(len(self.read_all_cases()), 310, delta=10)

    def test_sample_rate_across_small_files(self):
        self.import_fresh(self.make_rows(1000), "--sample", "20", "--examples", "0")
        for start in range(1000, 2000, 25):
            self.run_import(self.make_rows(25, start))
        labels = Counter(case["expected"] for case in self.read_all_cases())
        self.assertAlmostEqual(labels.total(), 40, delta=8)
        self.assertGreater(labels["usual"], 0.75 * labels.total())

    def test_suggested_sample_size(self):
        rows = "text,label\n" + "".join(
            f"t{n},{'ham' if n % 50 else 'spam'}\n" for n in range(2000)
        )
        self.import_fresh(rows, "--sample", "100")
        self.run_import(rows, "--sample", re.search(r"spam from (\d+)", self.last_result.text)[1])
        self.assertIn(self.count_labels(sm.DEVELOPMENT)["spam"], (10, 11))


class ImportPropertyTest(ImportTestCase):
    """Files of many sizes, skews and scripts, each imported in several batches."""

    ALPHABETS = ("abcdefg ", "0123456789-", "абвгдеж ", "कखगघचछ ", "日本語の文章")

    def make_random_rows(self, rng):
        alphabet = rng.choice(self.ALPHABETS)
        labels = [f"k{n}" for n in range(rng.choice((2, 2, 3, 12)))]
        weights = [rng.choice((1, 1, 10, 60)) for _ in labels]
        length = rng.choice((10, 10, 150, 700))
        answers = labels + rng.choices(labels, weights, k=rng.choice((2, 15, 60, 250)))
        rows = [
            (f"{n}x{''.join(rng.choices(alphabet, k=length))}x", a) for n, a in enumerate(answers)
        ]
        near_duplicates = [(text.upper() + ".", answer) for text, answer in rng.sample(rows, 2)]
        return rows + near_duplicates, len(labels)

    def reply_if_prompt_fits(self, call):
        """Reply correctly, reporting one prompt token for each byte that is no ASCII letter."""
        prompt = "".join(message["content"] for message in call.body["messages"])
        tokens = len(re.sub("[a-zA-Z ]", "", prompt).encode()) + len(prompt) // 4
        make_label_handler(
            self.answers.get(call.text.lower().rstrip("."), ""), prompt_eval_count=tokens
        )(call)

    def test_random_imports_choose_perfect_model(self):
        for seed in range(int(os.environ.get("IMPORTS", "15"))):
            with self.subTest(seed=seed):
                rng = random.Random(seed)
                self.directory = self.make_directory()
                rows, labels = self.make_random_rows(rng)
                self.answers = {text.lower().rstrip("."): answer for text, answer in rows}
                flags = [
                    "--type",
                    "label=label",
                    *rng.choice(([], ["--sample", rng.choice((8, 50))])),
                ]
                ends = [*sorted(rng.choices(range(labels, len(rows)), k=3)), len(rows)]
                for start, end in itertools.pairwise([0, *ends]):
                    batch = "".join(
                        f"{text},{answer}\n" for text, answer in rows[max(start - 3, 0) : end]
                    )
                    self.assert_output(self.run_import("text,label\n" + batch, *flags), 0)
                    flags = []

                texts = [
                    case["report"].lower().rstrip(".")
                    for case in self.read_all_cases() + self.examples
                ]
                self.assertEqual(len(set(texts)), len(texts), seed)
                majority_label = self.count_labels(sm.DEVELOPMENT).most_common(1)[0][0]
                baseline = Model(
                    "constant:1", 1, default_handler=make_label_handler(majority_label)
                )
                self.set_candidates(
                    baseline, Model("perfect:1", 2, default_handler=self.reply_if_prompt_fits)
                )
                self.assert_chosen(self.run_record("--stop-early"), "perfect:1")


class IncrementalImportTest(ImportTestCase):
    def test_import_preserves_existing_cases(self):
        self.import_fresh(make_csv(60))
        self.update_requirements(system_prompt="Mine.", development_passes_required=33)
        before = {name: self.read_json(name) for name in (sm.REQUIREMENTS, *sm.CASE_FILES)}
        self.assert_output(self.run_import(make_csv(120)), 0, '33 -> "91.6%"')
        self.assertEqual(
            self.requirements, before[sm.REQUIREMENTS] | {"development_passes_required": "91.6%"}
        )
        for name, old, new in (sm.DEVELOPMENT, 36, 81), (sm.HELD_OUT, 12, 27):
            with self.subTest(name=name):
                cases = self.read_json(name)["cases"]
                self.assertEqual((cases[:old], len(cases)), (before[name]["cases"], new))
        self.assertNotIn(" -> ", self.run_import(make_csv(130)).out)

    def test_unknown_label_rejected(self):
        self.import_fresh(make_csv(60))
        self.assert_rejected("text,label\nnew,spam\n", [], "row 2", '"spam"')

    def test_examples_from_new_rows(self):
        self.import_fresh(make_csv(60))
        examples, cases = self.examples, self.read_all_cases()
        self.assert_output(self.run_import(make_csv(93), "--examples", "30"), 0, "12 -> 42")
        self.assertEqual(
            (self.examples[:12], len(self.read_all_cases())), (examples, len(cases) + 3)
        )

    def test_reimport_after_edit(self):
        rows = "id,text,label\n1,Ana is cross,a\n2,Bo is glad,b\n3,Cy is out,b\n"
        self.import_fresh(rows)
        kept = [
            c | {"report": c["report"].replace("Ana", "X")}
            for c in self.read_all_cases()
            if c["id"] != "3"
        ]
        self.write_json(sm.DEVELOPMENT, self.read_json(sm.DEVELOPMENT) | {"cases": kept})
        self.write_json(sm.HELD_OUT, {"cases": []})
        self.run_import(rows)
        self.assertEqual(self.read_all_cases(), kept)

    def test_reused_ids_made_unique(self):
        self.import_fresh("id,text,label\n1,Ana is cross,a\n2,Bo is glad,b\n")
        self.run_import("id,text,label\n1,Di is new,a\n2,Ed is new,b\n")
        self.assertEqual(len({case["id"] for case in self.read_all_cases()}), 4)

    def test_edited_case_matched_by_id(self):
        rows = "id,text,label\n1,Ana is cross,a\n2,Bo is glad,b\n3,Cy is out,b\n"
        self.import_fresh(rows, "--held-out", "0")
        cases = [c | {"report": c["report"].replace("Ana", "X")} for c in self.read_all_cases()]
        self.write_json(sm.DEVELOPMENT, {"cases": cases})
        self.run_import(rows)
        self.assertEqual(self.read_all_cases(), cases)

    def test_context_length_grows_for_new_rows(self):
        self.import_fresh(make_csv(60))
        self.update_requirements(context_tokens=700)
        self.run_import(make_csv(66))
        self.assertEqual(self.requirements["context_tokens"], 700)
        self.assert_output(self.run_import(f"text,label\n{'क' * 999},bug\n"), 0, "700 -> 4096")

    def test_column_mapping_persists(self):
        rows = "title,notes,kind\nA,1,x\nB,2,y\n"
        self.import_fresh(rows, "--report", "title", "--report", "notes", "--expected", "kind")
        self.assertEqual(self.run_import(rows + "C,3,x\n").code, 0)
        reports = [case["report"] for case in self.read_all_cases()]
        self.assertCountEqual(reports, [f"title: {t}\n\nnotes: {n}" for t, n in ("A1", "B2", "C3")])
        self.assert_rejected("title,kind\nD,x\n", [], '"notes"')
        self.assertEqual(self.run_import("text,label\nE,x\n").code, 0)
        self.run_import(rows, "--report=title", "--report=notes", "--expected=kind")
        self.assertEqual(len(self.read_all_cases()), 4)

    def test_remapped_rows_rejected(self):
        rows = "title,body,label\nA,one,x\nB,two,y\n"
        self.import_fresh(rows)
        self.assert_rejected(rows, ["--report", "title"], "row 2", "--report")
        self.import_fresh(rows, "--report", "title")
        # Version 0.1.0 stored no import state.
        self.write_json(sm.DEVELOPMENT, {"cases": self.read_all_cases()})
        self.assert_rejected(rows, [], "row 2", "--report")

    def test_long_texts_require_clip(self):
        rows = f"text,label\n{'x' * 210_000},a\n{'x' * 20_000}y,a\nnul\0,b\n"
        self.assert_rejected(rows, [], "row 2", "--clip")
        self.assertEqual(self.import_fresh(rows, "--clip"), {"x" * 210_000: "a", "nul\0": "b"})
        before = self.read_all_cases()
        self.update_requirements(max_report_characters=100)
        self.assertEqual((self.run_import(rows).code, self.read_all_cases()), (0, before))


class BaselineTest(ImportTestCase):
    def test_cross_validation(self):
        """Two texts have the other label's words, and would be correct only if trained on."""
        texts = {f"{word} {n}": word for word in ("crash", "please") for n in range(100, 109)}
        texts |= {"crash zebra yak": "please", "please otter newt": "crash"}
        self.import_fresh(
            format_csv(["text", "label"], texts.items()), "--held-out=0", "--examples=0"
        )
        self.set_candidates(Model("m:1"))
        self.assert_output(
            self.run_record(), 0, "TF-IDF baseline, cross-validated: 18 of 20, 90% (69-98)"
        )
        self.assertNotIn("TF-IDF", json.dumps(self.decision))

    def test_noise_scores_near_chance(self):
        rng = random.Random(11)
        cases = [
            sm.Case("", "".join(rng.choices("abcdef ", k=30)), expected=rng.choice(LABELS))
            for _ in range(300)
        ]
        schema = sm.AnswerSchema(is_label_task=True)
        self.assertAlmostEqual(sm.evaluate_classifier(schema, cases, cases).hits, 100, delta=30)

    def test_rows_beyond_sample(self):
        self.import_fresh(make_csv(300), "--sample=60", "--examples=0")
        self.assert_output(self.last_result, 0, "trained on 240 rows", "45 of 45")
        self.import_fresh(make_csv(300))
        self.assertNotIn("TF-IDF", self.last_result.out)


class CorrectedAnswerTest(ImportTestCase):
    def get_answers(self):
        return {case["report"]: case["expected"] for case in self.read_all_cases() + self.examples}

    def test_differences_counted_without_flag(self):
        self.import_fresh(make_csv(60))
        before = read_files(self.directory)
        result = self.run_import(make_csv(60).replace("bug,", "feature,"))
        self.assert_output(result, 0, "20 stored answers", "--update")
        self.assertEqual(read_files(self.directory), before)

    def test_update_changes_only_answers(self):
        rng = random.Random(10)
        for flags in [], *(["--sample", size] for size in (20, 35, 50)):
            with self.subTest(flags):
                labels = {f"t{n}": rng.choice(LABELS) for n in range(120)}
                stored = self.import_fresh(format_csv(["text", "label"], labels.items()), *flags)
                ids = [[c["id"] for c in self.read_json(name)["cases"]] for name in sm.CASE_FILES]
                labels |= dict.fromkeys(rng.sample(sorted(labels), 40), "bug")
                change_count = sum(stored[text] != labels[text] for text in stored)
                for expected_count in change_count, 0:
                    result = self.run_import(
                        format_csv(["text", "label"], labels.items()), "--update"
                    )
                    self.assertEqual(result.out.count(" updates "), expected_count)
                    self.assertEqual(self.get_answers(), {text: labels[text] for text in stored})
                after = [[c["id"] for c in self.read_json(name)["cases"]] for name in sm.CASE_FILES]
                self.assertEqual(after, ids)

    def test_established_label_not_questioned(self):
        self.import_fresh(make_csv(60))
        rows = "".join(f"bug,new {n}\n" for n in range(20))
        self.assertNotIn("mistake", self.run_import(f"label,text\n{rows}feature,one\n").out)


class OwnTestFileTest(ImportTestCase):
    def count_cases(self):
        return [len(self.read_json(name)["cases"]) for name in sm.CASE_FILES]

    def test_whole_file_in_one_split(self):
        self.import_fresh(make_csv(30), "--held-out", "1")
        self.assertEqual((self.count_cases(), self.examples), ([0, 30], []))
        self.run_import(make_csv(90, start=30), "--held-out", "0")
        self.assertEqual((self.count_cases(), len(self.examples)), ([48, 30], 12))

    def test_split_not_remembered(self):
        for fraction, expected in ("0", [30 + 27, 9]), ("1", [27, 30 + 9]):
            with self.subTest(fraction):
                self.import_fresh(make_csv(30), "--held-out", fraction, "--examples=0")
                self.run_import(make_csv(66, start=30), "--examples=0")
                self.assertEqual(self.count_cases(), expected)

    def test_given_sample_rate_remembered(self):
        self.import_fresh(make_csv(60), "--sample=12", "--held-out=0")
        self.run_import(make_csv(60))
        self.assertEqual(self.count_cases(), [12, 0])

    def test_stored_sample_rate_not_applied(self):
        self.import_fresh(make_csv(120), "--sample=12", "--examples=0")
        self.run_import(make_csv(150, start=120), "--held-out=1")
        self.assertEqual(self.count_cases(), [9, 33])


class FileFormatTest(ImportTestCase):
    def test_spreadsheet_dialects(self):
        expected = {"one, two; three": "to do", "line\nbreak": "réglé"}
        body = '"one, two; three",to do\n"line\nbreak",réglé\n'
        for text in [
            "\ufefftext,label\n" + body,
            ("text,label\n" + body).replace("\n", "\r\n"),
            ("text,label\n" + body).replace("\n", "\r"),
            "Report,\n,\nText,Label \n" + body + ",\n,\n\n",
            "sep=;\ntext;label\n" + body.replace('",', '";'),
            "text\tlabel\n" + body.replace('",', '"\t'),
            "text, label,\n" + body.replace('",', '", ').replace("é", "e\u0301"),
            "text,label\n" + body.replace("\n", ",\n").replace("line,", "line"),
            "text,label\n" + body + "text,label\nTotal,2\n#REF!,to do\nx,#N/A\n1.23457E+15,to do\n",
        ]:
            with self.subTest(text):
                self.assertEqual(self.import_fresh(text), expected)

    def test_non_utf8_encoding(self):
        for encoding in "cp1252", "utf-16":
            with self.subTest(encoding=encoding):
                data = "text,label\nété,a\nb,b\n".encode(encoding)
                self.assert_rejected(data, [], "export.csv", "--encoding")
                self.assertEqual(
                    self.import_fresh(data, "--encoding", encoding), {"été": "a", "b": "b"}
                )

    def test_unknown_encoding(self):
        self.assert_rejected(b"text", ["--encoding", "klingon"], "klingon")

    def test_skipped_rows_reported(self):
        rows = "text,label\na,bug\na,Bug \nb,bug\nb,idea\n,bug\nc,\n\nd,idea\n"
        self.assertEqual(self.import_fresh(rows), {"a": "bug", "d": "idea"})
        self.assert_output(self.last_result, 0, "row 3", "rows 4, 5", "row 6", "row 7")

    def test_ambiguous_columns(self):
        rows = "key,title,text,label\nk1,T,body,a\nk2,U,,b\n"
        self.assert_rejected(rows, [], '"key", "title", "text", "label"', "--report")
        self.assert_rejected(rows, ["--report", "body"], '"body"')
        self.assert_rejected("text,label,label\na,x,y\n", [], "--expected")
        self.assert_rejected("message,kind\na,x\n", [], '"message", "kind"')
        flags = "--report", "Title", "--report", "text", "--id", "key"
        self.assertEqual(
            self.import_fresh(rows, *flags), {"title: T\n\ntext: body": "a", "title: U": "b"}
        )
        self.assertCountEqual([case["id"] for case in self.read_all_cases()], ["k1", "k2"])

    def test_headerless_file(self):
        rows = 'ham\tOk, see you, then\nspam\t"Win, now\nham\tLater, text me\n'
        expected = {"Ok, see you, then": "ham", '"Win, now': "spam", "Later, text me": "ham"}
        self.assert_rejected(rows, [], "no header row", "--no-header")
        self.assertEqual(self.import_fresh(rows, "--no-header"), expected)
        flags = "--no-header", "--report", "2", "--expected", "1"
        self.assertEqual(self.import_fresh(rows, *flags), expected)
        self.assert_rejected("message,kind\nNew,ham\n", [], '"message", "kind"')
        for more, flags in ("Newest\tham\n", ["--no-header"]), ("text,label\nNewer,ham\n", []):
            self.assertEqual(self.run_import(more, *flags).code, 0)
        self.assertEqual(len(self.read_all_cases()), 5)
        self.assert_rejected("One and six?\t7\nTwo and six?\t8\n", [], "no header row")

    def test_delimiter_detection(self):
        rows = "Hello, it crashes;bug\nPlease, add it;feature\nHi, it hangs;bug\n"
        self.assertEqual(self.import_fresh(rows, "--no-header")["Hello, it crashes"], "bug")

    def test_malformed_rows_rejected(self):
        whole = "id,text,label,who\n1,a,x,ana\n2,b,y,bo\n"
        for text, name in [
            ("text,label\na,x\nb, c,y\n", "row 3"),
            ("text,label,note\na,x,\nb, c,y,\n", "row 3"),
            ('text,label\na,x\n"b,y\nc,z\n', "row 3"),
            ("text,label\na,x\ntext,label,who\nb,y,ana\n", "row 3"),
            ("text,label\na,x\nlabel,text\ny,b\n", "row 3"),
            (whole + "c,x,ana\n", "row 4"),
            ("text,label,note\na,x\nb,y\nx,checked\n", "row 4"),
            ('{"text": "a", "label": "x"}\n', ".jsonl"),
            ("", "export.csv"),
            (b"PK\x03\x04", "CSV"),
        ]:
            with self.subTest(text):
                self.assert_rejected(text, [], name)

    def test_missing_unused_cell_accepted(self):
        whole = "id,text,label,who\n1,a,x,ana\n2,b,y,bo\n"
        self.assertEqual(self.import_fresh(whole + "3,c,x\n"), {"a": "x", "b": "y", "c": "x"})

    def test_tsv_quotes(self):
        rows = 'text\tlabel\n"Save fails\tx\n"Open" too\tx\n"a ""b"""\ty\nOn 27"\ty\n'
        for footer in "", "Exported today\n":
            with self.subTest(footer=footer):
                texts = self.import_fresh(rows + footer)
                self.assertCountEqual(texts, ['"Save fails', '"Open" too', 'a "b"', 'On 27"'])

    def test_data_resembling_metadata_kept(self):
        rows = [f"Total {n}.50,label,input,smoker\n" for n in range(4)] + ["1.2E+03,b,web,no\n"]
        self.assertEqual(len(self.import_fresh("input,label,source,history\n" + "".join(rows))), 5)

    def test_total_rows_skipped(self):
        actual = self.import_fresh("text,label\na,x\nb,y\nTotal amount,288\nAverage,12\n")
        self.assertEqual(actual, {"a": "x", "b": "y"})

    def test_texts_resembling_totals_kept(self):
        rows = "text,label\nFine,1\nBad,0\nAverage movie.,1\nTotal garbage!,0\nAverage,1\n"
        self.assertEqual(len(self.import_fresh(rows + "Total rubbish,2\n")), 6)

    def test_code_fence_skipped(self):
        rows = "```csv\ntext,guest,nights\nAna for 3,Ana,3\nLi for 2,Li,2\n```\n"
        actual = self.import_fresh(rows, "--expected", "guest", "--expected", "nights")
        self.assertCountEqual(actual, ["Ana for 3", "Li for 2"])

    def test_conflicting_rows_rejected(self):
        rows = "".join(f"t{n // 3},{'ab'[n % 2]}\n" for n in range(30))
        self.assert_rejected("text,label\n" + rows, [], "rows 2, 3, 4", "disagree")

    def test_swapped_columns_rejected(self):
        self.assert_rejected(
            make_csv(30), ["--report", "label", "--expected", "text"], "--expected"
        )

    def test_row_count_limit(self):
        for name, text in {
            "x.csv": "text,label\n" + "a,b\n" * 100_100 + '"broken',
            "x.jsonl": '{"text": "a"}\n' * 100_100 + "{broken",
            "x.json": "[" + '{"text":1},' * 1_000_001 + "broken",
        }.items():
            with self.subTest(name=name):
                self.assert_rejected(text, [], "100,000", name=name)

    def test_json_layouts(self):
        expected = {"a": "1", "b": "0", "c": "true", "d": "1"}
        rows = [{"input": r, "target": v} for r, v in zip(expected, [1, 0, True, "1"], strict=True)]
        self.assertEqual(self.import_fresh(format_json_lines(rows), name="x.JSONL"), expected)
        for document in rows, {"data": rows, "errors": []}, dict(enumerate(rows)):
            with self.subTest(document=document):
                self.assertEqual(
                    self.import_fresh(json.dumps(document, indent=1), name="x.json"), expected
                )

    def test_malformed_json_rejected(self):
        self.assert_rejected('{"text": "a"}\n{"text": \n', [], "line 2", name="x.jsonl")
        self.assert_rejected("[1]", [], "row 1", name="x.json")
        by_column = '{"text": {"0": "a"}, "label": {"0": "x"}}'
        self.assert_rejected(by_column, [], '"records"', name="x.json")

    def test_case_rows_keep_history(self):
        rows = [
            {
                "id": 7,
                "report": "a",
                "expected": ["x", "y"],
                "history": make_messages("before\u2028"),
            }
        ]
        rows += [{"id": 7, "report": "a", "expected": "y"}]
        self.import_fresh(format_json_lines(rows), "--any-of", "expected", name="x.jsonl")
        cases = sorted(self.read_all_cases(), key=len, reverse=True)
        self.assertEqual([case | {"id": 7} for case in cases], rows)
        self.assertEqual(len({case["id"] for case in cases}), 2)
        rows[0]["history"] = [{"role": "user"}]
        self.assert_rejected(format_json_lines(rows), [], "row 1", "history", name="x.jsonl")

    def test_chat_messages(self):
        for rows in [
            [
                {"messages": make_messages("Hi", "Yes?", "a", "x")},
                {"messages": make_messages("b", "y")},
            ],
            [
                {"input": make_messages("Hi", "Yes?", "a"), "target": "x"},
                {"input": make_messages("b"), "target": "y"},
            ],
        ]:
            with self.subTest(first=rows[0]):
                self.assertEqual(
                    self.import_fresh(format_json_lines(rows), name="x.jsonl"), {"a": "x", "b": "y"}
                )
                self.assertIn(
                    make_messages("Hi", "Yes?"),
                    [case.get("history") for case in self.read_all_cases()],
                )

    def test_unknown_chat_format_rejected(self):
        rows = [{"conversations": [{"from": "human", "value": "a"}]}] * 2
        self.assert_rejected(format_json_lines(rows), [], "row 1", "chat messages", name="x.jsonl")

    def test_function_call_rejected(self):
        call = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
        rows = format_json_lines([{"messages": [*make_messages("a"), call]}] * 2)
        self.assert_rejected(rows, [], "row 1", "function call", name="x.jsonl")

    def make_chats(self, *prompts):
        for number, prompt in enumerate(prompts):
            system = {"role": "system", "content": prompt}
            yield {"messages": [system, *make_messages(f"t{number}", LABELS[number % 2])]}

    def test_system_message_import(self):
        self.import_fresh(format_json_lines(self.make_chats(*["Sort it."] * 20)), name="x.jsonl")
        self.assertEqual((self.requirements["system_prompt"], len(self.examples)), ("Sort it.", 4))
        self.update_requirements(system_prompt="Mine.")
        self.run_import(format_json_lines(self.make_chats(*["Sort it."] * 21)), name="x.jsonl")
        self.assertEqual([len(case) for case in self.read_all_cases()], [3] * 17)

    def test_distinct_system_messages(self):
        actual = self.import_fresh(
            format_json_lines(self.make_chats("Be kind.", "Be curt.")), name="x.jsonl"
        )
        self.assertCountEqual(actual, ["Be kind.\n\nt0", "Be curt.\n\nt1"])

    def test_image_import(self):
        (self.directory / "pics").mkdir()
        for red in range(4):
            (self.directory / "pics" / f"{red}.png").write_bytes(make_png(red))
        rows = "".join(f"pics\\{red}.png,{LABELS[red % 2]}\n" for red in range(4))
        self.assert_rejected("file,label\n" + rows, ["--report", "file"], "--images")
        self.import_fresh("Image,label\n" + rows)
        self.assertIn(["pics/3.png"], [case["images"] for case in self.read_all_cases()])
        self.assertIn("picture", self.requirements["prompt"])
        self.set_candidates(
            Model(
                "eye:1",
                show_overrides=VISION_CAPABILITIES,
                default_handler=make_label_handler("bug"),
            )
        )
        self.assert_none_qualifies(self.run_record())
        self.assertEqual(self.server.get_requested_texts(), [self.requirements["prompt"]] * 4)
        (self.directory / "pics" / "3.png").write_bytes(WEBP)
        self.directory = copy_directory(
            self.directory / "pics", self.make_directory() / "pics"
        ).parent
        self.assert_rejected("image,label\n" + rows, [], "row 5", "PNG")


class TypeInferenceTest(ImportTestCase):
    FLAGS = "--expected", "who", "--expected", "x"

    def make_csv_column(self, *cells):
        return "text;who;x\n" + "".join(f"Ana {n};Ana;{cell}\n" for n, cell in enumerate(cells))

    def test_text_field_inferred(self):
        question_rows = [f"Question {n}?,Town{n}\n" for n in range(20)]
        receipts = [f"Receipt {n} from Shop{n % 30},Shop{n % 30}\n" for n in range(120)]
        for rows in question_rows, receipts:
            with self.subTest(first=rows[0]):
                self.import_fresh("text,answer\n" + "".join(rows))
                self.assertEqual(self.requirements["fields"], {"answer": {"type": "text"}})
                self.assertEqual(
                    len(self.read_json(sm.HELD_OUT)["cases"]), len(self.read_all_cases()) // 4
                )
        self.import_fresh("text,answer\n" + "".join(question_rows), "--type", "answer=label")
        self.assertEqual(len(self.requirements["labels"]), 20)

    def test_numeric_labels_normalized(self):
        actual = self.import_fresh("text,label\na,1\nb,0\nc,1.0\nd,1\n")
        self.assertEqual(actual, {"a": "1", "b": "0", "c": "1", "d": "1"})
        self.assertIn("system_prompt", self.last_result.out)

    def test_boolean_spellings(self):
        expected = {"yes": True, "No": False, "TRUE": True, "false": False, "1": True, "0": False}
        rows = "".join(f"row {cell},{cell}\n" for cell in expected)
        actual = self.import_fresh("text,label\n" + rows, "--type", "label=boolean")
        self.assertEqual({cell: actual[f"row {cell}"]["label"] for cell in expected}, expected)

    def test_label_inference_threshold(self):
        """A column holds labels if at least 90% of its rows have a value that repeats."""

        def make_rows(unique_count):
            values = [f"rare{n}" if n < unique_count else LABELS[n % 2] for n in range(20)]
            return "text,label\n" + "".join(f"t{n},{value}\n" for n, value in enumerate(values))

        self.assert_rejected(make_rows(3), [], "--type label=label", "--type label=text")
        self.import_fresh(make_rows(2))
        self.assertCountEqual(self.requirements["labels"], ["bug", "question", "rare0", "rare1"])

    def test_suspicious_labels_reported(self):
        self.import_fresh(make_csv(30) + "bgu,typo\nNULL,gap\nNULL,hole\n")
        self.assert_output(self.last_result, 0, '"bgu" (row 32)', "rows 33, 34")

    def test_free_form_answers_suggest_grader(self):
        for answer in "First add {n}.\nThen halve it.", "Step {n}. " * 20:
            with self.subTest(answer=answer):
                rows = [{"text": f"t{n}", "answer": answer.format(n=n)} for n in range(4)]
                self.import_fresh(format_json_lines(rows), name="x.jsonl")
                self.assertIn("grader", self.last_result.out)

    def test_nested_answer_requires_grader(self):
        nested = '{"text": "a", "answer": [{"n": {"m": 1}}]}'
        self.assert_rejected(nested, [], "row 1", "grader", name="x.json")
        requirements = {"system_prompt": "", "grader": "g.py:f", "accuracy_target": 0.5}
        self.write_json(sm.REQUIREMENTS, requirements)
        self.run_import(nested, name="x.json")
        self.assertEqual([case["expected"] for case in self.read_all_cases()], [[{"n": {"m": 1}}]])

    def test_column_types(self):
        for cells, kind, values in [
            (["12,5", "1.250", "", "1 250,75"], "number", [12.5, 1250, None, 1250.75]),
            (["13.5%", "2%"], "number", [13.5, 2]),
            (["1,250", "$2.50", "-3"], "number", [1250, 2.5, -3]),
            (["03/04/2026", "13/04/2026"], "date", ["2026-04-03", "2026-04-13"]),
            (["03/04/2026", "4/13/2026"], "date", ["2026-03-04", "2026-04-13"]),
            (["March 4, 2026", "2026-03-05 00:00:00"], "date", ["2026-03-04", "2026-03-05"]),
            (["+14155552671", "+4930123456"], "text", ["+14155552671", "+4930123456"]),
            (["01234", "98765"], "text", ["01234", "98765"]),
            (["12E3", "1234"], "text", ["12E3", "1234"]),
            (["High", "low", "high", "low", "high"], None, ["high", "low", "high", "low", "high"]),
        ]:
            with self.subTest(cells):
                actual = self.import_fresh(self.make_csv_column(*cells), *self.FLAGS)
                self.assertEqual([actual[report]["x"] for report in sorted(actual)], values)
                fields = self.requirements["fields"]
                self.assertEqual((fields["x"].get("type"), fields["who"]), (kind, {"type": "text"}))

    def test_unparsable_cell_rejected(self):
        for cells, name in [
            (["7", "1.250"], 'x, row 3: "1.250"'),
            (["03/04/2026"], "2026-04-03 or 2026-03-04"),
            (["13/04/2026", "04/13/2026"], "x, row 3"),
            (["46085", "46593"], '"46085"'),
            (["3/4/26", "5/4/26"], '"3/4/26"'),
            (["1", "2\nBo 3;Bo"], "row 4"),
        ]:
            with self.subTest(name=name):
                self.assert_rejected(self.make_csv_column(*cells), self.FLAGS, name)

    def test_type_flag_overrides_number(self):
        rows = self.make_csv_column("1.20", "4.50", "RM 3.90")
        self.assert_rejected(rows, self.FLAGS, "row 4", "--type x=text")
        self.assertEqual(
            self.import_fresh(rows, *self.FLAGS, "--type", "x=text")["Ana 2"]["x"], "RM 3.90"
        )

    def test_object_answers_become_fields(self):
        rows = '{"text": "a", "expected": {"n": 1.250, "who": "Bo"}}\n'
        rows += '{"text": "b", "expected": {"n": null}}'
        expected = {"a": {"n": 1.25, "who": "Bo"}, "b": {"n": None, "who": None}}
        self.assertEqual(self.import_fresh(rows, name="x.jsonl"), expected)

    def test_single_number_column(self):
        actual = self.import_fresh("text;answer\na;24.50\nb;3\nc;$1,250.00\nd;7\n")
        self.assertEqual([actual[report]["answer"] for report in "abcd"], [24.5, 3, 1250, 7])

    def test_single_date_column(self):
        actual = self.import_fresh("text;answer\na;4 May 2026\n")
        self.assertEqual(actual, {"a": {"answer": "2026-05-04"}})

    def test_existing_fields_select_columns(self):
        self.run_cli("init", "fields")
        header = "Text;Customer;Product;Quantity"
        self.assertEqual(self.run_import(f"{header};Date\nBo, 5 hats;Bo;hats;5;\n").code, 0)
        answer = {"customer": "Bo", "product": "hats", "quantity": 5, "date": None}
        self.assertIn(answer, [case["expected"] for case in self.read_all_cases()])
        self.assert_rejected(f"{header}\nCy;Cy;hats;1\n", [], '"Date"')
        self.assert_rejected(f"{header}\nCy;Cy;hats;1\n", ["--expected", "product"], '"date"')


class AmbiguousAnswerTest(ImportTestCase):
    """An ambiguous answer column writes nothing, and each suggested flag resolves it."""

    def make_tsv(self, *cells):
        return "text\tlabel\n" + "".join(f"t{n}\t{cell}\n" for n, cell in enumerate(cells * 2))

    def test_list_notations(self):
        lines = format_json_lines(
            {"text": f"t{n}", "label": c} for n, c in enumerate([["a", "b"], ["a"]] * 2)
        )
        files = [(lines, "x.jsonl")]
        for cell in "a, b", "a | b", "a;b", '["a", "b"]', "['a', 'b']", "['a' 'b']", "[a, b]":
            files.append((self.make_tsv(cell, "a", "b"), "x.tsv"))
        flags = ["--all-of label", "--any-of label", "--type label=label"]
        for content, name in files:
            with self.subTest(content):
                self.directory = self.make_directory()
                self.assert_rejected(content, [], "row ", *flags, name=name)
                actual = [self.import_fresh(content, *f.split(), name=name)["t0"] for f in flags]
                self.assertEqual(actual[:2], [{"label": ["a", "b"]}, ["a", "b"]])
                self.assertIn(actual[2], self.requirements["labels"])

    def test_numeric_label_lists(self):
        pairs = self.make_tsv(*range(25), "1,5", "7,10")
        self.assert_rejected(pairs, [], '"1,5"', "--all-of label")
        self.assertEqual(
            self.import_fresh(pairs, "--all-of", "label")["t25"], {"label": ["1", "5"]}
        )

    def test_decimal_commas_not_lists(self):
        amounts = "text;answer\na;1,5\nb;12,50\nc;12,99\nd;3,50\ne;1\nf;5\n"
        self.assertEqual(self.import_fresh(amounts)["a"], {"answer": 1.5})

    def test_comma_inside_label(self):
        self.assertEqual(
            self.import_fresh(self.make_tsv("Food", "Food, drink"))["t1"], "Food, drink"
        )

    def test_list_flags_persist(self):
        for flags, expected in ("--any-of label", ["a", "b"]), ("--type label=label", "a,b"):
            with self.subTest(flags=flags):
                self.import_fresh(self.make_tsv("a,b", "a", "b"), *flags.split())
                self.assertEqual(self.run_import('text,label\nnew,"a,b"\n').code, 0)
                self.assertIn(
                    ("new", expected), [(c["report"], c["expected"]) for c in self.read_all_cases()]
                )

    def test_list_in_later_import(self):
        self.import_fresh(self.make_tsv("a", "b"))
        self.assert_rejected('text,label\nnew,"a,b"\n', [], "--any-of label")
        self.assert_rejected('text,label\nnew,"a,b"\n', ["--all-of", "label"], "does not fit")
        self.assert_rejected("text,label\nnew,a\n", ["--type", "lable=label"], '"label=label"')

    def test_mixed_separators_rejected(self):
        self.assert_rejected(
            self.make_tsv("a, b", "a; b", "a"), ["--all-of=label"], '"a; b"', "separator"
        )

    def test_nested_list_rejected(self):
        for answer in [["a", "b"]], [{"name": "n", "options": ["a", "b"]}]:
            with self.subTest(answer=answer):
                row = json.dumps([{"text": "t", "label": answer}])
                self.assert_rejected(row, ["--all-of=label"], "row 1", "grader", name="x.json")

    def test_malformed_type_flag(self):
        self.assert_rejected(self.make_tsv("a", "b"), ["--type", "label"], "COLUMN=")

    def test_list_in_text_field(self):
        self.import_fresh(self.make_tsv("a", "b"), "--type=label=text")
        row = '[{"text": "new", "label": ["a", "b"]}]'
        self.assert_rejected(row, [], "--any-of label", name="x.json")

    def test_ambiguities_reported_together(self):
        rows = ["text;my tags;version;who", "nothing;;;"]
        for n in range(20):
            rows.append(
                f"t{n};{['a', 'b', 'a,b'][n % 3]};1.{n + 1};{f'P{n}' if n % 2 else 'nobody'}"
            )
        columns = ["--expected=my tags", "--expected=version", "--expected=who"]
        suggested_flags = [
            "--all-of 'my tags'",
            "--type version=text",
            "--type who=text",
            "--empty keep",
        ]
        self.assert_rejected(
            "\n".join(rows), columns, *suggested_flags, "--type who=label", "--empty skip"
        )
        actual = self.import_fresh(
            "\n".join(rows), *columns, *shlex.split(" ".join(suggested_flags))
        )
        self.assertEqual(actual["t9"], {"my tags": ["a"], "version": "1.10", "who": "P9"})
        self.assertEqual(actual["nothing"], {"my tags": [], "version": None, "who": None})
        self.assertNotIn(
            "nothing",
            self.import_fresh(
                "\n".join(rows),
                *columns,
                *shlex.split(" ".join(suggested_flags[:3])),
                "--empty=skip",
            ),
        )

    def test_copied_values_are_ambiguous(self):
        rows = "text,day,n\n" + "".join(f"{n} on D{n % 3},D{n % 3},{n}\n" for n in range(12))
        self.assert_rejected(rows, ["--expected=day", "--expected=n"], "day=label", "day=text")

    def test_null_fields_kept(self):
        rows = [{"text": "a", "who": "Bo", "n": 1}, {"text": "b", "who": None, "n": None}]
        actual = self.import_fresh(
            format_json_lines(rows), "--expected=who", "--expected=n", name="x.jsonl"
        )
        self.assertEqual(actual["b"], {"who": None, "n": None})

    def test_null_label_skipped(self):
        rows = [
            {"text": text, "label": label}
            for text, label in zip("abc", ["x", "y", None], strict=True)
        ]
        self.assertEqual(
            self.import_fresh(format_json_lines(rows), name="x.jsonl"), {"a": "x", "b": "y"}
        )

    def test_boolean_minimum_recall(self):
        rows = [{"text": f"t{n}", "label": n % 12 == 0} for n in range(120)]
        self.assertEqual(
            self.import_fresh(format_json_lines(rows), name="x.jsonl")["t0"], {"label": True}
        )
        self.assertEqual(self.requirements["fields"], {"label": {"type": "boolean"}})
        handlers = {f"t{n}": make_reply_handler('{"label": true}') for n in (0, 12, 24, 36)}
        self.set_candidates(
            Model(
                "lax:1", handlers=handlers, default_handler=make_reply_handler('{"label": false}')
            )
        )
        self.assert_output(self.run_record(), 2, "recall too low")
        self.assertEqual(self.run_import("text,label\nnew,FALSE\n").code, 0)

    def test_line_items_inferred(self):
        def make_answer(n):
            items = [{"name": f"thing {n}{k}", "count": k + 1} for k in range(n % 3)]
            return {"items": items, "people": [f"P{n}", f"Q{n}"]}

        rows = format_json_lines({"text": f"t{n}", "expected": make_answer(n)} for n in range(60))
        self.assert_rejected(rows, [], "--all-of people", name="x.jsonl")
        actual = self.import_fresh(rows, "--all-of", "people", name="x.jsonl")
        self.assertEqual(actual, {f"t{n}": make_answer(n) for n in range(60)})
        items = {"list": True, "fields": {"count": {"type": "number"}, "name": {"type": "text"}}}
        self.assertEqual(
            self.requirements["fields"], {"items": items, "people": {"list": True, "type": "text"}}
        )
        self.assertEqual({len(e["expected"]["items"]) for e in self.examples}, {0, 1, 2})

    def test_examples_cover_list_labels(self):
        rng = random.Random(2)
        tags = [
            rng.sample("abcdefg", rng.choice((1, 2, 2, 3))) + ["rare"] * (n < 9) for n in range(200)
        ]
        rows = format_json_lines({"text": f"t{n}", "tags": row} for n, row in enumerate(tags))
        self.import_fresh(rows, "--all-of", "tags", name="x.jsonl")
        label_counts = Counter(
            tag for example in self.examples for tag in example["expected"]["tags"]
        )
        self.assertEqual((len(label_counts), label_counts["rare"]), (8, 1))


def format_csv(header, rows):
    output = io.StringIO()
    csv.writer(output).writerows([header, *rows])
    return output.getvalue()


def find_offered_flags(message):
    """Return each flag with a value that `message` tells the user to add, as a shell reads it."""
    pattern = r"--(?:type|all-of|any-of|separator|empty) (?:'[^']*'|\S+)"
    return list(map(shlex.split, re.findall(pattern, message)))


class AnswerSpellingTest(ImportTestCase):
    """Known answers, in many spellings, import as those answers or not at all."""

    LIST_SPELLINGS = (
        json.dumps,
        repr,
        lambda items: repr(tuple(items)),
        lambda items: repr(items).replace("', '", "' '"),
        lambda items: json.dumps({"choices": items}),
        *(lambda items, s=s: s.join(map(str, items)) for s in (",", ", ", ";", " | ", "\n")),
        *(lambda items, s=s: s[0] + ", ".join(map(str, items)) + s[1] for s in ("[]", "()", "{}")),
    )

    def import_column(self, cells, *flags):
        """Return the exit code, and the stored answer to each of `cells` if it is 0."""
        self.directory = self.make_directory()
        content = format_csv(["text", "x"], ([f"t{n}", cell] for n, cell in enumerate(cells)))
        self.last_result = self.run_import(content, "--expected=x", "--examples=0", *flags)
        self.assertIn(self.last_result.code, (0, 1))
        if self.last_result.code:
            return None
        answers = {case["report"]: case["expected"] for case in self.read_all_cases()}
        return [answers[f"t{n}"]["x"] for n in range(len(cells))]

    def test_list_spellings(self):
        rng = random.Random(6)
        imported_count = 0
        for _ in range(120):
            kind, pool = rng.choice(
                [("text", ["Ann", "Bo b", "Cy"]), ("number", [1, 25, 250, 1250])]
            )
            lists = [sorted(rng.sample(pool, rng.randint(1, 3))) for _ in range(6)]
            spellings = rng.sample(self.LIST_SPELLINGS, rng.choice((1, 1, 2)))
            cells = [rng.choice(spellings)(items) for items in lists]
            actual = self.import_column(cells, "--all-of=x", f"--type=x={kind}")
            self.assertIn(actual, (None, lists), cells)
            imported_count += bool(actual)
        self.assertGreater(imported_count, 70)

    def test_items_never_merge_or_split(self):
        for cells in ["$1,250, $30", "$5"], ["100 200", "3"], ["1,2", "3, 4"], ["1,2;3", "4"]:
            with self.subTest(cells):
                self.assertIsNone(self.import_column(cells, "--all-of=x", "--type=x=number"))
        actual = self.import_column(
            ["$1,250, $30", "$5.50"], "--all-of=x", "--separator=x=, ", "--type=x=number"
        )
        self.assertEqual(actual, [[1250, 30], [5.5]])

    def test_bracket_never_in_item(self):
        for cell in "food (hot, cold), tea", "[a, b", 'c("a", "b")', '{a,"b, c"}', "〔a, b〕":
            with self.subTest(cell):
                self.assertIsNone(self.import_column([cell, "a"], "--all-of=x", "--type=x=label"))

    def test_separator_remembered(self):
        self.import_column(
            ["Berg, Tom; Li, Wei", "Ann"], "--all-of=x", "--separator=x=;", "--type=x=text"
        )
        self.assert_rejected('text,x\nnew,"Doe, Jane"\n', [], "'x=;'", "x=,")

    def test_postgresql_array_keeps_repeats(self):
        actual = self.import_column(["{5,5,10}", "{}"], "--all-of=x", "--type=x=number")
        self.assertEqual(actual, [[5, 5, 10], []])

    def test_stray_separator(self):
        cells = ["Ann, Bo", "Cy, Di", "Smith; Jones"]
        self.assertIsNone(self.import_column(cells, "--all-of=x"))
        actual = self.import_column(cells, "--all-of=x", "--separator=x=,")
        self.assertEqual(actual, [["Ann", "Bo"], ["Cy", "Di"], ["Smith; Jones"]])

    def test_date_spellings(self):
        rng = random.Random(7)
        certain = ["%d-%b-%Y", "%d%b%Y", "%b-%d-%Y", "%a, %d %b %Y", "%Y年%m月%d日", "%d. %m. %Y"]
        certain += ["%Y-%m-%d 00:00:00.000", "%FT00:00:00+00:00", "%m/%d/%Y 12:00:00 AM"]
        uncertain = ["%d-%b-%y", "%d/%m/%y", "%b %d, %y", "%Y%m%d", "%F 14:30:00", "%d%b%y"]
        for spelling in certain + uncertain:
            with self.subTest(spelling):
                days = [
                    datetime.date(rng.randint(1990, 2040), n, rng.randint(13, 28))
                    for n in range(1, 6)
                ]
                cells = [day.strftime(spelling) for day in days]
                actual = self.import_column(cells)
                if spelling in uncertain:
                    self.assert_output(self.last_result, 1, "--type x=date")
                    actual = self.import_column(cells, "--type=x=date")
                self.assertEqual(actual, list(map(str, days)))

    def test_offered_flags_make_progress(self):
        rng = random.Random(8)
        pool = ["a", "b", "a, b", "a;b", "[a]", '["a", "b"]', "40,000", "40", "000", "1.10", "1.9"]
        pool += ["13-Oct-26", "46085", "$5", "5%", "", '{"k": 1}', '[{"k": {"m": 1}}]', "0", "1"]
        imported_count = 0
        for _ in range(80):
            cells = rng.choices(rng.sample(pool, 3), k=8)
            name = rng.choice(("x", "my $HOME"))
            content = format_csv(["text", name], ([f"t{n}", cell] for n, cell in enumerate(cells)))
            self.directory = self.make_directory()
            flags = ["--expected", name]
            questions = []
            while (result := self.run_import(content, *flags)).code:
                self.assertNotIn(result.err, questions, (cells, flags))
                self.assertNotIn("does not fit", result.err, (cells, flags))
                questions.append(result.err)
                if not (offered := find_offered_flags(result.err.splitlines()[0])):
                    break
                flags += rng.choice(offered)
            imported_count += not result.code
        self.assertGreater(imported_count, 40)


class AnswerStructureTest(ImportTestCase):
    def import_json(self, rows, *flags):
        return self.import_fresh(format_json_lines(rows), *flags, name="x.jsonl")

    def test_no_key_loses_its_value(self):
        rng = random.Random(9)
        for _ in range(15):
            keys = [rng.choices(("city", "City", "zip"), k=2) for _ in range(6)]
            rows = [
                {"text": f"t{n}", "from": {first: f"A{n}"}, "to": {second: f"B{n}"}}
                for n, (first, second) in enumerate(keys)
            ]
            answers = self.import_json(rows, "--expected=from", "--expected=to")
            for n in range(6):
                self.assertCountEqual(filter(None, answers[f"t{n}"].values()), [f"A{n}", f"B{n}"])

    def test_shared_key_gets_prefix(self):
        rows = [{"text": n, "from": {"city": f"A{n}"}, "to": {"city": f"B{n}"}} for n in range(3)]
        answers = self.import_json(rows, "--expected=from", "--expected=to")
        self.assertEqual(answers["1"], {"from.city": "A1", "to.city": "B1"})

    def test_json_object_in_cell(self):
        content = format_csv(["text", "label"], [["a", '{"n": 5.5}'], ["b", "{'n': 7}"]])
        self.assertEqual(
            self.import_fresh(content, "--type=n=number"), {"a": {"n": 5.5}, "b": {"n": 7}}
        )
        self.assert_rejected(content + "c,plain\n", [], "row 4", "JSON object")

    def test_null_among_booleans_skipped(self):
        rows = [{"text": t, "label": v} for t, v in zip("abc", (True, False, None), strict=True)]
        self.assertEqual(self.import_json(rows), {"a": {"label": True}, "b": {"label": False}})

    def test_closing_punctuation_is_duplicate(self):
        rows = "text,label\nIt hangs,a\nIt hangs!,a\nit hangs?!,a\n?,b\n!,b\n"
        self.assertCountEqual(self.import_fresh(rows), ["It hangs", "?", "!"])

    def test_flags_ignore_letter_case(self):
        answers = self.import_fresh("TEXT,TAGS\na,x;y\nb,x\n", "--all-of=tags", "--type=Tags=label")
        self.assertEqual(answers["a"], {"TAGS": ["x", "y"]})

    def test_one_hot_columns(self):
        answers = self.import_fresh("text,a,b\nx,0,1\ny,1,1\n", "--expected=a", "--expected=b")
        self.assertEqual(json.dumps(answers["x"]), '{"a": false, "b": true}')

    def test_one_hot_blanks_rejected(self):
        self.assert_rejected("text,a,b\nx,1,\ny,,1\n", ["--expected=a", "--expected=b"], "Write 0")

    def test_empty_object_in_cell(self):
        content = format_csv(["text", "label"], [["a", '{"n": 5, "m": 6}'], ["b", "{}"]])
        self.assertEqual(self.import_fresh(content, "--empty=keep")["b"], {"m": None, "n": None})

    def test_repeated_key_in_cell_rejected(self):
        content = format_csv(["text", "label"], [["a", '{"n": 5}'], ["b", '{"n": 1, "n": 2}']])
        self.assert_rejected(content, [], "row 3")

    def test_json_in_existing_text_field(self):
        content = format_csv(
            ["text", "label"], [["a", '{"n": 5, "m": 1}'], ["b", '{"n": 1, "m": 1}']]
        )
        self.import_fresh(content, "--type=label=text")
        self.write_cases(self.read_all_cases())  # forgets the flag
        self.assert_output(self.run_import(content), 0, "2 left out")

    def test_binary_column_beside_text(self):
        content = "text,a,b\nx,0,p\ny,1,q\n"
        self.assert_rejected(content, ["--expected=a", "--expected=b"], "a=boolean", "a=number")

    def test_offsets_rejected(self):
        spans = [{"start": 0, "end": 1, "label": "P"}]
        content = format_json_lines({"text": t, "spans": spans, "answer": "accept"} for t in "ab")
        self.assert_rejected(content, [], '"accept"', "offsets", name="x.jsonl")
        self.assert_rejected(content, ["--expected=spans"], "offsets", name="x.jsonl")

    def test_header_that_is_a_label(self):
        content = "message\tspam\nsome note\tham\nmore\tspam\n"
        self.assert_rejected(content, [], "--no-header", "--report message --expected spam")
        self.assertEqual(len(self.import_fresh(content, "--report=message", "--expected=spam")), 2)

    def test_amounts_in_serial_date_range(self):
        content = 'text,answer\n"earns 40,000",40000\n"earns 41,000",41000\n'
        self.import_fresh(
            content.replace("answer", "pay,id").replace("0\n", "0,x\n"),
            "--expected=pay",
            "--expected=id",
        )
        self.assertEqual(self.requirements["fields"]["pay"], {"type": "number"})

    def test_long_row_keeps_examples(self):
        self.import_fresh(make_csv(90) + "bug," + "12:03 " * 2000)
        self.assertEqual(len(self.examples), 18)
        self.assertIn("Row 92", self.last_result.out)

    def test_list_labels_get_warnings(self):
        rows = [{"text": n, "tags": [n % 2, 2] if n else [7]} for n in range(30)]
        self.import_json(rows, "--all-of=tags")
        self.assert_output(self.last_result, 0, '"7" (row 1)', "system_prompt")

    def test_deeply_nested_literal(self):
        for cell in "[" + "-" * 10_000, "[" + "-" * 10_000 + "1]", "[" * 5000 + "]" * 5000:
            self.directory = self.make_directory()
            self.assertIn(self.run_import(f"text,label\na,{cell}\nb,x\n").code, (0, 1))

    def test_keys_as_data_rejected(self):
        rows = [{"text": n, "expected": {f"key {n}": n}} for n in range(200)]
        self.assert_rejected(format_json_lines(rows), [], "200 different keys", name="x.jsonl")

    def test_case_limit_includes_existing(self):
        self.import_fresh(make_csv(9))
        with mock.patch.object(sm, "MAX_CASES", 11):
            self.assert_rejected(make_csv(12, start=9), [], "3 more cases")


class InitTest(CliTestCase):
    def test_starter_leads_to_choice(self):
        for kind, prefix in ("labels", "E-mail"), ("fields", "Order"):
            with self.subTest(kind=kind, prefix=prefix):
                self.directory /= kind
                self.assertEqual(self.run_cli("init", kind).code, 0)
                requirements = self.read_json(sm.REQUIREMENTS)
                self.assertEqual(
                    requirements["options"], {"repeat_penalty": 1, "presence_penalty": 0}
                )
                self.assertEqual(
                    list(requirements.get("fields", [])), sorted(requirements.get("fields", []))
                )
                cases = (
                    self.read_json(sm.DEVELOPMENT)["cases"] + self.read_json(sm.HELD_OUT)["cases"]
                )
                handlers = {
                    f"{prefix}: {c['report']}": make_reply_handler(json.dumps(c["expected"]))
                    for c in cases
                }
                self.set_candidates(Model("m:1", handlers=handlers))
                self.assert_chosen(self.run_record(), "m:1")
                self.assert_counts("m:1", len(cases) * 3 // 4, 0, 0)
                before = read_files(self.directory)
                self.assertEqual(
                    (self.run_cli("init").code, read_files(self.directory)), (1, before)
                )


# ==== The repository ==============================================================================


class ShippedExampleTest(CliTestCase):
    def setUp(self):
        super().setUp()
        for path in REPOSITORY.glob("*.json"):
            shutil.copy(path, self.directory)

    def test_standalone_module_reproduces_decision(self):
        (self.directory / sm.DECISION).unlink()
        shutil.copy(REPOSITORY / "select_model.py", self.directory)
        command = [sys.executable, "-I", "select_model.py"]
        process = subprocess.run(command, cwd=self.directory, capture_output=True)
        self.assertEqual(process.returncode, 2)
        self.assertEqual(
            (self.directory / sm.DECISION).read_bytes(), (REPOSITORY / sm.DECISION).read_bytes()
        )

    def test_readme_excerpt_is_real(self):
        readme = (REPOSITORY / "README.md").read_text("utf-8")
        excerpt = re.search(r"(?s)```text\n(.*?)```", readme)[1]
        output = self.run_cli().out
        self.assertEqual([line for line in excerpt.splitlines() if line not in output], [])

    def test_readme_shows_output(self):
        readme = (REPOSITORY / "README.md").read_text("utf-8")
        self.assertIn(f"shipped example:\n\n```text\n{self.run_cli().out}```", readme)

    def test_readme_shows_output_with_higher_limit(self):
        readme = (REPOSITORY / "README.md").read_text("utf-8")
        self.update_requirements(median_reply_ms_limit=2500)
        outcome, _, _ = self.run_cli().out.partition("\n\n")
        self.assertIn(f"example's result begins:\n\n```text\n{outcome}\n```", readme)

    def test_readme_covers_public_names(self):
        readme = (REPOSITORY / "README.md").read_text("utf-8")
        self.run_cli()
        flags = re.findall(
            r'"(--[a-z][a-z-]+)",', (REPOSITORY / "select_model.py").read_text("utf-8")
        )
        keys = [*sm.REQUIREMENT_KEYS, *self.decision, *self.decision["candidates"][0]]
        self.assertEqual([name for name in flags + keys if f"`{name}" not in readme], [])

    def test_record_with_library_model(self):
        pins = {
            entry["tag"]: entry["digest"] for entry in self.read_json(sm.CANDIDATES)["candidates"]
        }
        prompt = self.read_json(sm.REQUIREMENTS).get("prompt", "{report}")
        model = Model("gemma4:e2b", digest=pins["gemma4:e2b"])
        for case in self.read_json(sm.DEVELOPMENT)["cases"] + self.read_json(sm.HELD_OUT)["cases"]:
            text = prompt.replace("{report}", case["report"]).removeprefix("Text: ")
            model.handlers[text] = make_label_handler(case["expected"])
        self.server.install_models(model)
        self.server.version = "0.35.0"
        self.assert_chosen(self.run_record(), "gemma4:e2b")


class LayeringTest(unittest.TestCase):
    def test_section_dependencies(self):
        source = (REPOSITORY / "select_model.py").read_text("utf-8")
        tree = ast.parse(source)
        lines = enumerate(source.split("\n"), 1)
        banners = {line.strip("#= "): n for n, line in lines if line.startswith("# ====")}
        self.assertEqual(re.findall(r"(?m)^    (\w+(?: \w+)?)  ", sm.__doc__), list(banners))

        section_of = {}
        for node in tree.body:
            targets = getattr(node, "targets", [getattr(node, "target", node)])
            name = getattr(targets[0], "id", getattr(node, "name", ""))
            section_of[name] = max((n for n in banners.values() if n < node.lineno), default=0)
        impure = {"open", "print", "input", "exec", "os", "sys", "time", "Path", "shutil", "signal"}
        for node in ast.walk(tree):
            is_pure = banners["Data model"] < getattr(node, "lineno", 0) < banners["Storage"]
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self.assertLess(section_of.get(node.id, 0), node.lineno, node.id)
                self.assertFalse(is_pure and node.id in impure, node.lineno)
            elif isinstance(node, ast.Attribute):
                self.assertFalse(is_pure and node.attr in ("now", "today"), node.lineno)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name).partition(".")[0]
                self.assertIn(module, sys.stdlib_module_names)
                self.assertFalse(is_pure, node.lineno)


if __name__ == "__main__":
    unittest.main()
