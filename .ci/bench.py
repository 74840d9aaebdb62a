#!/usr/bin/env python3
"""Measure select_model.py beside Inspect AI and a bare request loop, and print the figures.

    .ci/bench.py DATA import                     large files
    .ci/bench.py DATA simulation                 how often a model of known accuracy gets exit 0
    .ci/bench.py DATA mock predict decide scale pairs    against a mock that answers at once
    LIVE_MODELS="135m 360m 1.7b-q4 1.7b-q8 granite" \\
        .ci/live -- .ci/bench.py DATA accuracy early variants    against a real Ollama

DATA is a directory with three public files: nlbse24-train-titles.csv (columns title and label),
banking77-test.csv (text and category) and sms-spam.tsv (label and text, with no header).
`mock`, `early` and `variants` need Inspect AI on the PATH: pip install inspect-ai openai.
Unix only.
"""

import argparse
import csv
import hashlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

REPO = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(REPO))

import select_model as sm  # noqa: E402
from test_select_model import FakeOllama, Model, make_reply_handler  # noqa: E402

PROGRAM = [sys.executable, REPO / "select_model.py"]
THREE_BUILDS = [
    "local/granite3.1-moe:1b-q8_0",
    "local/smollm2:360m-q8_0",
    "local/smollm2:1.7b-q4_K_M",
]
COMPARED_BUILDS = ["local/smollm2:135m-q8_0", *THREE_BUILDS, "local/smollm2:1.7b-q8_0"]
VARIANTS = {
    "as imported": {},
    "no examples": {"examples": []},
    "bank": {"system_prompt": "A bank's customer writes to support. Give the topic's label."},
}

# A child starts with its parent's peak memory, so a small process stands in between.
LAUNCHER = """
import os, sys, time
started = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
mib = usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, mib)
sys.exit(os.waitstatus_to_exitcode(status))
"""
BARE_LOOP = """
import json, os, urllib.request
work = json.load(open("work.json"))
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for tag in work["tags"]:
    for request in work["requests"][""]:
        body = json.dumps(request | {"model": tag}).encode()
        print(json.load(opener.open(work["url"] + "/api/chat", body))["message"]["content"])
"""
INSPECT_TASKS = """
import json
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, ResponseSchema
from inspect_ai.scorer import match

def make_task(variant):
    work = json.load(open("work.json"))
    requests = work["requests"][variant]
    samples = [Sample(input=r["messages"], target=t) for r, t in zip(requests, work["targets"])]
    schema = requests[0].get("format")
    config = GenerateConfig(
        temperature=0,
        seed=42,
        max_tokens=requests[0]["options"]["num_predict"],
        response_schema=schema and ResponseSchema(name="label", json_schema=schema),
    )
    return Task(samples, scorer=match("exact", ignore_case=False), config=config)
"""
INSPECT_TASK = """
@task
def variant_{number}():
    return make_task({name!r})
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    mib: float


def measure_command(directory, *command):
    launcher = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
    done = subprocess.run(launcher, cwd=directory, capture_output=True, text=True)
    if done.returncode not in (0, 2, 4):
        sys.exit(f"{command} exited with {done.returncode}:\n{done.stderr}")
    return Cost(*map(float, done.stdout.split()))


def measure_median(runs, run):
    return Cost(*map(statistics.median, zip(*(run() for _ in range(runs)), strict=True)))


def read_json(path):
    return json.loads(path.read_bytes())


def update_json(path, **keys):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | keys))


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Bench:
    def __init__(self, data, scratch, builds):
        self.compared_builds = COMPARED_BUILDS[:builds]
        self.scratch = scratch
        with (data / "nlbse24-train-titles.csv").open(encoding="utf-8") as file:
            self.titles = {row["title"].strip(): row["label"] for row in csv.DictReader(file)}
        with (data / "banking77-test.csv").open(encoding="utf-8") as file:
            self.banking = {row["text"].strip(): row["category"] for row in csv.DictReader(file)}
        with (data / "sms-spam.tsv").open(encoding="utf-8") as file:
            self.sms = {text.strip(): label for label, text in (r.split("\t", 1) for r in file)}

    def make_directory(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def select_job_rows(self, name):
        """About 150 balanced rows. The defaults of `import` were tuned on the other half of the
        titles and messages, and on other intents."""
        rows = getattr(self, name)
        labels = sorted(set(rows.values()), key=lambda label: hash_text("tune" + label))
        texts = sorted(rows, key=hash_text)
        if name == "banking":
            labels = labels[8:16]
        else:
            texts = [text for text in texts if hash_text(text)[-1] > "7"]
        kept = []
        for label in labels:
            own = [(text, label) for text in texts if rows[text] == label]
            kept += own[: round(150 / len(labels))]
        return kept

    def write_table(self, rows):
        path = self.make_directory() / "export.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
        return path

    def import_job(self, name, tags):
        """The first two of the three commands."""
        table = self.write_table(self.select_job_rows(name))
        measure_command(table.parent, *PROGRAM, "import", table)
        measure_command(table.parent, *PROGRAM, "pin", *tags)
        return table.parent

    def make_banking_task(self, **keys):
        """Both tools run the development cases, with no option that Inspect cannot send."""
        directory = self.import_job("banking", self.compared_builds)
        update_json(directory / sm.HELD_OUT, cases=[])
        update_json(directory / sm.REQUIREMENTS, options=None, label_accuracy_floor=None, **keys)
        unload_models()
        return directory

    def make_title_cases(self, count):
        """The titles in a mixed order, numbered once they have to repeat."""
        titles = sorted(self.titles, key=hash_text)
        cases = []
        for number in range(count):
            repeat, index = divmod(number, len(titles))
            report = f"{titles[index]} ({repeat})" if repeat else titles[index]
            cases.append({"id": number, "report": report, "expected": self.titles[titles[index]]})
        return cases

    def make_mock_task(self, tags, count):
        directory = self.make_directory()
        example = read_json(REPO / sm.REQUIREMENTS)
        keys = {name: example[name] for name in ("labels", "system_prompt", "examples")}
        update_json(directory / sm.REQUIREMENTS, **keys, accuracy_target=0.9)
        update_json(directory / sm.DEVELOPMENT, cases=self.make_title_cases(count))
        measure_command(directory, *PROGRAM, "pin", *tags)
        return directory


def write_requests(directory):
    """Our own requests, for the bare loop and Inspect to make."""
    task, _ = sm.load_task(directory)
    requests = {}
    for name, variant in task.requirements.variants.items():
        endpoint = sm.ChatEndpoint(variant)
        requests[name] = [endpoint.build_request(case, 0, ()) for case in task.development]
    work = {
        "tags": [candidate.tag for candidate in task.candidates],
        "requests": requests,
        "targets": [task.requirements.base.format_reply(c.expected) for c in task.development],
        "url": "http://{}:{}".format(*sm.parse_loopback_address(os.environ["OLLAMA_HOST"])),
    }
    update_json(directory / "work.json", **work)
    return work


def build_inspect_command(directory, work):
    tasks = [INSPECT_TASK.format(number=n, name=name) for n, name in enumerate(work["requests"])]
    (directory / "task.py").write_text(INSPECT_TASKS + "".join(tasks))
    os.environ["OLLAMA_BASE_URL"] = work["url"] + "/v1"
    models = ",".join(f"ollama/{tag}" for tag in work["tags"])
    return ["inspect", "eval", "task.py", "--model", models, "--display", "none"]


def run_inspect(directory, *flags):
    """Its cost, and the passes of every model under every variant, fewest first."""
    work = write_requests(directory)
    cost = measure_command(directory, *build_inspect_command(directory, work), *flags)
    passes = []
    for log in (directory / "logs").glob("*.eval"):
        dump = subprocess.check_output(["inspect", "log", "dump", "--header-only", log])
        results = json.loads(dump)["results"]
        assert results["completed_samples"] == len(work["targets"])
        accuracy = results["scores"][0]["metrics"]["accuracy"]["value"]
        passes.append(round(accuracy * len(work["targets"])))
    assert len(passes) == len(work["tags"]) * len(work["requests"])
    return cost, sorted(passes)


def unload_models():
    client = sm.OllamaClient(None, sm.Timeouts())
    for model in client.list_resident():
        client.request_unload(model.name)
    while client.list_resident():
        time.sleep(0.1)


# ==== On a real Ollama ============================================================================


def bench_accuracy(bench):
    """Three commands and no edit."""
    accuracies = []
    for name in "titles", "banking", "sms":
        directory = bench.import_job(name, THREE_BUILDS[: len(bench.compared_builds)])
        measure_command(directory, *PROGRAM, "record")
        for entry in read_json(directory / sm.DECISION)["candidates"]:
            passes = entry["development"]["pass"] + entry["held_out"]["pass"]
            cases = sum(entry["development"].values()) + sum(entry["held_out"].values())
            accuracies.append(passes / cases)
            print(f"{name}, {entry['tag']}: {passes} of {cases}, {accuracies[-1]:.0%}")
    print(f"Mean accuracy: {statistics.mean(accuracies):.1%} (target: 70%)")


def count_minimum_requests(selection, result):
    """Return the requests for `result` of an exact rule that knew its errors in advance."""
    rule = selection.rule
    chosen = selection.chosen
    if result is chosen:
        return rule.case_count
    metrics = result.optimistic._replace(correct=rule.case_counts.copy())
    while rule.choose([metrics, chosen and chosen.observed]) is metrics:
        metrics.correct[sm.ALL_CASES] -= 1
    return rule.case_count - metrics.correct[sm.ALL_CASES]


def estimate_minimum_seconds(selection, result, finished_at):
    """Return the time of the load, the warm-up and the fewest requests for `result`."""
    if not result.runs:
        return 0
    starts = [datetime.fromisoformat(run.at).timestamp() for run in selection.run_log.runs]
    index = selection.run_log.runs.index(result.runs[0])
    seconds = [*starts, finished_at][index + 1] - starts[index]
    spare_count = result.resolved_count - count_minimum_requests(selection, result)
    return seconds - spare_count * statistics.mean(result.accumulator.latencies_us) / 10**6


def print_limits(directory, peer_seconds):
    """Print what limits the speed-up: the chosen model's own time, and the errors of the others."""
    selection = sm.load_selection(directory).selection
    finished_at = (directory / sm.RUN_LOG).stat().st_mtime
    seconds = {r: estimate_minimum_seconds(selection, r, finished_at) for r in selection.admitted}
    fewest = sum(count_minimum_requests(selection, result) for result in selection.admitted)
    print(f"  {len(selection.run_log.replies)} requests (fewest: {fewest})")
    print(f"  with the fewest requests: {peer_seconds / sum(seconds.values()):.2f} times")
    if chosen := selection.chosen:
        print(f"  {chosen.configuration} alone: {peer_seconds / seconds[chosen]:.2f} times")


def time_stop_early(bench, required_count, peer_seconds, **keys):
    directory = bench.make_banking_task(development_passes_required=required_count, **keys)
    seconds = measure_command(directory, *PROGRAM, "record", "--stop-early").wall
    speed_up = peer_seconds / seconds
    print(f"--stop-early, {required_count} required: {seconds:.0f} s, {speed_up:.2f} times as fast")
    print_limits(directory, peer_seconds)


def list_required_counts(passes, cases):
    """Return the lowest 5% step that none meets, the one below it, and the best result."""
    steps = [-(-cases * step // 20) for step in range(1, 21)]
    best = max(passes)
    unmet = [required_count for required_count in steps if required_count > best]
    met = [required_count for required_count in steps if required_count <= best]
    return [unmet[0], met[-1], best]


def compare_with_inspect(bench, **keys):
    """Beside Inspect with one model at a time. All at once, they would share the same cores."""
    directory = bench.make_banking_task(**keys)
    peer, passes = run_inspect(directory, "--max-tasks", "1")
    cases = len(read_json(directory / sm.DEVELOPMENT)["cases"])
    print(f"Inspect, one model at a time: {peer.wall:.0f} s; correct of {cases}:", *passes)
    for required_count in dict.fromkeys(list_required_counts(passes, cases)):
        time_stop_early(bench, required_count, peer.wall, **keys)


def bench_early(bench):
    """Target: 3 times as fast, where the chosen model's own cases allow it."""
    compare_with_inspect(bench)


def bench_variants(bench):
    """Target: 4 times as fast."""
    compare_with_inspect(bench, variants=VARIANTS)


# ==== In a simulation =============================================================================

SIMULATION_TRIALS = 200


def simulate_trial(files, reply_hashes, accuracy, rng):
    """Return the exit code after pasting any suggested threshold, and whether there was one."""
    run_log = sm.RunLog()
    for candidate, hashes in reply_hashes.items():
        run_log.index_observation(sm.ModelRun(candidate.tag, candidate.digest, "", 1))
        for reply_hash, label in hashes.items():
            predicted = label if rng.random() < accuracy else "b" if label == "a" else "a"
            confidence = round(rng.random(), 6)
            reply = sm.Reply(reply_hash, "", 1, json.dumps(predicted), confidence=confidence)
            run_log.index_observation(reply)
        run_log.index_observation(sm.TagLookup(candidate.tag, candidate.digest, candidate.digest))
    selection = sm.Selection(sm.parse_task(files, str, str), run_log)
    snippet = sm.summarize_selection(selection).snippet
    if snippet:
        keys = json.loads("{" + "".join(snippet).rstrip(",") + "}")
        files = files | {sm.REQUIREMENTS: files[sm.REQUIREMENTS] | keys}
        selection = sm.Selection(sm.parse_task(files, str, str), run_log)
    return sm.get_exit_code(sm.build_decision(selection, {}, {})), bool(snippet)


def bench_simulation(bench):
    """Models of a known accuracy, whose confidence is noise, under what `import` writes."""
    rng = random.Random(0)
    for row_count in 60, 120, 400:
        table = bench.write_table((f"text {n}", "abc"[n % 3]) for n in range(row_count))
        measure_command(table.parent, *PROGRAM, "import", table)
        files = {name: read_json(table.parent / name) for name in (sm.REQUIREMENTS, *sm.CASE_FILES)}
        for model_count, accuracy in (1, 0.8), (15, 0.8), (15, 0.85), (1, 0.97):
            entries = [{"tag": f"m{n}", "digest": f"{n:064}"} for n in range(model_count)]
            files[sm.CANDIDATES] = {"candidates": entries}
            task = sm.parse_task(files, str, str)
            reply_hashes = {
                result.candidate: {result.reply_hashes[c.id][0]: c.expected for c in task.cases}
                for result in sm.Selection(task, sm.RunLog()).admitted
            }
            trials = [
                simulate_trial(files, reply_hashes, accuracy, rng) for _ in range(SIMULATION_TRIALS)
            ]
            use_rate = statistics.mean(code == 0 for code, _ in trials)
            suggestion_rate = statistics.mean(is_suggested for _, is_suggested in trials)
            print(
                f"{row_count} rows, {model_count} at {accuracy:.0%}: exit 0 in {use_rate:.1%}, "
                f"a threshold in {suggestion_rate:.1%}"
            )


# ==== On a mock ===================================================================================


def start_instant_mock(bench, count):
    """Three models, correct on 80%, 95% and 100% of the cases, that answer at once."""
    cases = bench.make_title_cases(count)
    models = []
    for number, period in enumerate((5, 20, count + 1), 1):
        handlers = {}
        for index, case in enumerate(cases, 1):
            reply = case["expected"] if index % period else "other"
            handlers[case["report"]] = make_reply_handler(reply)
        models.append(Model(f"mock:{number}", number, handlers))
    server = FakeOllama(*models)
    labels = {case["report"]: case["expected"] for case in cases}

    def handle_completions(call):
        message = {"role": "assistant", "content": labels[call.body["messages"][-1]["content"]]}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 27, "completion_tokens": 2, "total_tokens": 29}
        answer = {"id": "1", "object": "chat.completion", "created": 0, "usage": usage}
        call.send(answer | {"model": call.body["model"], "choices": [choice]})

    server.routes["/v1/chat/completions"] = handle_completions
    os.environ["OLLAMA_HOST"] = server.url
    return server, [model.name for model in models]


def bench_mock(bench):
    server, tags = start_instant_mock(bench, 1050)
    task = partial(bench.make_mock_task, tags[:2], 1000)

    def run_bare_loop():
        write_requests(directory := task())
        return measure_command(directory, sys.executable, "-c", BARE_LOOP)

    costs = {
        "bare loop, median of 3": measure_median(3, run_bare_loop),
        "record, median of 3": measure_median(
            3, lambda: measure_command(task(), *PROGRAM, "record")
        ),
        "Inspect, once": run_inspect(task(), "--max-connections", "1", "--max-tasks", "1")[0],
    }
    for name, cost in costs.items():
        print(f"2,000 requests, {name}: {cost.cpu:.2f} s CPU, {cost.mib:.0f} MiB")
    measure_command(directory := task(), *PROGRAM, "record")
    for name, change in {
        "nothing changed": lambda: None,
        "50 cases added": lambda: update_json(
            directory / sm.DEVELOPMENT, cases=bench.make_title_cases(1050)
        ),
        "a candidate added": lambda: measure_command(directory, *PROGRAM, "pin", tags[2]),
    }.items():
        change()
        server.clear_log()
        measure_command(directory, *PROGRAM, "record")
        request_count = len(server.get_requested_texts())
        print(f"Rerun, {name}: {request_count} cases requested, {len(server.loads)} loads")


def bench_predict(bench):
    server, tags = start_instant_mock(bench, 2000)
    directory = bench.make_mock_task(tags[2:], 2000)
    measure_command(directory, *PROGRAM, "record")
    write_requests(directory)
    table = bench.write_table((case["report"], "") for case in bench.make_title_cases(2000))
    commands = {
        "bare loop": [sys.executable, "-c", BARE_LOOP],
        "predict": [*PROGRAM, "predict", table],
    }
    for name, command in commands.items():
        cost = measure_median(3, partial(measure_command, directory, *command))
        print(f"2,000 texts, {name}, median of 3: {cost.cpu:.2f} s CPU, {cost.mib:.0f} MiB")


def bench_decide(bench):
    directory = bench.make_directory()
    for path in REPO.glob("*.json"):
        shutil.copy(path, directory)
    shutil.copy(REPO / "select_model.py", directory)
    measure_command(directory, sys.executable, "-m", "py_compile", "select_model.py")
    for name, command in {
        "decide on the example (target: 0.2 s)": PROGRAM,
        "the same from bytecode, as pip installs it": [sys.executable, "-m", "select_model"],
        "python3 -c pass": [sys.executable, "-c", "pass"],
    }.items():
        seconds = measure_median(21, partial(measure_command, directory, *command)).wall
        print(f"{name}: {seconds:.3f} s")


def measure_modes(bench, count):
    server, tags = start_instant_mock(bench, count)
    table = bench.write_table((c["report"], c["expected"]) for c in bench.make_title_cases(count))
    costs = {"import": measure_command(table.parent, *PROGRAM, "import", table)}
    formats = [["decide", "--format", name] for name in ("text", "json", "markdown", "csv")]
    for flags in [], ["--stop-early"]:
        directory = bench.make_mock_task(tags, count)
        for words in ["record", *flags], *formats, ["show", tags[0]], ["compare", "."]:
            name = " ".join(words)
            if flags and words[0] != "record":
                name += " (stopped early)"
            costs[name] = measure_command(directory, *PROGRAM, *words)
            server.clear_log()
    return costs


def bench_scale(bench):
    small = measure_modes(bench, 1000)
    large = measure_modes(bench, 10_000)
    print("CPU at 1,000 and 10,000 cases by 3 candidates (targets: 12 times, 150 MiB)")
    for name, cost in large.items():
        times = (
            f"{small[name].cpu:5.2f} s {cost.cpu:6.2f} s {cost.cpu / small[name].cpu:5.1f} times"
        )
        print(f"  {name:42}{times} {cost.mib:4.0f} MiB")


def bench_import(bench):
    """The time must grow linearly with the rows."""
    answer_makers = {
        "labels": lambda case: case["expected"],
        "fields": lambda case: {"n": case["id"], "kind": case["expected"], "day": "4 May 2026"},
        "lists": lambda case: f"{case['expected']}, tag {case['id'] % 7}",
    }
    for name, make_answer in answer_makers.items():
        for row_count in 10_000, 100_000:
            path = bench.make_directory() / "rows.jsonl"
            cases = bench.make_title_cases(row_count)
            rows = ({"text": case["report"], "label": make_answer(case)} for case in cases)
            path.write_text("\n".join(map(json.dumps, rows)))
            flags = {"fields": ["--type=kind=label"], "lists": ["--all-of=label"]}.get(name, [])
            cost = measure_command(path.parent, *PROGRAM, "import", path, *flags)
            print(f"import, {row_count:,} rows of {name}: {cost.cpu:.1f} s CPU, {cost.mib:.0f} MiB")


def bench_pairs(bench):
    """With any number of configurations, stopping early must save more CPU than it costs."""
    server, tags = start_instant_mock(bench, 15)
    for count in 120, 300:
        many = {f"v{n}": {"system_prompt": f"Prompt {n}."} for n in range(count // len(tags))}
        for flags in [], ["--stop-early"]:
            directory = bench.make_mock_task(tags, 15)
            keys = {"accuracy_target": None, "development_passes_required": "90%"}
            update_json(directory / sm.REQUIREMENTS, variants=many, **keys)
            server.clear_log()
            cost = measure_command(directory, *PROGRAM, "record", *flags)
            name = " ".join(["record", *flags])
            request_count = len(server.get_requested_texts())
            print(f"{count} pairs, {name}: {request_count} requests, {cost.cpu:.2f} s CPU")


def main():
    parts = {
        name.removeprefix("bench_"): function
        for name, function in globals().items()
        if name.startswith("bench_")
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--keep", metavar="DIRECTORY", help="leave the working directories here")
    parser.add_argument(
        "--builds", type=int, default=5, help="how many builds to compare (default: 5)"
    )
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.data, args.keep or scratch, args.builds)
        for name in parts:  # the real parts first, since the others point OLLAMA_HOST at a mock
            if name in args.parts:
                parts[name](bench)


if __name__ == "__main__":
    main()
