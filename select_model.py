#!/usr/bin/env python3
"""Choose a local Ollama model from written requirements and labelled cases of your own job.

The task (requirements, candidates, cases) defines the requests, and the run log holds the replies.
`record` requests the missing replies; everything else is a pure function of the two.

An artifact is one exact build of a model, and a candidate is a model name pinned to one. A variant
is one way to word the request, and a configuration is a candidate under a variant. A case is
pending while there is no evidence for it, and resolved afterwards. A configuration abstains on a
case if its confidence is below `min_confidence`; its coverage is the fraction that it answers.

Each section uses only those above it. To audit a decision, start at `Selection.__init__`. It has
`grade_reply` grade each reply, `MetricsAccumulator` add up the results, and `Rule.choose` choose.

    Data model       the JSON files, key by key
    Statistics       Wilson intervals, binomial tails, McNemar's test
    Values           JSON, text, numbers and dates
    Answer schema    the table of field types; when a predicted value matches an expected one
    Requests         what a model is sent, and the hash under which its reply is found
    Grading          from a reply to pass, fail, incomplete or pending
    Artifact checks  licence, capabilities and context length
    Selection rule   metrics and their bounds, constraints, and the choice
    Compatibility    what exists only to read directories of earlier releases
    Input parsing    the four input files, validated
    Evaluation       the task joined with the run log
    Decision         decision.json, and the held-out validation
    ---------------- nothing below can change the choice or the exit code
    Text classifier  TF-IDF, for the baseline, the examples and the order of cases
    Summary          the outcome in words, and hints
    Rendering        text, Markdown and CSV
    Diagnostics      the output of `show`, `compare` and `--check`
    Table reader     from the user's file to rows and columns
    Type inference   from columns of cells to fields and typed answers
    Import           from rows to cases, examples and requirements
    Starter tasks    what `init` writes
    Scheduler        which requests remain, and their order
    ---------------- nothing above touches a file, a socket, the clock or the terminal
    Storage          the directory, the journal, the lock, the terminal
    Ollama client    HTTP on loopback
    Recording        loading models and running cases
    Prediction       running the chosen configuration on new inputs
    Command line     the modes and main
"""

# `decide` does not need these.
__lazy_modules__ = ["base64", "http.client", "ipaddress", "platform", "subprocess", "urllib.parse"]

import argparse
import ast
import base64
import bisect
import contextlib
import copy
import csv
import datetime
import difflib
import enum
import errno
import hashlib
import heapq
import http.client
import io
import ipaddress
import itertools
import json
import math
import operator
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import unicodedata
import urllib.parse
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn, TextIO

__version__ = "0.4.0"

# ==== Data model ==================================================================================

REQUIREMENTS = "requirements.json"
CANDIDATES = "candidates.json"
DEVELOPMENT = "cases-development.json"
HELD_OUT = "cases-held-out.json"
RUN_LOG = "selection-run.json"
DECISION = "decision.json"
CASE_FILES = (DEVELOPMENT, HELD_OUT)
MB = 10**6
MAX_CASES = 100_000

Json = Any  # a value from a file or from the server, not yet validated
JsonObject = dict[str, Json]
ChatMessage = dict[str, str]  # role and content
Strings = Iterator[str]  # lines of output, or error messages


class UserError(Exception):
    """An error that the user must fix. Each argument is one message, with its location."""


# ---- Validators


class Validator(NamedTuple):
    """The valid values of a JSON key, as a description and as a predicate.

    An attribute that is annotated with a Validator is read from the JSON key of the same name,
    so renaming it changes a file format.
    """

    description: str
    is_valid: Callable[[Json], object]

    def __or__(self, other: Validator) -> Validator:
        description = f"{self.description}, or {other.description}"
        return Validator(description, lambda v: self.is_valid(v) or other.is_valid(v))


def accept_choices(*choices: str) -> Validator:
    return Validator('one of "{}"'.format('", "'.join(choices)), lambda v: v in choices)


def accept_list(items: str, is_valid: Callable[[Json], object]) -> Validator:
    return Validator(f"a list of {items}", lambda v: type(v) is list and all(map(is_valid, v)))


def accept_mapping(example: str, values: Validator) -> Validator:
    return Validator(
        f"an object such as {example}",
        lambda v: type(v) is dict and v and all(map(values.is_valid, v.values())),
    )


def accept_pattern(description: str, pattern: str) -> Validator:
    return Validator(description, lambda v: type(v) is str and re.fullmatch(pattern, v))


def accept_range(description: str, minimum: float, maximum: float) -> Validator:
    return Validator(description, lambda v: NUMBER.is_valid(v) and minimum <= v <= maximum)


def is_name_list(value: Json) -> bool:
    if not STRINGS.is_valid(value):
        return False
    trimmed = {name for name in value if name and name == name.strip()}
    return 0 < len(trimmed) == len(value)


def is_label_mapping(value: Json) -> bool:
    if not is_object(value) or not is_name_list(list(value)):
        return False
    return all(description is None or type(description) is str for description in value.values())


def is_chat_message(value: Json) -> bool:
    if not is_object(value) or value.keys() != {"role", "content"}:
        return False
    return value["role"] in ("user", "assistant", "system") and type(value["content"]) is str


def is_example(value: Json) -> bool:
    """Return whether `value` is a few-shot example. It may have an id, as a pasted case does."""
    if not is_object(value) or value.keys() - {"id"} != {"report", "expected"}:
        return False
    return type(value["report"]) is str


def is_object(value: Json) -> bool:
    return type(value) is dict


STRING = Validator("a string", lambda v: type(v) is str)
BOOLEAN = Validator("true or false", lambda v: type(v) is bool)
OBJECT = Validator("an object", is_object)
INTEGER = Validator("an integer", lambda v: type(v) is int)
NUMBER = Validator("a number", lambda v: type(v) in (int, float))
COUNT = Validator("an integer above 0", lambda v: type(v) is int and v > 0)
AMOUNT = accept_range("a number from 0 to 1e15", 0, 1e15)
LIMIT = accept_range("a number from 0.001 to 1e9", 0.001, 1e9)
FRACTION = accept_range("a fraction from 0 to 1", 0, 1)
TARGET = Validator("above 0 and below 1, such as 0.9", lambda v: NUMBER.is_valid(v) and 0 < v < 1)
PERCENTAGE = accept_pattern('a percentage such as "90%"', r"(100|\d\d?(\.\d+)?)%")
RECALLS = FRACTION | accept_mapping('{"spam": 0.95}', FRACTION)
REPEATS = Validator("an integer from 1 to 100", lambda v: type(v) is int and 0 < v <= 100)
STRINGS = accept_list("strings", STRING.is_valid)
OBJECTS = accept_list("objects", is_object)
MESSAGES = accept_list('{"role": "user" or "assistant", "content": text}', is_chat_message)
EXAMPLES = accept_list('{"report": text, "expected": the answer}', is_example)
FIELDS = accept_mapping('{"total": {"type": "number"}}', OBJECT)
NAMES = Validator("a list of distinct strings, with no space at either end", is_name_list)
LABELS = NAMES | Validator('an object such as {"bug": "something is broken"}', is_label_mapping)
THINK = BOOLEAN | accept_pattern('a level such as "low"', "[a-z]+")
TAG = accept_pattern("a model name such as qwen3:4b-instruct", r"\w[\w.:/-]*")
DIGEST = accept_pattern("the 64 hexadecimal digits that `pin` writes", r"[0-9a-f]{64}")

String = Annotated[str, STRING]
StringList = Annotated[Sequence[str], STRINGS]
Messages = Annotated[Sequence[ChatMessage], MESSAGES]
Boolean = Annotated[bool, BOOLEAN]
Object = Annotated[Mapping[str, Json], OBJECT]
Count = Annotated[int, COUNT]
OptionalCount = Annotated[int | None, COUNT]
OptionalSize = Annotated[int | None, AMOUNT]
OptionalMs = Annotated[float | None, AMOUNT]
OptionalFraction = Annotated[float | None, FRACTION]

# ---- Candidates and cases


class Candidate(NamedTuple):
    """A model name, pinned to one artifact (weights, template and licence) by its digest."""

    tag: Annotated[str, TAG]
    digest: Annotated[str, DIGEST]
    card_license: String = ""  # the licence that the user read on the model card
    license_reviewed: Boolean = False


class Configuration(NamedTuple):
    """A candidate under one variant. In a task without variants, `variant` is empty."""

    tag: str
    variant: str

    def __str__(self) -> str:
        return f"{self.tag} ({self.variant})" if self.variant else self.tag


class Case(NamedTuple):
    """An input with its expected answer. A few-shot example is a Case too."""

    id: Annotated[str, accept_pattern("a string", r"(?s).+") | INTEGER]
    report: String = ""  # the input text
    images: StringList = ()
    history: Messages = ()
    expected: Json = None  # except in a list field, a list means that any entry is correct
    labels: Sequence[str] = ()  # those towards whose recall the case counts
    held_out: bool = False
    image_hashes: Sequence[str] = ()


# ---- The run log: observations, in the order in which they were made


class Runtime(NamedTuple):
    """The Ollama version and the machine of the observations that follow."""

    ollama: String = ""
    machine: Object = {}
    hardware: String = ""  # the user's description, for display only
    chip: String = ""  # see `alias_unnamed_mac`

    @property
    def identity(self) -> str:
        return json.dumps([self.ollama, self.machine], sort_keys=True)


class TagLookup(NamedTuple):
    """The digest that `tag` had at one moment, beside the pinned one."""

    tag: String
    pin: String
    digest: String = ""  # empty if the model is not installed
    remote: Boolean = False


class Artifact(NamedTuple):
    """What Ollama reports about one digest."""

    digest: String
    download_bytes: Annotated[int, AMOUNT]
    capabilities: StringList = ()
    context_tokens: OptionalCount = None
    thinking_levels: StringList = ()  # empty if the server lists none
    license: String = ""  # the name in the metadata
    license_text: String = ""  # the opening of the first licence
    further_terms: StringList = ()  # the openings of other licences, and lines that restrict use


class ModelRun(NamedTuple):
    """The start of one configuration's requests. The replies that follow belong to it."""

    tag: String
    digest: String
    at: String
    position: Count  # 1 for the first model that this `record` loaded
    stop_early: Boolean = False
    others_loaded: StringList = ()
    load_ms: OptionalMs = None
    memory_bytes: OptionalSize = None
    gpu_bytes: OptionalSize = None
    memory_pending: Boolean = False  # until a MemoryPeak follows
    request: Object = {}


class MemoryPeak(NamedTuple):
    """The larger of the latest run's memory readings, before and after its development cases."""

    memory_bytes: OptionalSize = None
    gpu_bytes: OptionalSize = None


class Reply(NamedTuple):
    """The response to one timed request, or its failure."""

    hash: String
    case: String  # for people who read the run log; replies are found by hash
    ms: Annotated[float, AMOUNT]
    text: String = ""
    thinking: String = ""
    tool_calls: String = ""
    confidence: OptionalFraction = None
    done: Boolean = True
    done_reason: String = ""
    prompt_tokens: OptionalSize = None
    output_tokens: OptionalSize = None
    server_ms: OptionalMs = None
    padded_prompt_tokens: OptionalSize = None  # with words added, if the prompt looked truncated
    failure: String = ""
    stalled_at_ms: OptionalMs = None  # the timeout that expired
    responsive: Boolean = False  # whether the server worked right after the failure


class Grade(NamedTuple):
    """The return value of the user's grader."""

    hash: String
    passed: Boolean


class GraderImports(NamedTuple):
    """The files of the directory that the grader imported, each with a hash of its content."""

    files: Object = {}


class Remeasurement(NamedTuple):
    """The start or the end of `record --again`. The replies in `hashes` cease to count."""

    running: Boolean
    hashes: StringList = ()


Observation = (
    Runtime
    | TagLookup
    | Artifact
    | ModelRun
    | MemoryPeak
    | Reply
    | Grade
    | GraderImports
    | Remeasurement
)
OBSERVATION_KINDS: dict[str, type[Observation]] = {
    "runtime": Runtime,
    "sighting": TagLookup,
    "artifact": Artifact,
    "visit": ModelRun,
    "memory": MemoryPeak,
    "reply": Reply,
    "grade": Grade,
    "imports": GraderImports,
    "again": Remeasurement,
}

# ==== Statistics ==================================================================================

Z = Fraction("1.959964")  # the normal quantile of a two-sided 95% interval
SIGNIFICANCE_LEVEL = 0.05


class Proportion(NamedTuple):
    hits: int
    total: int

    def __str__(self) -> str:
        return f"{self.hits} of {self.total}"

    @property
    def fraction(self) -> Fraction:
        return Fraction(self.hits, self.total or 1)


def to_fraction(number: float) -> Fraction:
    """Return `number` as it was written: 0.1 is one tenth, not the nearest float."""
    return Fraction(str(number))


def compute_wilson_interval(hits: int, total: int) -> tuple[float, float]:
    """Return the Wilson 95% interval of `hits` in `total` trials.

    >>> [round(bound, 3) for bound in compute_wilson_interval(18, 20)]
    [0.699, 0.972]
    """
    variance = Fraction(hits * (total - hits), total)
    centre = hits + Z**2 / 2
    spread = Z * math.sqrt(variance + Z**2 / 4)
    scale = total + Z**2
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def compute_sample_size(target: Fraction, accuracy: Fraction) -> float:
    """Return the fewest cases at `accuracy` whose Wilson lower bound reaches `target`, exactly.

    >>> [compute_sample_size(Fraction("0.9"), Fraction(text)) for text in ("1", "0.9")]
    [35, inf]
    """
    if accuracy <= target:
        return math.inf
    return math.ceil(Z**2 * target * (1 - target) / (accuracy - target) ** 2)


@cache
def count_hits_for_lower_bound(target: Fraction, total: int) -> int:
    """Return the fewest hits whose Wilson lower bound reaches `target`, or else `total` + 1.

    >>> [count_hits_for_lower_bound(Fraction("0.9"), total) for total in (34, 35, 300)]
    [35, 35, 281]
    """

    def reaches_target(hits: int) -> bool:
        return compute_sample_size(target, Proportion(hits, total).fraction) <= total

    return bisect.bisect_left(range(total + 1), True, key=reaches_target)


def compute_binomial_cdf(hits: int, total: int, rate: Fraction) -> float:
    """Return the probability of at most `hits` in `total` trials that each hit at `rate`."""
    if rate == 1:
        return float(hits >= total)
    hit_weight = rate.numerator
    miss_weight = rate.denominator - hit_weight
    tail = 0
    term: int = miss_weight**total  # the weight of exactly `count` hits
    for count in range(hits + 1):
        tail += term
        term = term * (total - count) * hit_weight // ((count + 1) * miss_weight)
    return float(tail / rate.denominator**total)


def compute_mcnemar_p_value(only_first: int, only_second: int) -> float:
    """Return the exact two-sided p-value for the cases that only one of two models passes.

    >>> compute_mcnemar_p_value(3, 1)
    0.625
    """
    fewer = min(only_first, only_second)
    return min(1.0, 2 * compute_binomial_cdf(fewer, only_first + only_second, Fraction(1, 2)))


def compute_rank_p_value(higher: Sequence[float], lower: Sequence[float]) -> float:
    """Return the one-sided Mann-Whitney p-value that `higher` tends to exceed `lower`.

    It uses the normal approximation, corrected for ties.

    >>> round(compute_rank_p_value([3, 4, 5, 6], [1, 2, 3]), 3)
    0.025
    """
    ordered = sorted([*higher, *lower])
    total = len(ordered)
    tie_term = sum(count**3 - count for count in Counter(ordered).values())
    if not higher or not lower or tie_term == total**3 - total:
        return 1
    rank_sum = sum(compute_midrank(ordered, value) for value in higher)
    excess = rank_sum - len(higher) * total / 2
    variance = len(higher) * len(lower) * (total + 1 - tie_term / (total * (total - 1))) / 12
    return math.erfc(excess / math.sqrt(2 * variance)) / 2


def compute_midrank(ordered: Sequence[float], value: float) -> float:
    """Return how many of `ordered` are below `value`, plus half of those that equal it."""
    return (bisect.bisect_left(ordered, value) + bisect.bisect_right(ordered, value)) / 2


# ==== Values ======================================================================================

# ---- JSON

to_json = json.JSONEncoder(ensure_ascii=False).encode
to_canonical_json = json.JSONEncoder(sort_keys=True).encode


def hash_json(value: object) -> str:
    return hashlib.sha256(to_canonical_json(value).encode()).hexdigest()[:32]


def build_unique_object(pairs: list[tuple[str, object]]) -> JsonObject:
    """Return `pairs` as a dict. Raise ValueError if a key is repeated."""
    result = dict(pairs)
    if len(result) < len(pairs):
        key = find_most_common(key for key, _ in pairs)
        raise ValueError(f"the key {quote(key)} is repeated in {quote(result)}")
    return result


def parse_json_number(text: str) -> float:
    """Return one value for 33.0 and 33, so that the spelling changes no check and no hash."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a number that JSON allows")
    return round(Decimal(text)) if number.is_integer() else number


def parse_json(source: str | bytes, location: str) -> Json:
    """Return the value in `source`. Raise a UserError that names `location` if it is invalid."""
    try:
        return json.loads(
            source,
            object_pairs_hook=build_unique_object,
            parse_float=parse_json_number,
            parse_constant=parse_json_number,
        )
    except RecursionError:
        raise UserError(f"{location}: the JSON is nested too deeply. Flatten it.") from None
    except (ValueError, ArithmeticError) as error:
        raise UserError(f"{location}: not valid JSON ({error}). Correct or restore it.") from None


def to_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def to_list(value: object) -> list[Json]:
    return value if isinstance(value, list) else [value]


def is_null(value: object) -> bool:
    """Return whether `value` is None or a blank string."""
    return value is None or (isinstance(value, str) and not value.strip())


# ---- Collections


def find_most_common[T](values: Iterable[T]) -> T:
    value, _ = Counter(values).most_common(1)[0]
    return value


def is_majority(conditions: Iterable[object]) -> bool:
    """Return whether more than half of `conditions` are true."""
    counts = Counter(map(bool, conditions))
    return counts[True] > counts[False]


def group_by[T, K](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return `items` in lists by key. Keys and items keep their order."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


# ---- Text


def truncate(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def quote(value: object, width: int = 60) -> str:
    return truncate(to_json(value), width)


def join_words(words: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def format_fraction(fraction: float | Fraction) -> str:
    return f"{float(fraction) * 100:g}%"


def strip_non_alphanumeric(text: str) -> str:
    """Return the letters and digits of `text`, in lower case."""
    return re.sub(r"[\W_]", "", text.casefold())


def normalize_text(text: str) -> str:
    """Return one spelling for texts that differ only in case, spacing and character width."""
    if not text.isascii():
        text = re.sub("[\uff00-\uffef]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
        text = unicodedata.normalize("NFC", text)
    return " ".join(text.casefold().split())


def strip_full_stop(text: str) -> str:
    """Return `normalize_text(text)` without a closing full stop of any script."""
    text = normalize_text(text)
    last = text[-1:] or " "
    if unicodedata.name(last, "").endswith(("FULL STOP", "DANDA")) and not last.isdigit():
        return text[:-1].rstrip()
    return text


def normalize_for_deduplication(text: str) -> str:
    """Return one spelling for duplicates: they differ in case, spacing or closing punctuation."""
    text = strip_full_stop(text)
    return text.rstrip(" .!?…。।॥؟۔։።") or text


@cache
def decompose_stroke(character: str) -> str:
    """Return đ, ł or ø as a letter and an accent. Unicode has no decomposition for them."""
    name = unicodedata.name(character, "")
    if match := re.fullmatch(r"LATIN SMALL LETTER (\w) WITH STROKE", name):
        return match[1].lower() + "\N{COMBINING X ABOVE}"
    return character


def normalize_for_matching(text: str) -> str:
    """Return `text` without case, quote style, spacing or a closing full stop, in form NFD."""
    text = "".join(map(decompose_stroke, unicodedata.normalize("NFD", strip_full_stop(text))))
    text = re.sub("ı|i\N{COMBINING DOT ABOVE}", "i", text)  # I and İ are their capitals in Turkish
    text = re.sub('["`\xab\xb4\xbb\u02bc\u2018-\u201f]', "'", text)  # quotes
    return re.sub(r"(?<!\d) | (?!\d)", "", text)  # spaces, but "1 2" is not "12"


def strip_accents(text: str) -> str:
    """Return `text` without accents or vowel points. Kana, Indic and Thai marks stay."""
    accents = (*range(10, 36), *range(200, 241))  # Unicode combining classes
    return "".join(c for c in text if c.isascii() or unicodedata.combining(c) not in accents)


def is_same_text(first: str, second: str) -> bool:
    """Return whether the normalized texts are equal. One may omit accents, but not change them."""
    shorter, longer = sorted(map(normalize_for_matching, [first, second]), key=len)
    remaining = iter(longer)
    is_subsequence = all(character in remaining for character in shorter)
    return is_subsequence and strip_accents(shorter) == strip_accents(longer)


def is_similar_text(first: str, second: str) -> bool:
    """Return whether the normalized texts have the same digits and a difflib ratio of 0.85."""
    first = normalize_for_matching(first)
    second = normalize_for_matching(second)
    if first == strip_accents(first) or second == strip_accents(second):
        first = strip_accents(first)
        second = strip_accents(second)
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
    return matcher.real_quick_ratio() >= 0.85 and matcher.ratio() >= 0.85


def normalize_label(value: object) -> str:
    """Return one spelling for `Bug` and `bug `, and for 1 and 1.0."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", normalize_text(to_text(value)))


# ---- Model names


def normalize_tag(tag: str) -> str:
    """Return one spelling for all the tags that Ollama treats as equal.

    >>> normalize_tag("registry.ollama.ai/library/Qwen3"), normalize_tag("host:5000/me/tiny")
    ('qwen3:latest', 'host:5000/me/tiny:latest')
    """
    name = tag.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else name + ":latest"


def is_cloud_tag(tag: str) -> bool:
    return bool(re.search(r":([^:]*-)?cloud$", tag.lower()))


# ---- Numbers, dates and booleans. Each parser returns None for a value of another type.


def is_unit_sign(character: str) -> bool:
    is_currency = unicodedata.category(character) == "Sc"
    return is_currency or unicodedata.name(character, "").endswith("PERCENT SIGN")


def parse_number(value: object) -> float | None:
    """Return the number that is the whole of `value`, apart from one currency or percent sign.

    >>> [parse_number(text) for text in ("-$1,250.5", "13.5%", "2 dozen", "12,50")]
    [-1250.5, 13.5, None, None]
    """
    if type(value) is int and abs(value) < 10**99:
        return value
    text = normalize_text(to_text(value)).replace("\N{MINUS SIGN}", "-")
    if len(text) > 100:
        return None
    text = "".join("$" if is_unit_sign(character) else character for character in text)
    text = re.sub(r"^([-+]?)\$ ?| ?\$$", r"\1", text, count=1)  # $5, -$5 or 5 $
    digits = r"([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?|\.\d+"  # 1,250.5, 1250.5 or .5
    if not re.fullmatch(rf"[-+]?({digits})(e[-+]?\d\d?)?", text):
        return None
    return parse_json_number(text.replace(",", ""))


def parse_number_cell(decimal_mark: str, cell: object) -> float | None:
    """Return the number in a spreadsheet `cell`, whose digits may be grouped by spaces."""
    if isinstance(cell, str):
        text = cell.translate(str.maketrans(".,", ",.")) if decimal_mark == "," else cell
        cell = re.sub(r"(?<=\d)\s(?=\d{3})", ",", text)
    return parse_number(cell)


MONTHS = "january february march april may june july august september october november december"
DATE_PATTERNS = (
    r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)([t ]00:00(:00)?z?)?",  # 2026-03-04
    r"(?P<m>[a-z]{3,})\.? (?P<d>\d\d?)(st|nd|rd|th)?,? (?P<y>\d{4})",  # March 4, 2026
    r"(?P<d>\d\d?)(st|nd|rd|th|\.)?( of)?[ -](?P<m>[a-z]{3,})\.?,?[ -](?P<y>\d{4})",  # 4 Mar 2026
)


def parse_month(month: str) -> int:
    """Return the number of an English `month`. strptime would follow the locale."""
    for number, name in enumerate(MONTHS.split(), 1):
        if name.startswith(month):
            return number
    return int(month)


def parse_date(value: object, patterns: Sequence[str] = DATE_PATTERNS) -> str | None:
    """Return the day in `value` as YYYY-MM-DD."""
    weekday = r"^(mon|tues|wednes|thurs|fri|satur|sun)day,? "
    text = re.sub(weekday, "", normalize_text(to_text(value)))
    for pattern in patterns:
        if match := re.fullmatch(pattern, text):
            with contextlib.suppress(ValueError):
                return str(datetime.date(int(match["y"]), parse_month(match["m"]), int(match["d"])))
    return None


def parse_date_cell(first: str, second: str, cell: object) -> str | None:
    """Return the day in `cell`. `first` and `second`, "d" and "m", give the order in 3/4/2026."""
    patterns = (
        *DATE_PATTERNS,
        rf"(?P<{first}>\d\d?)[-/.] ?(?P<{second}>\d\d?)[-/.] ?(?P<y>\d{{4}})",
        r"(?P<d>\d\d?)[/.]?(?P<m>[a-z]{3,})[/.]?(?P<y>\d{4})",  # 04MAR2026
        r"(?P<m>[a-z]{3,})[-/](?P<d>\d\d?)[-/](?P<y>\d{4})",  # Mar-04-2026
        r"(?P<y>\d{4})[-/ 年](?P<m>[a-z]{3,}|\d\d?)[-/ 月](?P<d>\d\d?)日?",  # 2026-Mar-04
    )
    midnight = r"(,? |t|:)(0?0:00(:00(\.0+)?)?|12:00(:00)? ?am) ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)?$"
    text = re.sub(
        rf"^(mon|tue|wed|thu|fri|sat|sun),? |{midnight}", "", normalize_text(to_text(cell))
    )
    return parse_date(text, patterns)


def parse_boolean_cell(cell: object) -> bool | None:
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    return words.get(normalize_label(cell))


# ==== Answer schema ===============================================================================

FieldLabel = tuple[str, str]  # the name of a field, and one of its labels
ValueParser = Callable[[Json], Json]  # returns None for a value of another type


class FieldType(NamedTuple):
    """All that grading, requests, error messages and `import` know about one type of value."""

    pass_description: str
    parse: ValueParser = lambda value: value if type(value) is str else None
    matches: Callable[[Json, Json], bool] = operator.eq  # of two parsed values
    json_type: str = "string"
    placeholder: str = "string"  # in the prompt
    description: str = "a string"  # in an error message
    has_own_syntax: bool = False  # which its JSON type does not enforce
    # The notations that `import` tries on a column of cells; by default, that of `parse`.
    cell_parsers: Sequence[ValueParser] = ()


FIELD_TYPES = {
    "label": FieldType("exactly the expected label", matches=lambda a, b: a.strip() == b.strip()),
    "text": FieldType(
        "the same text but for case, spacing, omitted accents, quotes and a closing full stop",
        matches=is_same_text,
        cell_parsers=[to_text],
    ),
    "similar": FieldType(
        "nearly the same spelling and exactly the same digits",
        matches=is_similar_text,
        cell_parsers=[to_text],
    ),
    "number": FieldType(
        "exactly the same number",
        parse_number,
        json_type="number",
        placeholder="number",
        description="a number",
        cell_parsers=[partial(parse_number_cell, "."), partial(parse_number_cell, ",")],
    ),
    "date": FieldType(
        "the same day",
        parse_date,
        placeholder='"YYYY-MM-DD"',
        description="a date such as 2026-03-04",
        has_own_syntax=True,
        cell_parsers=[partial(parse_date_cell, "d", "m"), partial(parse_date_cell, "m", "d")],
    ),
    "boolean": FieldType(
        "the same truth value",
        lambda value: value if type(value) is bool else None,
        json_type="boolean",
        placeholder="true | false",
        description="true or false",
        cell_parsers=[parse_boolean_cell],
    ),
}


class Field(NamedTuple):
    """A graded part of a reply: a value, an object that has `fields`, or a list of either."""

    name: str
    type: str = "text"  # a key of FIELD_TYPES
    labels: Sequence[str] = ()
    description: str = ""
    nullable: bool = True
    is_list: bool = False
    fields: Sequence[Field] = ()
    label_descriptions: Mapping[str, str | None] = {}

    @property
    def item(self) -> Field:
        return self._replace(is_list=False, nullable=False)

    def is_valid(self, value: Json) -> bool:
        """Return whether the field can have `value` at all."""
        if self.is_list:
            return isinstance(value, list) and all(map(self.item.is_valid, value))
        if self.fields:
            if not is_object(value):
                return False
            return all(f.name in value and f.is_valid(value[f.name]) for f in self.fields)
        if is_null(value):
            return self.nullable
        if self.labels:
            return isinstance(value, str) and value.strip() in self.labels
        return FIELD_TYPES[self.type].parse(value) is not None

    def describe_values(self) -> str:
        """Return the valid values in words, for an error message."""
        if self.is_list:
            return f"a list, each item {self.item.describe_values()}"
        if self.fields:
            values = "; ".join(f"{part.name}: {part.describe_values()}" for part in self.fields)
            return f"an object with these keys, null where absent ({values})"
        if self.labels:
            return truncate(accept_choices(*self.labels).description, 300)
        return FIELD_TYPES[self.type].description

    def normalize_value(self, value: Json) -> Json:
        """Return a valid `value` as a model should write it. Of alternatives, return the first."""
        if self.is_list:
            items = list(map(self.item.normalize_value, value))
            return list(dict.fromkeys(items)) if self.labels else items  # a label applies once
        if self.fields:
            return {part.name: part.normalize_value(value[part.name]) for part in self.fields}
        value = to_list(value)[0]
        return None if is_null(value) else FIELD_TYPES[self.type].parse(value)

    def list_possible_labels(self) -> list[FieldLabel]:
        """Return every label of the field and of its parts. A boolean has two."""
        labels = ["false", "true"] if self.type == "boolean" else self.labels
        nested = [*part.list_possible_labels() for part in self.fields]
        return [(self.name, label) for label in labels] + nested

    def extract_labels(self, value: Json) -> set[FieldLabel]:
        """Return the labels and booleans in `value`, or none if it is invalid."""
        if not (self.labels or self.fields or self.type == "boolean") or not self.is_valid(value):
            return set()
        items = [item for item in to_list(value) if not is_null(item)]
        if self.fields:
            return {*part.extract_labels(item[part.name]) for part in self.fields for item in items}
        return {(self.name, to_text(item).strip()) for item in items}

    def list_alternatives(self, expected: object) -> list[Json]:
        """Return the values in `expected`, any one of which is correct."""
        return [expected] if self.is_list else to_list(expected)

    def is_correct(self, predicted: object, expected: object) -> bool:
        if not self.is_valid(predicted):
            return False
        predicted = self.normalize_value(predicted)
        alternatives = map(self.normalize_value, self.list_alternatives(expected))
        return any(self.matches(predicted, alternative) for alternative in alternatives)

    def matches(self, first: Json, second: Json) -> bool:
        """Return whether two normalized values are equivalent."""
        if self.is_list:
            is_same_length = len(first) == len(second)
            return is_same_length and next(self.find_unmatched(first, second), None) is None
        if self.fields:
            return all(part.matches(first[part.name], second[part.name]) for part in self.fields)
        if first is None or second is None:
            return first is second
        return FIELD_TYPES[self.type].matches(first, second)

    def find_unmatched(self, items: list[Json], others: list[Json]) -> Iterator[Json]:
        """Return the `items` that a maximum matching with `others` leaves (Kuhn's algorithm)."""
        matches = self.item.matches
        others = sorted(others, key=normalize_json)  # then the first free one usually matches
        partners = dict.fromkeys(range(len(others)))  # by index in `others`, free ones first

        def assign_partner(item: object, visited: set[int]) -> bool:
            """Match `item` with a free index, or with one whose partner can be reassigned."""
            for index, partner in list(partners.items()):
                if index in visited or not matches(item, others[index]):
                    continue
                visited.add(index)
                if partner is None or (partner != item and assign_partner(partner, visited)):
                    del partners[index]  # move it to the end
                    partners[index] = item
                    return True
            return False

        ordered = sorted(items, key=normalize_json)
        return (item for item in ordered if not assign_partner(item, set()))


def normalize_json(value: object) -> str:
    return normalize_for_matching(to_json(value))


class AnswerSchema(NamedTuple):
    """What an answer consists of: the keys `labels`, `fields` and `grader` in one form.

    A label task has a single field, `answer`. A task with only a grader has no field.
    """

    fields: Sequence[Field] = ()
    is_label_task: bool = False
    grader: str = ""  # "file.py:function", which replaces the comparison of fields

    @property
    def graded_fields(self) -> Sequence[Field]:
        return () if self.grader else self.fields

    @property
    def recall_labels(self) -> list[str]:
        """The name of every label that can have a minimum recall."""
        return self.name_labels(self.list_possible_labels())

    def list_possible_labels(self) -> list[FieldLabel]:
        return [*field.list_possible_labels() for field in self.fields]

    def name_labels(self, labels: Iterable[FieldLabel]) -> list[str]:
        """Return sorted names for `labels`: "label" with one plain field, else "field: label"."""
        is_plain = len(self.fields) == 1 and not self.fields[0].fields
        return sorted({label if is_plain else f"{name}: {label}" for name, label in labels})

    def find_labels(self, key: str) -> list[str]:
        """Return the labels that a `key` of label_accuracy_floor means, in any field."""
        pairs = self.list_possible_labels()
        return self.name_labels(pair for pair in pairs if pair[1] == key) or [key]

    def list_answers(self, expected: object) -> list[JsonObject]:
        """Return `expected` as objects of field values, any one of which is correct."""
        return [{"answer": expected}] if self.is_label_task else to_list(expected)

    def attach_answer(self, case: Case, expected: Json) -> Case:
        """Return `case` with `expected`, and with the labels that every correct answer has."""
        if self.is_label_task:  # alternatives count as a label of their own, with no minimum
            label = " or ".join(self.list_answer_keys(expected))
            return case._replace(expected=expected, labels=(label,) if label else ())
        labels: set[FieldLabel] = set()
        for field in self.fields:
            values = [a.get(field.name) if is_object(a) else a for a in self.list_answers(expected)]
            alternatives = [*field.list_alternatives(value) for value in values] or [None]
            labels |= set.intersection(*map(field.extract_labels, alternatives))
        return case._replace(expected=expected, labels=tuple(self.name_labels(labels)))

    def list_answer_keys(self, expected: object) -> list[str]:
        """Return a string for each answer that `expected` accepts. Equal answers get equal ones."""
        if self.is_label_task:
            labels = to_list(expected) or [expected]  # to a grader, an empty list is an answer
            return sorted({to_text(label).strip() for label in labels})
        if self.grader:
            return [to_canonical_json(expected)]
        keys: set[str] = set()
        for answer in self.list_answers(expected):
            options = []
            for field in self.fields:
                values = map(field.normalize_value, field.list_alternatives(answer[field.name]))
                options.append([sorted(map(normalize_json, to_list(value))) for value in values])
            keys.update(map(to_json, itertools.islice(itertools.product(*options), 1000)))
        return sorted(keys)

    def validate_expected(self, expected: object) -> Strings:
        """Yield an error message for each part of `expected` that no reply could match."""
        names = [field.name for field in self.fields]
        if not names:
            return
        answers = self.list_answers(expected)
        if not answers:
            yield "expected is an empty list. Add the correct answer."
        for answer in answers:
            if not is_object(answer) or answer.keys() != set(names):
                yield (
                    f"expected is {quote(answer)}; it must be an object with the keys "
                    f"{', '.join(names)} (null where absent)."
                )
                continue
            for field in self.fields:
                alternatives = field.list_alternatives(answer[field.name])
                if not alternatives or not all(map(field.is_valid, alternatives)):
                    yield (
                        f"the expected {field.name} is {quote(answer[field.name])}; "
                        f"it must be {field.describe_values()}."
                    )


# ==== Requests ====================================================================================
#
# Replies are found by a hash of the request, so a change to what existing requirements send would
# discard every reply that users have recorded. A new form of request needs a new key or value.

Request = JsonObject  # an HTTP body, without the model name


class Variant(NamedTuple):
    """The keys of requirements.json that define a request. Each variant may override them."""

    schema: AnswerSchema
    system_prompt: String
    prompt: String = "{report}"
    history: Messages = ()
    examples: Annotated[Sequence[Case], EXAMPLES] = ()
    # The reply for the label spam is: spam if false, "spam" if "label", {"answer": "spam"} if true.
    structured: Annotated[bool | str, BOOLEAN | accept_choices("label")] = False
    think: Annotated[bool | str, THINK] = False
    options: Object = {}
    context_tokens: Count = 2048
    output_tokens: Count = 256
    max_report_characters: OptionalCount = None
    min_confidence: OptionalFraction = None
    overridden_keys: Collection[str] = ()  # those that a named variant sets itself

    @property
    def reply_field(self) -> Field:
        """The whole reply: a bare label, or an object of all the fields."""
        if self.schema.is_label_task and self.structured is not True:
            return self.schema.fields[0]
        return Field("", fields=self.schema.fields, nullable=False)

    def truncate_input(self, text: str) -> str:
        limit = self.max_report_characters
        return text[:limit].rstrip() if limit and len(text) > limit else text

    def format_user_message(self, text: str) -> str:
        return self.prompt.replace("{report}", self.truncate_input(text))

    def format_reply(self, expected: object) -> str:
        """Return the reply that a model should give for `expected`."""
        if not self.schema.fields:
            return to_text(expected)
        if self.reply_field.fields:
            expected = self.schema.list_answers(expected)[0]
        value = self.reply_field.normalize_value(expected)
        return to_json(value) if self.structured else to_text(value)

    def parse_reply(self, text: str) -> JsonObject:
        """Return the field values in a reply's `text`. Raise ValueError if it has another form."""
        if self.schema.is_label_task and not self.structured:
            return {"answer": text.strip()}
        try:
            values = parse_json(text, "reply")
        except UserError:
            raise ValueError("prose or broken JSON") from None
        if self.structured == "label":
            return {"answer": values}
        if not isinstance(values, dict):
            raise ValueError("no JSON object")
        for field in self.schema.fields:
            if field.name not in values:
                raise ValueError(f"it lacks the field {field.name}")
        return values


def build_json_schema(field: Field) -> JsonObject:
    if field.is_list:
        return {"type": "array", "items": build_json_schema(field.item)}
    if field.fields:
        properties = {part.name: build_json_schema(part) for part in field.fields}
        return {"type": "object", "properties": properties, "required": list(properties)}
    schema: JsonObject = {"type": FIELD_TYPES[field.type].json_type}
    if field.labels:
        schema["enum"] = list(field.labels)
    return {"anyOf": [schema, {"type": "null"}]} if field.nullable else schema


def format_placeholder(field: Field) -> str:
    if field.is_list:
        return f"[{format_placeholder(field.item)}, ...]"
    if field.fields:
        parts = (f"{to_json(part.name)}: {format_placeholder(part)}" for part in field.fields)
        return "{" + ", ".join(parts) + "}"
    return " | ".join(map(to_json, field.labels)) or FIELD_TYPES[field.type].placeholder


def format_system_message(variant: Variant) -> str:
    """Return the system prompt, the descriptions and the schema, which Ollama does not show."""
    paragraphs = [variant.system_prompt]
    fields = [part for field in variant.schema.fields for part in (field, *field.fields)]
    lines = []
    for field in fields:
        if field.description:
            lines.append(f"{field.name}: {field.description}")
        prefix = "" if variant.schema.is_label_task else field.name + " = "
        lines += [f"{prefix}{k}: {text}" for k, text in field.label_descriptions.items() if text]
    if lines:
        paragraphs.append("\n".join(lines))
    placeholder = format_placeholder(variant.reply_field)
    if variant.structured == "label":
        paragraphs.append(f"Reply with only the label, as a JSON string: {placeholder}.")
    elif variant.structured:
        paragraphs.append(f"Reply with only a JSON object of this shape: {placeholder}.")
        if any(field.nullable and not field.is_list for field in variant.schema.fields):
            paragraphs[-1] += " Use null for a value that is not given."
    return "\n\n".join(paragraphs)


def build_chat_template(variant: Variant) -> Request:
    """Return the request of `variant`, with {report} in place of the input text."""
    turns = [("system", format_system_message(variant))]
    turns += [(message["role"], message["content"]) for message in variant.history]
    for example in variant.examples:
        turns.append(("user", variant.format_user_message(example.report)))
        turns.append(("assistant", variant.format_reply(example.expected)))
    turns.append(("user", variant.prompt))

    template: Request = {"messages": [{"role": role, "content": text} for role, text in turns]}
    if variant.structured:
        template["format"] = build_json_schema(variant.reply_field)
    budgets = {"num_ctx": variant.context_tokens, "num_predict": variant.output_tokens}
    template["options"] = dict(sorted({**variant.options, **budgets}.items()))
    template["think"] = variant.think
    if variant.min_confidence is not None:
        template["logprobs"] = True
    return template | {"stream": False, "truncate": False, "shift": False}


# ---- The two endpoints. Nothing else distinguishes a chat model from a decision model.

WARM_UP = Case("", "This text only warms up the model.")
RELOAD_OPTIONS = (
    "num_ctx",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "use_mmap",
    "num_thread",
    "draft_num_predict",
)


def compute_confidence(response: JsonObject, schema: AnswerSchema) -> float | None:
    """Return the product of the content tokens' probabilities, or None if some are missing."""
    tokens = response["logprobs"]
    content = response["message"]["content"].strip().encode(errors="replace")
    has_thinking = response["message"].get("thinking")
    spelled = b""
    logprob = 0.0
    for token in reversed(tokens):  # the content comes after any thinking
        if has_thinking and len(spelled.strip()) >= len(content):
            break
        token_bytes = bytes(token.get("bytes") or token["token"].encode())
        # Some servers send each byte of a partial character as U+FFFD.
        spelled = token_bytes.replace("\ufffd".encode(), b"?") + spelled
        logprob += token["logprob"]
    if len(spelled.strip()) < len(content) or (has_thinking and len(tokens) == 1):
        return None  # with a draft model, only the first token may be listed
    if not has_thinking and not content.isascii() and len(tokens) < response["eval_count"] - 1:
        # Of a character that spans tokens, only the last is listed. In a label, that recurs and
        # must be fixed. In extracted text it is occasional, and the reply abstains.
        return None if all(field.labels for field in schema.fields) and schema.fields else 0
    return round(math.exp(logprob), 6)


class ChatEndpoint:
    """The requests of one variant to a model that generates text, and their responses."""

    path = "/api/chat"
    capability = "completion"

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.template = build_chat_template(variant)
        self.load_request: Request = self.template | {"messages": []}
        self.load_options = tuple(map(self.template["options"].get, RELOAD_OPTIONS))

    def check_task(self, cases: Iterable[Case]) -> list[str]:
        """Return why this endpoint cannot serve the task; a chat model can serve any."""
        return []

    def build_request(self, case: Case, repeat: int, images: Sequence[str]) -> Request:
        """Return the request for `case`. `repeat` counts from 0, and is added to the seed."""
        text = self.variant.format_user_message(case.report)
        message: JsonObject = {"role": "user", "content": text}
        if images:
            message["images"] = images
        messages = [*self.template["messages"][:-1], *case.history, message]
        options = self.template["options"] | {"seed": self.variant.options["seed"] + repeat}
        return self.template | {"messages": messages, "options": options}

    def limit_output(self, request: Request, tokens: int) -> Request:
        return request | {"options": request["options"] | {"num_predict": tokens}}

    def pad_request(self, request: Request, prompt_tokens: int | None) -> Request | None:
        """Return `request` with a few words added, if `prompt_tokens` suggests truncation.

        A whole prompt then has more tokens, and a truncated one does not.
        """
        length = self.variant.context_tokens
        if self.variant.think and self.variant.structured:  # the count includes the thinking
            return None
        if prompt_tokens not in (length, length - 1, length // 2 + 2, length // 2 + 3):
            return None
        *earlier, last = request["messages"]
        longer = last | {"content": last["content"] + " and a few more words" * 2}
        return request | {"messages": [*earlier, longer]}

    def parse_response(self, response: JsonObject) -> JsonObject:
        """Return the keys of a Reply, not yet validated. Any metric may be absent in `response`."""
        message: Json = response.get("message")
        done = response.get("done") is True
        if not is_object(message) or not STRING.is_valid(message.get("content", "")):
            raise ValueError("the response holds no message")
        if not done and not message.get("content") and not message.get("thinking"):
            raise ValueError("the response ended before it began")
        keys = {
            "text": message.get("content"),
            "thinking": message.get("thinking"),
            "done": done,
            "done_reason": response.get("done_reason"),
            "prompt_tokens": response.get("prompt_eval_count"),
            "output_tokens": response.get("eval_count"),
        }
        if message.get("tool_calls"):
            keys["tool_calls"] = json.dumps(message["tool_calls"])
        with contextlib.suppress(TypeError, KeyError, AttributeError, ValueError, OverflowError):
            keys["confidence"] = compute_confidence(response, self.variant.schema)
        if AMOUNT.is_valid(response.get("total_duration")):
            keys["server_ms"] = round(response["total_duration"] / 10**6, 1)
        return keys


class DecisionEndpoint:
    """The requests of one variant to a model that scores options, and their responses.

    A response becomes the structured reply that a chat model would give, and is graded as one.
    """

    path = "/v1/systemone"
    capability = "decision"
    load_options = ()

    def __init__(self, variant: Variant) -> None:
        structured = "label" if variant.schema.is_label_task else True
        self.has_same_reply_format = variant.structured == structured
        # It cannot think, and the server sets its context length.
        self.variant = variant._replace(structured=structured, think=False, context_tokens=0)
        questions = {**self.build_questions(field) for field in variant.schema.fields}
        # Sorted, as are the options, since the hash of a request ignores the order of keys.
        self.template: Request = {"state": "{report}", "questions": dict(sorted(questions.items()))}
        self.load_request = self.build_request(WARM_UP, 0, ())

    def check_task(self, cases: Iterable[Case]) -> list[str]:
        """Return why this endpoint cannot serve the task that has these `cases`."""
        schema = self.variant.schema
        reasons = [
            f"a decision model gives only labels and booleans, so not the field {field.name}"
            for field in schema.fields
            if not field.labels and (field.type != "boolean" or field.is_list)
        ]
        if schema.grader and not (schema.fields and self.has_same_reply_format):
            reasons.append("a decision model cannot give the reply format that the grader expects")
        if any(case.history for case in cases):
            reasons.append("a decision model cannot read the history of a case")
        return reasons

    def build_questions(self, field: Field) -> JsonObject:
        """Return, by name, a choice for labels, and a yes-or-no question for each other value."""
        instructions = self.variant.system_prompt
        if not self.variant.schema.is_label_task or not instructions.strip():
            instructions += "\n\n" + ": ".join(filter(None, [field.name, field.description]))
        instructions = instructions.strip()
        criteria = {label: field.label_descriptions.get(label) for label in field.labels}
        if field.is_list:
            return {
                f"{field.name}: {label}": {
                    "type": "noul",
                    "instructions": f"{instructions}\n\nDoes this label apply? "
                    + ": ".join(filter(None, [label, description])),
                }
                for label, description in criteria.items()
            }
        question: JsonObject = {
            "type": "choice" if criteria else "noul",
            "instructions": instructions,
        }
        if criteria:
            if field.nullable:
                criteria["null " if "null" in criteria else "null"] = "none of the others is given"
            question["criteria"] = dict(sorted(criteria.items()))
        return {field.name: question}

    def build_request(self, case: Case, repeat: int, images: Sequence[str]) -> Request:
        request = self.template | {"state": self.variant.truncate_input(case.report)}
        return request | {"images": images} if images else request

    def limit_output(self, request: Request, tokens: int) -> Request:
        return request

    def pad_request(self, request: Request, prompt_tokens: int | None) -> None:
        return None  # this endpoint refuses a long prompt, and never truncates it

    def parse_response(self, response: JsonObject) -> JsonObject:
        """Return the keys of a Reply. Its confidence is the product of the chosen probabilities."""
        choices = {}
        confidence = 1
        try:
            for name, question in self.template["questions"].items():
                answer = response["answers"][name]
                if question["type"] == "choice":
                    choices[name] = answer["choice"]
                    confidence *= answer["probabilities"][answer["choice"]]
                else:
                    choices[name] = answer["noul"] > 0.5
                    confidence *= max(answer["noul"], 1 - answer["noul"])
        except KeyError, TypeError:
            raise ValueError(f"the response has no answer to the question {name}") from None
        values: JsonObject = {}
        for field in self.variant.schema.fields:
            if field.is_list:
                values[field.name] = [k for k in field.labels if choices[f"{field.name}: {k}"]]
            elif choices[field.name] in (*field.labels, True, False):
                values[field.name] = choices[field.name]
            else:
                values[field.name] = None
        reply = values["answer"] if self.variant.schema.is_label_task else values
        return {"text": to_json(reply), "confidence": round(confidence, 6)}


Endpoint = ChatEndpoint | DecisionEndpoint


def hash_reply(digest: str, runtime: Runtime, request_hash: str) -> str:
    """Return the cache key of a reply: a hash of artifact, Ollama version, machine and request."""
    return hash_json([digest, runtime.ollama, runtime.machine, request_hash])


def hash_input(case: Case) -> str:
    """Return a hash of what a model is given of `case`, whatever its id and expected answer."""
    text = unicodedata.normalize("NFC", case.report.strip())
    return hash_json([text, case.history, case.image_hashes])


# ==== Grading =====================================================================================


class Status(enum.StrEnum):
    """The status of a case, from best to worst. All but PENDING are resolved."""

    PASS = "pass"  # the answer is correct
    INCOMPLETE = "incomplete"  # the model gave nothing to grade
    FAIL = "fail"  # the answer is incorrect or invalid
    PENDING = "open"  # no evidence: never requested, out of date, or perhaps the machine's fault


class Reason(enum.StrEnum):
    """Why a case has its status. The values appear in the CSV output."""

    CORRECT = "right"
    INCORRECT = "wrong answer"
    MISSPELLED = "right but for letter case or punctuation"
    INVALID_VALUE = "not an allowed answer"
    INVALID_JSON = "not the JSON asked for"
    SCHEMA_IGNORED = "the schema was not enforced"
    ABORTED = "broken off, as on an endless repeat"
    OUTPUT_LIMIT = "cut off at the output limit"
    WHITESPACE_LOOP = "whitespace up to the output limit"
    THINKING_LIMIT = "thinking used up output_tokens"
    ONLY_THINKING = "the answer is in thinking, and the reply is empty"
    EMPTY = "empty reply"
    TOOL_CALL = "a tool call, not an answer"
    TIMED_OUT = "stalled"
    PROMPT_TOO_LONG = "the prompt does not fit"
    TOO_MANY_OPTIONS = "more options or questions than the model supports"
    REQUEST_FAILED = "the request failed"
    NOT_RECORDED = "not yet recorded with this request, pin and runtime"
    NOT_GRADED = "not yet graded by this grader"
    NO_CONFIDENCE = "Ollama gave no logprobs, so min_confidence cannot be judged"


class StoredReply(NamedTuple):
    reply: Reply
    run_index: int  # of its ModelRun in the run log
    is_repeated_failure: bool  # an earlier `record` had the same failure on this request


class Mismatch(NamedTuple):
    field: Field
    predicted: Json
    expected: Json


class CaseResult(NamedTuple):
    """The result of one configuration on one case."""

    status: Status
    reason: Reason
    detail: str = ""
    mismatches: Sequence[Mismatch] = ()
    predicted_labels: Collection[str] = ()  # of a fail, which may still have some labels correct
    latency_us: int = 0  # microseconds
    stored: StoredReply | None = None
    confidence: float | None = 0  # 0 with nothing to grade; None if Ollama gave no logprobs
    abstained: bool = False
    case: Case = Case("")

    @property
    def is_correct(self) -> bool:
        return self.status is Status.PASS and not self.abstained

    @property
    def is_resolved(self) -> bool:
        return self.status is not Status.PENDING

    @property
    def is_answered(self) -> bool:
        return self.is_resolved and not self.abstained

    def has_label(self, label: str) -> bool:
        """Return whether the reply has `label`, one of the case's labels or ALL_CASES."""
        return self.status is Status.PASS or label in self.predicted_labels


MAX_TRAILING_WHITESPACE = 8
MODEL_ERRORS = {
    "exceeds the (context length|available context size|model's maximum context length)"
    r"|longer than the context|must not exceed \d+ [KM]iB": Reason.PROMPT_TOO_LONG,
    r"too many options|must contain \d+–\d+ |supports at most \d+ cand": Reason.TOO_MANY_OPTIONS,
    "token repeat limit reached": Reason.ABORTED,
}


def classify_model_error(failure: str) -> Reason | None:
    """Return the reason for the error text `failure`, or None if the server may be at fault."""
    for pattern, reason in MODEL_ERRORS.items():
        if re.search(pattern, failure):
            return reason
    return None


def grade_failed_request(stored: StoredReply, timeout_ms: float) -> CaseResult | None:
    """Return the result of a request that failed or timed out, or None if it succeeded.

    What the model caused is resolved at once. What the server may have caused stays pending.
    """
    reply = stored.reply
    if reply.stalled_at_ms is not None:
        is_confirmed = reply.responsive or stored.is_repeated_failure
        if is_confirmed and reply.stalled_at_ms >= timeout_ms:
            return CaseResult(Status.INCOMPLETE, Reason.TIMED_OUT)
        return CaseResult(Status.PENDING, Reason.TIMED_OUT)
    if not reply.failure:
        if reply.ms > timeout_ms:  # the timeout was lowered after the recording
            return CaseResult(Status.INCOMPLETE, Reason.TIMED_OUT)
        return None
    if reason := classify_model_error(reply.failure):
        detail = reply.failure if reason is Reason.TOO_MANY_OPTIONS else ""  # it names the limit
        return CaseResult(Status.INCOMPLETE, reason, detail)
    is_confirmed = reply.responsive and stored.is_repeated_failure
    status = Status.INCOMPLETE if is_confirmed else Status.PENDING
    return CaseResult(status, Reason.REQUEST_FAILED, reply.failure)


def classify_incomplete(variant: Variant, reply: Reply) -> Reason | None:
    """Return why `reply` has nothing to grade, or None if it has an answer."""
    prompt_tokens = reply.prompt_tokens or 0
    if prompt_tokens > variant.context_tokens:
        return Reason.PROMPT_TOO_LONG
    if reply.padded_prompt_tokens is not None and reply.padded_prompt_tokens <= prompt_tokens:
        return Reason.PROMPT_TOO_LONG  # a longer prompt had no more tokens, so both were truncated
    if reply.done_reason == "length":
        if reply.text.removeprefix(reply.text.rstrip())[MAX_TRAILING_WHITESPACE:]:
            return Reason.WHITESPACE_LOOP
        if prompt_tokens + variant.output_tokens > variant.context_tokens:
            return Reason.PROMPT_TOO_LONG
        return Reason.THINKING_LIMIT if reply.thinking else Reason.OUTPUT_LIMIT
    if not reply.done or reply.done_reason not in ("stop", ""):
        return Reason.ABORTED
    if reply.tool_calls:
        return Reason.TOOL_CALL
    if reply.text.strip():
        return None
    return Reason.ONLY_THINKING if reply.thinking.strip() else Reason.EMPTY


def grade_answer(variant: Variant, text: str, expected: object) -> CaseResult:
    """Return the result of comparing the reply `text` with `expected`, field by field."""
    try:
        values = variant.parse_reply(text)
    except ValueError as error:
        reason = Reason.SCHEMA_IGNORED if variant.structured else Reason.INVALID_JSON
        return CaseResult(Status.FAIL, reason, str(error))

    def find_mismatches(answer: JsonObject) -> list[Mismatch]:
        return [
            Mismatch(field, values[field.name], answer[field.name])
            for field in variant.schema.fields
            if not field.is_correct(values[field.name], answer[field.name])
        ]

    if mismatches := min(map(find_mismatches, variant.schema.list_answers(expected)), key=len):
        pairs = [*field.extract_labels(values[field.name]) for field in variant.schema.fields]
        reason = classify_failure(variant, mismatches)
        return CaseResult(Status.FAIL, reason, "", mismatches, variant.schema.name_labels(pairs))
    return CaseResult(Status.PASS, Reason.CORRECT)


def classify_failure(variant: Variant, mismatches: Sequence[Mismatch]) -> Reason:
    """Return the reason for `mismatches`. It selects a hint, and never changes the status."""
    invalid = [m for m in mismatches if not m.field.is_valid(m.predicted)]
    if not invalid:
        return Reason.INCORRECT
    for field, _, _ in invalid if variant.structured else ():
        if not any(FIELD_TYPES[part.type].has_own_syntax for part in field.fields or [field]):
            return Reason.SCHEMA_IGNORED
    _, predicted, expected = invalid[0]
    spellings = map(strip_non_alphanumeric, to_list(expected))
    if variant.schema.is_label_task and strip_non_alphanumeric(predicted) in spellings:
        return Reason.MISSPELLED
    return Reason.INVALID_VALUE


GRADER_RESULTS = {
    True: CaseResult(Status.PASS, Reason.CORRECT),
    False: CaseResult(Status.FAIL, Reason.INCORRECT),
    None: CaseResult(Status.PENDING, Reason.NOT_GRADED),
}


def combine_repeats(repeats: Sequence[CaseResult], timeout_us: int) -> CaseResult:
    """Return the worst of `repeats`, with the confidence and latency of the first.

    Later repeats hit the prompt cache, so their latency counts only on an error or a timeout.
    """
    first, *later = repeats
    if not later:
        return first
    worst = max(repeats, key=lambda repeat: list(Status).index(repeat.status))
    has_timeout = any(repeat.latency_us == timeout_us for repeat in later)
    latency_us = timeout_us if has_timeout else first.latency_us
    labels = [label for label in first.case.labels if all(r.has_label(label) for r in repeats)]
    return worst._replace(
        predicted_labels=labels, latency_us=latency_us, confidence=first.confidence
    )


def apply_threshold(result: CaseResult, min_confidence: float | None) -> CaseResult:
    """Return `result`, marked as abstained if its confidence is below `min_confidence`."""
    if not min_confidence or not result.is_resolved:
        return result
    if result.confidence is None:
        return result._replace(status=Status.PENDING, reason=Reason.NO_CONFIDENCE)
    return result._replace(abstained=result.confidence < min_confidence)


# ==== Artifact checks =============================================================================

# How each text opens: "Apache License, Version 2.0"; "MIT License" or "Permission is hereby
# granted, free of charge, to any person". A copyright line may come first.
KNOWN_LICENSES = {
    "Apache-2.0": r"(?i)\A(copyright.*\s+)?(licensed under the )?"
    r"apache license,?\s+(version )?2\.0",
    "MIT": r"(?im)\A((.*\n)?copyright.*\s+)?(the )?mit license( \(mit\))?\s*$"
    r"|\Acopyright.*\s+permission is hereby granted,\s+free of charge,\s+to any person",
}
RESTRICTION = (
    r"(?im)^.*(research (use |purposes )?only|non-?commercial\b(?! distribution)"
    r"|(no|not for) commercial use|commercial use is (not|prohibited)).*"
)
STANDARD_HEADING = r"(?i).*(license agreement|terms of use|use policy)\W*?(\n|$)"


def normalize_license_name(text: str) -> str:
    """Return the words of `text` between spaces: the same for "llama3.2" and "LLAMA 3.2"."""
    return " {} ".format(" ".join(re.findall(r"[a-z]+|\d+(?:\.\d+)*", text.lower())))


def identify_license(text: str, names: Iterable[str]) -> str:
    """Return the licence that `text` opens with: a known one, one of `names`, or its own words."""
    if restriction := re.search(RESTRICTION, text):
        return restriction[0].strip()
    for name, pattern in KNOWN_LICENSES.items():
        if re.search(pattern, text):
            return name
    heading = text.partition("\n")[0].strip()
    for name in filter(strip_non_alphanumeric, names):
        is_known = strip_non_alphanumeric(name) in map(strip_non_alphanumeric, KNOWN_LICENSES)
        if normalize_license_name(name) in normalize_license_name(heading) and not is_known:
            return name  # as "gemma" in "Gemma Terms of Use"
    return heading


def check_license(allowed: Sequence[str], candidate: Candidate, artifact: Artifact) -> Strings:
    """Yield a reason to exclude, unless every stated licence is `allowed` and they are consistent.

    A model may have several licence texts. Its card and its metadata must each name one of them.
    """
    claims = {"card": candidate.card_license}
    texts = {}
    if not (candidate.card_license and candidate.license_reviewed):
        claims["artifact's metadata"] = artifact.license
        names = [*claims.values(), *allowed]
        for number, text in enumerate([artifact.license_text, *artifact.further_terms], 1):
            # A fine-tune's own terms may mention the model that it was made from.
            is_standard = number == 1 or re.match(STANDARD_HEADING, text)
            name = identify_license(text, names if is_standard else ())
            texts[f"licence text, part {number},"] = name
    stated = {source: name for source, name in (claims | texts).items() if name}
    distinct = set(map(strip_non_alphanumeric, stated.values()))
    layers = set(map(strip_non_alphanumeric, filter(None, texts.values())))
    are_allowed = distinct.issubset(map(strip_non_alphanumeric, allowed))
    if not distinct:
        yield f"no licence is stated (read its card, then pin {candidate.tag} --card-license ID)"
    elif len(distinct) > 1 and not (are_allowed and distinct == layers):
        sources = " and ".join(f"the {source} says {quote(stated[source])}" for source in stated)
        yield f'{sources} (read the licence; with "license_reviewed": true, card_license decides)'
    elif not are_allowed:
        yield f"its licence, {quote(min(stated.values()))}, is not allowed"


def check_thinking_level(variant: Variant, artifact: Artifact) -> Strings:
    """Yield a reason to exclude `artifact` if Ollama would refuse or replace the `think` level."""
    levels = artifact.thinking_levels or ("low", "medium", "high", "max")
    if isinstance(variant.think, str) and variant.think not in levels:
        yield f"think is {quote(variant.think)}, and its levels are {join_words(levels)}"


def check_context_length(variant: Variant, artifact: Artifact) -> Strings:
    """Yield a reason to exclude `artifact` if it cannot hold the `context_tokens` of `variant`."""
    if (artifact.context_tokens or 0) < variant.context_tokens:
        length = artifact.context_tokens or "unknown"
        yield f"its context length is {length}, and context_tokens is {variant.context_tokens}"


# ==== Selection rule ==============================================================================
#
# The rule is written for complete development results, and never reads a held-out result. While
# cases are pending, it is applied to the bounds on what the complete results could be.

# ---- Metrics

ALL_CASES = ""  # the key of the overall count, in a Counter by label


class Metrics(NamedTuple):
    """All that the rule knows about one configuration."""

    configuration: Configuration
    correct: Counter[str]  # by label, and under ALL_CASES
    answered: Counter[str]
    coverage: Proportion
    median_ms: Fraction = Fraction(0)
    p90_ms: Fraction = Fraction(0)
    memory_mb: Fraction | float = 0
    download_bytes: int = 0

    @property
    def accuracy(self) -> Proportion:
        return Proportion(self.correct[ALL_CASES], self.answered[ALL_CASES])

    def compute_recall(self, labels: Collection[str]) -> Proportion:
        """Return the recall of `labels` taken together, on the answered cases."""
        correct = sum(self.correct[label] for label in labels)
        return Proportion(correct, sum(self.answered[label] for label in labels))


class Bound(enum.Enum):
    """What to assume about the pending cases."""

    OBSERVED = "they are left out"
    OPTIMISTIC = "each is correct, confident and instant"
    # Each constraint gets its own worst case. No case is both incorrect and an abstention, but the
    # bound is exact: one violation makes a configuration ineligible, and its rank is the same.
    PESSIMISTIC = "each times out, is incorrect for accuracy, and abstains for coverage"


class MetricsAccumulator:
    """Adds up the results of one configuration. Every Metrics of a model comes from here."""

    def __init__(
        self,
        configuration: Configuration,
        cases: Iterable[Case],
        download_bytes: int,
        timeout_us: int,
        can_abstain: bool,
    ) -> None:
        self.configuration = configuration
        self.download_bytes = download_bytes
        self.timeout_us = timeout_us
        self.can_abstain = can_abstain
        self.pending = count_labels(cases)
        self.correct: Counter[str] = Counter()
        self.answered: Counter[str] = Counter()
        self.latencies_us: list[int] = []  # of the resolved cases, sorted
        self.memory_bytes: int | None = None
        self.memory_pending = False

    def add_result(self, result: CaseResult) -> None:
        if not result.is_resolved:
            return
        bisect.insort(self.latencies_us, result.latency_us)
        for label in (ALL_CASES, *result.case.labels):
            self.pending[label] -= 1
            self.answered[label] += result.is_answered
            self.correct[label] += result.is_answered and result.has_label(label)

    def add_run(self, run: ModelRun) -> None:
        """Keep the largest memory reading, and at least the download size: Ollama omits parts."""
        if run.memory_bytes:
            self.memory_bytes = max(self.memory_bytes or 0, run.memory_bytes, self.download_bytes)
        self.memory_pending = run.memory_pending

    def compute_metrics(self, bound: Bound) -> Metrics:
        pending = Counter() if bound is Bound.OBSERVED else self.pending
        case_count = len(self.latencies_us) + pending[ALL_CASES]
        answered = self.answered + pending
        correct = self.correct.copy()
        covered_count = answered[ALL_CASES]
        instant_count = 0
        memory_mb: Fraction | float = Fraction(self.memory_bytes or self.download_bytes) / MB
        if bound is Bound.OPTIMISTIC:
            correct += pending
            instant_count = pending[ALL_CASES]
        elif bound is Bound.PESSIMISTIC:
            if self.can_abstain:
                covered_count = self.answered[ALL_CASES]
            if pending[ALL_CASES] or self.memory_pending or not self.memory_bytes:
                memory_mb = math.inf  # until it is read after the last case

        def get_latency_us(rank: int) -> int:
            """Return item `rank` of the sorted latencies of all cases, pending ones included."""
            index = rank - instant_count
            if index < 0:
                return 0
            return self.latencies_us[index] if index < len(self.latencies_us) else self.timeout_us

        middle_two_us = get_latency_us((case_count - 1) // 2) + get_latency_us(case_count // 2)
        return Metrics(
            self.configuration,
            correct,
            answered,
            coverage=Proportion(covered_count, case_count),
            median_ms=Fraction(middle_two_us, 2000),
            p90_ms=Fraction(get_latency_us(case_count * 9 // 10), 1000),
            memory_mb=memory_mb,
            download_bytes=self.download_bytes,
        )


def count_labels(cases: Iterable[Case]) -> Counter[str]:
    """Return the number of `cases` for each label, and under ALL_CASES."""
    return Counter(label for case in cases for label in (ALL_CASES, *case.labels))


# ---- Constraints


class Violation(enum.StrEnum):
    """The verdict on a configuration that violates a constraint."""

    ACCURACY = "accuracy too low"
    RECALL = "recall too low"
    COVERAGE = "coverage too low"
    LATENCY = "too slow"
    MEMORY = "too much memory"


class Constraint(NamedTuple):
    """A minimum for a Proportion, or a maximum for a latency or for memory.

    `measure` must be monotonic: an incorrect or slower reply never improves it.
    """

    check: str  # its name in decision.json; the recall constraints share one
    violation: Violation
    description: str
    measure: Callable[[Metrics], Any]  # a Proportion for a minimum, a number for a maximum
    threshold: Fraction = Fraction(0)
    name: str = ""  # of a minimum: "accuracy", "answered" or a label
    uses_interval: bool = False  # the lower bound of the Wilson interval must reach the threshold

    @property
    def is_maximum(self) -> bool:
        return self.violation in (Violation.LATENCY, Violation.MEMORY)

    def count_required(self, total: int) -> int:
        """Return the hits in `total` cases that meet this minimum. Zero hits never do."""
        if self.uses_interval:
            return count_hits_for_lower_bound(self.threshold, total)
        return max(math.ceil(self.threshold * total), 1)

    def is_met(self, metrics: Metrics) -> bool:
        value = self.measure(metrics)
        if self.is_maximum:
            return bool(value <= self.threshold)
        return bool(value.hits >= self.count_required(value.total))

    def format_counts(self, metrics: Metrics) -> str:
        value = self.measure(metrics)
        return f"{value}, needs {self.count_required(value.total)}"


# By key of requirements.json, whose value becomes the threshold.
# A new limit on latency or memory needs only an entry here.
LIMITS = {
    "median_reply_ms_limit": Constraint(
        "median reply ms", Violation.LATENCY, "median latency within {} ms", lambda m: m.median_ms
    ),
    "memory_mb_limit": Constraint(
        "memory mb", Violation.MEMORY, "memory within {} MB", lambda m: m.memory_mb
    ),
}
TIE_BREAKS: dict[str, Callable[[Metrics], Fraction | float]] = {
    "smaller download": lambda m: m.download_bytes,
    "faster": lambda m: m.median_ms,
    "more accurate": lambda m: -m.accuracy.hits,
    "less memory": lambda m: m.memory_mb,
}
COMMON_LABEL_CASES = 10  # a label with fewer development cases is rare
MIN_TESTED_CASES = 4  # with fewer, neither a rare label nor all of them together are tested


class Criteria(NamedTuple):
    """The keys of requirements.json that define the rule."""

    capability: Annotated[str | list[str], accept_pattern("a name", r"\S+") | NAMES] = ""
    licenses: Annotated[Sequence[str], NAMES] = ()
    development_passes_required: Annotated[int | str, COUNT | PERCENTAGE] = 0
    accuracy_target: Annotated[float | None, TARGET] = None
    label_accuracy_floor: Annotated[float | dict[str, float], RECALLS] = 0  # minimum recall
    answered_share_floor: Annotated[float, FRACTION] = 0  # minimum coverage
    tie_break: Annotated[str, accept_choices(*TIE_BREAKS)] = "smaller download"
    samples: Annotated[int, REPEATS] = 1  # repeats of each case
    reply_ceiling_ms: Annotated[float, LIMIT] = 60_000  # the timeout
    limits: Mapping[str, float] = {}  # by key of LIMITS

    @property
    def timeout_us(self) -> int:
        return round(self.reply_ceiling_ms * 1000)


class Requirements(NamedTuple):
    """requirements.json."""

    application: str
    base: Variant  # the request before any variant's overrides
    variants: dict[str, Variant]  # in file order; without variants, `base` under the name ""
    schema: AnswerSchema
    criteria: Criteria


def build_accuracy_constraint(criteria: Criteria, case_count: int) -> Constraint:
    required = criteria.development_passes_required
    if criteria.accuracy_target:
        threshold = to_fraction(criteria.accuracy_target)
    elif isinstance(required, str):
        threshold = Fraction(required.removesuffix("%")) / 100
    else:
        threshold = Fraction(required, case_count)
    constraint = Constraint(
        "development passes",
        Violation.ACCURACY,
        f"accuracy {format_fraction(round(threshold, 4))}",
        lambda m: m.accuracy,
        threshold,
        "accuracy",
        uses_interval=bool(criteria.accuracy_target),
    )
    description = constraint.description
    if constraint.uses_interval:
        description += " with 95% confidence"
    required_count = constraint.count_required(case_count)
    if not criteria.answered_share_floor and required_count <= case_count:
        description += f" ({required_count} of {case_count} development cases)"
    return constraint._replace(description=description)


def build_recall_constraint(minimum: float, labels: list[str], subject: str) -> Constraint:
    """Return the constraint on `labels` together. A `minimum` of 0 requires one correct case."""
    requirement = f"recall {format_fraction(minimum)}" if minimum else "one correct case"
    return Constraint(
        "label accuracy floor",
        Violation.RECALL,
        f"{requirement} for {subject}",
        lambda m: m.compute_recall(labels),
        to_fraction(minimum),
        " + ".join(labels),
    )


def build_recall_constraints(
    requirements: Requirements, case_counts: Counter[str]
) -> Iterator[Constraint]:
    """Yield the constraints of label_accuracy_floor, given the `case_counts` by label."""
    minimum = requirements.criteria.label_accuracy_floor
    if isinstance(minimum, dict):
        for key in filter(minimum.get, sorted(minimum)):
            for label in requirements.schema.find_labels(key):
                yield build_recall_constraint(minimum[key], [label], label)
        return
    labels = requirements.schema.recall_labels if minimum else []
    rare = [label for label in labels if case_counts[label] < COMMON_LABEL_CASES]
    subject = f"each label with {COMMON_LABEL_CASES} development cases or more"
    for label in labels:
        if label not in rare:
            yield build_recall_constraint(minimum, [label], subject if rare else "each label")
    if sum(case_counts[label] for label in rare) >= MIN_TESTED_CASES:
        subject = f"the rare labels together ({truncate(', '.join(rare), 300)})"
        yield build_recall_constraint(minimum, rare, subject if rare[1:] else rare[0])
    subject = f"each rare label with {MIN_TESTED_CASES} cases or more"
    for label in rare:
        if case_counts[label] >= MIN_TESTED_CASES and rare[1:]:
            yield build_recall_constraint(0, [label], subject)


# ---- The choice


class Rule:
    """The constraints of `requirements`, and the choice among the Metrics that meet them."""

    def __init__(self, requirements: Requirements, development: Sequence[Case]) -> None:
        criteria = self.criteria = requirements.criteria
        self.variant_names = list(requirements.variants)
        self.case_counts = count_labels(development)
        self.case_count = len(development)
        self.accuracy = build_accuracy_constraint(criteria, self.case_count)
        self.coverage = Constraint(
            "answered share",
            Violation.COVERAGE,
            f"all on answered cases; coverage {format_fraction(criteria.answered_share_floor)}",
            lambda m: m.coverage,
            to_fraction(criteria.answered_share_floor),
            "answered",
        )
        self.minimums = [self.accuracy, *build_recall_constraints(requirements, self.case_counts)]
        if self.coverage.threshold:
            self.minimums.append(self.coverage)
        self.constraints = self.minimums.copy()
        for key, limit in LIMITS.items():
            if value := criteria.limits.get(key):
                limit = limit._replace(description=limit.description.format(value))
                self.constraints.append(limit._replace(threshold=to_fraction(value)))
        violations = {constraint.violation for constraint in self.constraints}
        self.uses_latency = Violation.LATENCY in violations or criteria.tie_break == "faster"
        self.uses_memory = Violation.MEMORY in violations or criteria.tie_break == "less memory"

    def find_violated(self, metrics: Metrics) -> list[Constraint]:
        return [constraint for constraint in self.constraints if not constraint.is_met(metrics)]

    def compute_rank(self, metrics: Metrics) -> tuple[object, ...]:
        """Return a sort key: the tie-break, then more correct, download size, tag and variant."""
        return (
            TIE_BREAKS[self.criteria.tie_break](metrics),
            -metrics.accuracy.hits,
            metrics.download_bytes,
            metrics.configuration.tag,
            self.variant_names.index(metrics.configuration.variant),
        )

    def choose(self, rivals: Iterable[Metrics | None]) -> Metrics | None:
        """Return the first by rank of the `rivals` that meet every constraint, or None."""
        eligible = [metrics for metrics in rivals if metrics and not self.find_violated(metrics)]
        return min(eligible, key=self.compute_rank, default=None)

    def choose_pessimistic(self, accumulators: Iterable[MetricsAccumulator]) -> Metrics | None:
        """Return the choice if every pending case goes as badly as it can."""
        return self.choose(each.compute_metrics(Bound.PESSIMISTIC) for each in accumulators)

    def can_win(self, accumulator: MetricsAccumulator, to_beat: Metrics | None) -> bool:
        """Return whether the optimistic bound beats `to_beat`, from `choose_pessimistic`."""
        optimistic = accumulator.compute_metrics(Bound.OPTIMISTIC)
        # Of equal ranks the first is chosen, so a tie with its own pessimistic bound is a win.
        return self.choose([optimistic, to_beat]) is optimistic

    def list_possible_choices(
        self, accumulators: Collection[MetricsAccumulator]
    ) -> list[Configuration | None]:
        """Return every choice that the pending cases could lead to. None is "none qualifies"."""
        to_beat = self.choose_pessimistic(accumulators)
        choices = [each.configuration for each in accumulators if self.can_win(each, to_beat)]
        return [*choices] if to_beat else [*choices, None]


# ---- The majority-class baseline


def group_by_answer(schema: AnswerSchema, cases: Iterable[Case]) -> list[list[Case]]:
    """Return, for each answer, the `cases` that a model which always gave it would pass."""
    groups = defaultdict(list)
    for case in cases:
        for key in schema.list_answer_keys(case.expected):
            groups[key].append(case)
    return list(groups.values())


def count_constant_passes(requirements: Requirements, development: Sequence[Case]) -> int:
    """Return the most cases that a constant answer passes while it meets the rule, or 0."""
    rule = Rule(requirements, development)
    groups = group_by_answer(requirements.schema, development)
    is_classification = len(requirements.schema.fields) == 1 and requirements.schema.recall_labels
    if len(groups) == 1 and not is_classification:  # the one answer may be a grader's placeholder
        return 0
    for group in sorted(groups, key=len, reverse=True):
        correct = Counter({label: rule.case_counts[label] for label in count_labels(group)})
        correct[ALL_CASES] = len(group)
        metrics = Metrics(Configuration("", ""), correct, rule.case_counts, Proportion(1, 1))
        if not rule.find_violated(metrics):
            return len(group)
    return 0


# ==== Compatibility ===============================================================================
#
# Everything that exists only to read what an earlier release stored.

READABLE_FORMATS = (1, 2)  # format 1 lacks two kinds and the hashes of "again", and reads as it is


def is_ignored_failure(reply: Reply, earlier: StoredReply | None) -> bool:
    """Return whether `reply` is a server error that must not replace a successful `earlier` one.

    Only format 1 has these, since its `--again` did not invalidate replies first.
    """
    is_server_error = reply.failure and reply.stalled_at_ms is None
    return bool(is_server_error and earlier and not earlier.reply.failure)


def alias_unnamed_mac(runtime: Runtime, history: Iterable[Runtime]) -> Runtime:
    """Before 0.3.0, a Mac's chip had no name. Its replies count for the first chip that records."""
    chip = runtime.machine.get("processor", "")
    unnamed = [{**runtime.machine, "processor": name} for name in ("arm", "i386") if name != chip]
    earlier = [stored for stored in history if stored.machine in unnamed]
    if earlier and earlier[-1].chip in ("", chip):
        return runtime._replace(machine=earlier[-1].machine, chip=chip)
    return runtime


def has_unnamed_joins(stored_import: JsonObject, cases: Iterable[Case]) -> bool:
    """Before 0.3.0, `import` joined text columns without their names, and stored no `seen`."""
    return "seen" not in stored_import and any("\n\n" in case.report for case in cases)


def find_rows_by_id(
    rows: Mapping[int, Case], cases: Iterable[Case], unchanged: Collection[int]
) -> list[int]:
    """Before 0.3.0, only its id shows that one of `rows` became a case and was then edited.

    The ids are trusted if most of the rows that they match are `unchanged` cases.
    """
    ids = {case.id for case in cases}
    matched = [number for number, row in rows.items() if (row.id or hash_input(row)[:8]) in ids]
    return matched if is_majority(number in unchanged for number in matched) else []


# ==== Input parsing ===============================================================================

# ---- Validation


@cache
def get_validators(kind: Any) -> dict[str, Validator]:
    """Return the JSON keys that the NamedTuple `kind` declares, each with its validator."""
    hints = kind.__annotations__.items()
    return {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}


def serialize_object(value: Any) -> JsonObject:
    """Return the JSON keys of the NamedTuple `value`, without those that have their default."""
    pairs = [(name, getattr(value, name)) for name in get_validators(value.__class__)]
    return dict(pair for pair in pairs if pair not in value._field_defaults.items())


def suggest_name(name: str, known: Collection[str]) -> str:
    """Return a hint that names the closest of `known`, or all of them."""
    if close := difflib.get_close_matches(name, list(known), n=1):
        return f"Did you mean {quote(close[0])}?"
    return f"Choose from: {', '.join(known)}." if known else ""


def describe_invalid(name: str, value: object, validator: Validator) -> str:
    """Return the error message for the key `name`. Of a list of objects, quote one entry."""
    actual = f"{name} is {quote(value)}"
    if validator in (MESSAGES, EXAMPLES) and isinstance(value, list):
        for number, entry in enumerate(value, 1):
            if not validator.is_valid([entry]):
                actual = f"entry {number} of {name} is {quote(entry, 100)}"
                break
    return f"{actual}; {name} must be {validator.description}."


class ValidationErrors:
    """Collects error messages, so that the user gets all of them at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, location: object, *messages: str) -> None:
        self.messages += [f"{location}: {message}" for message in messages]

    def read_keys(
        self, location: str, data: JsonObject, validators: Mapping[str, Validator]
    ) -> JsonObject:
        """Return the valid keys of `data`. Ignore nulls, and keys that have no validator."""
        valid = {}
        for name, value in data.items():
            if name not in validators or value is None:
                continue
            if validators[name].is_valid(value):
                valid[name] = value
            else:
                self.add(location, describe_invalid(name, value, validators[name]))
        return valid

    def read_strictly(
        self, location: str, data: Mapping[str, Json], validators: Mapping[str, Validator]
    ) -> JsonObject:
        """Return the valid keys of `data`. A key that has no validator is an error."""
        for name in data:
            if name not in validators:
                self.add(location, f"unknown key {quote(name)}. {suggest_name(name, validators)}")
        return self.read_keys(location, dict(data), validators)

    def read_object[T](self, location: str, data: JsonObject, kind: type[T], **extra: object) -> T:
        """Return `data` as a `kind`. An invalid key gets its default, or "" if it has none."""
        validators = get_validators(kind)  # type: ignore[arg-type]
        values = {}
        for name, validator in validators.items():
            if name in vars(kind)["_field_defaults"]:
                break  # the required keys come first
            values[name] = ""
            if data.get(name) is None:
                self.add(location, f"{name} is missing; it must be {validator.description}.")
        return kind(**values | self.read_keys(location, data, validators) | extra)

    def read_entries(self, location: str, data: Json, name: str) -> list[JsonObject]:
        """Return the objects in a file of the form {name: [...]}."""
        if is_object(data) and OBJECTS.is_valid(data.get(name)):
            return list(data[name])
        self.add(location, f'it must have the form {{"{name}": [{{...}}, {{...}}]}}.')
        return []

    def require_one(self, location: str, data: JsonObject, *names: str) -> None:
        if sum(data.get(name) is not None for name in names) != 1:
            self.add(location, f"give exactly one of {', '.join(names)}.")

    @contextlib.contextmanager
    def collect(self, prefix: str = "") -> Iterator[None]:
        """Catch a UserError, and keep its messages, each after `prefix`."""
        try:
            yield
        except UserError as error:
            self.messages += [prefix + message for message in error.args]

    def raise_if_any(self) -> None:
        if self.messages:
            raise UserError(*self.messages)


# ---- requirements.json

THINKING_TOKENS = 2048
REQUIREMENT_KEYS = {
    "application": STRING,
    "labels": LABELS,
    "fields": FIELDS,
    "grader": accept_pattern('of the form "file.py:function"', r".+\.py:\w+"),
    "variants": accept_mapping('{"plain": {}, "thinking": {"think": true}}', OBJECT),
    **get_validators(Variant),
    **get_validators(Criteria),
    **dict.fromkeys(LIMITS, LIMIT),
}
FIELD_KEYS = {
    "type": accept_choices(*(name for name in FIELD_TYPES if name != "label")),
    "labels": LABELS,
    "fields": FIELDS,
    "list": BOOLEAN,
    "description": STRING,
}
OPTION_KEYS = {
    **dict.fromkeys(("seed", "top_k", "repeat_last_n", "draft_num_predict"), INTEGER),
    **dict.fromkeys(("num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread"), INTEGER),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), NUMBER),
    **dict.fromkeys(("repeat_penalty", "presence_penalty", "frequency_penalty"), NUMBER),
    "stop": STRINGS,
    "use_mmap": BOOLEAN,
    "num_ctx": Validator("set through context_tokens instead", lambda _: False),
    "num_predict": Validator("set through output_tokens instead", lambda _: False),
}


def parse_labels(labels: Json) -> JsonObject:
    """Return the attributes of a Field with `labels`: a list, or descriptions by label."""
    descriptions = labels if is_object(labels) else {}
    return {"type": "label", "labels": list(labels), "label_descriptions": descriptions}


def parse_fields(parent: str, entries: JsonObject, errors: ValidationErrors) -> Iterator[Field]:
    for name, data in entries.items():
        location = f"{parent}, field {quote(name)}"
        keys = errors.read_strictly(location, data, FIELD_KEYS)
        errors.require_one(location, data, "type", "labels", "fields")
        if "labels" in keys:
            keys |= parse_labels(keys["labels"])
        is_list = keys.pop("list", False)
        parts = list(parse_fields(location, keys.pop("fields", {}), errors))
        if parts and (not is_list or any(part.is_list for part in parts)):
            errors.add(location, 'only a "list" of plain fields can be nested. Use a grader.')
        yield Field(name, is_list=is_list, fields=parts, **keys)


def parse_schema(keys: JsonObject, errors: ValidationErrors) -> AnswerSchema:
    fields = list(parse_fields(REQUIREMENTS, keys.get("fields", {}), errors))
    if "labels" in keys:
        fields = [Field("answer", nullable=False, **parse_labels(keys["labels"]))]
    return AnswerSchema(fields, "labels" in keys, keys.get("grader", ""))


def parse_variant(
    location: str, keys: JsonObject, schema: AnswerSchema, errors: ValidationErrors
) -> Variant:
    """Return the request that `keys` define, with the defaults that depend on other keys."""
    variant = errors.read_object(location, keys, Variant, schema=schema)
    options = errors.read_strictly(f"{location}, options", variant.options, OPTION_KEYS)
    examples: Json = variant.examples
    variant = variant._replace(
        examples=[Case("", entry["report"], expected=entry["expected"]) for entry in examples],
        options={"temperature": 0, "seed": 42} | options,
    )
    if keys.get("structured") is None:
        variant = variant._replace(structured=bool(schema.fields) and not schema.is_label_task)
    if keys.get("context_tokens") is None and variant.think:
        variant = variant._replace(context_tokens=variant.context_tokens + THINKING_TOKENS)
    if keys.get("output_tokens") is None:
        if variant.think:
            output_tokens = min(THINKING_TOKENS, variant.context_tokens // 2)
            variant = variant._replace(output_tokens=output_tokens)
        elif schema.is_label_task and not variant.structured:
            variant = variant._replace(output_tokens=16)
    return variant


def validate_variant(variant: Variant, criteria: Criteria) -> Strings:
    """Yield an error message for each key of `variant` that contradicts another key."""
    if variant.structured and not variant.schema.fields:
        yield "structured needs labels or fields, which give the JSON schema."
    elif variant.structured == "label" and not variant.schema.is_label_task:
        yield '"structured": "label" needs labels. With fields, write true.'
    if variant.min_confidence:
        subject = f"min_confidence ({variant.min_confidence}) is above 0, so"
        if not criteria.answered_share_floor:
            yield f"{subject} answered_share_floor must be set, for example to 0.5."
        if COUNT.is_valid(criteria.development_passes_required):
            yield f'{subject} development_passes_required must be a percentage such as "90%".'
    if variant.output_tokens >= variant.context_tokens:
        yield (
            f"output_tokens ({variant.output_tokens}) must be less than "
            f"context_tokens ({variant.context_tokens})."
        )
    for number, example in enumerate(variant.examples, 1):
        for message in variant.schema.validate_expected(example.expected):
            yield f"in example {number}, {message}"


def read_requirements(data: Json, errors: ValidationErrors) -> Requirements:
    """Return the requirements in `data`, as far as they are valid. Add the rest to `errors`."""
    if not is_object(data):
        raise UserError(f"{REQUIREMENTS}: it must be one JSON object, in braces.")
    keys = errors.read_strictly(REQUIREMENTS, data, REQUIREMENT_KEYS)
    errors.require_one(REQUIREMENTS, data, "development_passes_required", "accuracy_target")
    if data.get("grader") is None:
        errors.require_one(REQUIREMENTS, data, "labels", "fields", "grader")
    elif data.get("labels") and data.get("fields"):
        errors.require_one(REQUIREMENTS, data, "labels", "fields")
    schema = parse_schema(keys, errors)
    limits = {key: keys[key] for key in LIMITS if key in keys}
    criteria = errors.read_object(REQUIREMENTS, keys, Criteria, limits=limits)
    if criteria.label_accuracy_floor and not schema.recall_labels:
        errors.add(REQUIREMENTS, "label_accuracy_floor needs labels or a boolean. Remove it.")
    base = parse_variant(REQUIREMENTS, keys, schema, errors)
    errors.add(REQUIREMENTS, *validate_variant(base, criteria))

    variants = {}
    # If the base is invalid, each variant would repeat its errors.
    overrides_by_name = {} if errors.messages else keys.get("variants", {})
    for name, overrides in overrides_by_name.items():
        location = f"{REQUIREMENTS}, variant {quote(name)}"
        if not re.fullmatch(r"\w[\w .+-]*", name):
            errors.add(location, "name it with letters, digits, spaces and hyphens.")
        inherited = {key: keys[key] for key in keys if key not in overrides}
        if overrides.get("think") and not base.think:  # the base budgets do not allow for thinking
            for key in inherited.keys() & {"context_tokens", "output_tokens"}:
                inherited[key] += THINKING_TOKENS
        own = errors.read_strictly(location, overrides, get_validators(Variant))
        variant = parse_variant(location, inherited | own, schema, errors)
        variants[name] = variant._replace(overridden_keys=list(overrides))
        errors.add(location, *validate_variant(variants[name], criteria))
    return Requirements(keys.get("application", ""), base, variants or {"": base}, schema, criteria)


def parse_requirements(data: Json) -> Requirements:
    """Return the requirements in `data`. Raise a UserError if they are invalid."""
    errors = ValidationErrors()
    requirements = read_requirements(data, errors)
    errors.raise_if_any()
    return requirements


# ---- Candidates and cases

FileHasher = Callable[[str], str]  # from a file name in the directory to a hash of the content


def parse_candidates(data: object, errors: ValidationErrors) -> list[Candidate]:
    if data == {"candidates": []}:
        errors.add(CANDIDATES, "there is no candidate. Add one with `pin TAG`.")
    candidates: dict[str, Candidate] = {}
    for number, entry in enumerate(errors.read_entries(CANDIDATES, data, "candidates"), 1):
        location = f"{CANDIDATES}, candidate {quote(entry.get('tag', number))}"
        candidate = errors.read_object(location, entry, Candidate)
        name = normalize_tag(candidate.tag)
        if candidate.tag and name in candidates:
            errors.add(location, "this model is listed twice. Remove one entry.")
        candidates[name] = candidate
    return list(candidates.values())


def find_shortest_variant(requirements: Requirements) -> Variant:
    """Return the variant with the lowest max_report_characters."""
    variants = requirements.variants.values()
    return min(variants, key=lambda variant: variant.max_report_characters or math.inf)


def parse_cases(
    files: JsonObject, variant: Variant, hash_image: FileHasher, errors: ValidationErrors
) -> list[Case]:
    """Return the cases of both splits. No two may have the same id, or input under `variant`."""
    entries = {name: errors.read_entries(name, files[name], "cases") for name in CASE_FILES}
    if sum(map(len, entries.values())) > MAX_CASES:
        raise UserError(f"{join_words(entries)}: more than {MAX_CASES:,} cases. Keep a sample.")
    cases = []
    first_locations: dict[tuple[str, str], str] = {}
    for name in CASE_FILES:
        for number, entry in enumerate(entries[name], 1):
            location = f"{name}, case {truncate(to_text(entry.get('id') or number), 60)}"
            case_id = str(entry.get("id"))
            case = errors.read_object(location, entry, Case, id=case_id, held_out=name == HELD_OUT)
            if case.images:
                with errors.collect(f"{location}: "):
                    case = case._replace(image_hashes=list(map(hash_image, case.images)))
            if "expected" not in entry:
                errors.add(location, "expected is missing. Add the correct answer.")
            elif not variant.schema.grader:  # a grader may interpret `expected` in any way
                errors.add(location, *variant.schema.validate_expected(entry["expected"]))
            if is_null(entry.get("report")) and not case.images:
                errors.add(location, "report is empty. Add the input text, or remove the case.")
            cases.append(variant.schema.attach_answer(case, entry.get("expected")))
            if not case.report and not case.image_hashes:
                continue
            input_hash = hash_input(case._replace(report=variant.truncate_input(case.report)))
            for key in ("id", case.id), ("input", input_hash):
                if key in first_locations:
                    errors.add(
                        location,
                        f"the same {key[0]} as {first_locations[key]}. Keep one, or raise "
                        "max_report_characters if it truncates both to the same text.",
                    )
                first_locations.setdefault(key, location)
    return cases


def list_answered_inputs(case: Case) -> Strings:
    """Yield each message of the case's own history that is followed by its expected answer."""
    replies = [to_text(case.expected), to_json({"answer": case.expected})]
    for message, reply in itertools.pairwise(case.history):
        if strip_non_alphanumeric(reply["content"]) in map(strip_non_alphanumeric, replies):
            yield message["content"]


def find_leaked_cases(requirements: Requirements, cases: Iterable[Case]) -> Iterator[Case]:
    """Yield the `cases` whose input a model is shown, with its answer, in examples or history."""
    normalize = normalize_for_deduplication
    variants = [requirements.base, *requirements.variants.values()]
    shown = set()
    for variant in variants:
        shown |= {normalize(m["content"]) for m in variant.history if m["role"] != "assistant"}
        shown |= {normalize(variant.truncate_input(e.report)) for e in variant.examples}
    for case in cases:
        if case.images or not (shown or case.history):  # shared messages have no images
            continue
        texts = {variant.truncate_input(case.report) for variant in variants}
        texts |= {variant.format_user_message(case.report) for variant in variants}
        texts = set(map(normalize, texts))
        if texts & shown or texts.intersection(map(normalize, list_answered_inputs(case))):
            yield case


# ---- The task as a whole


class Task(NamedTuple):
    """The four input files."""

    requirements: Requirements
    candidates: list[Candidate]
    development: list[Case]  # the split that the rule reads
    held_out: list[Case]  # the split that validates the choice
    grader_hash: str
    input_columns: JsonObject  # how `import` read the inputs, so that `predict` reads them alike

    @property
    def cases(self) -> list[Case]:
        return self.development + self.held_out

    def hash_grade(self, case: Case, reply: Reply) -> str:
        """Return a hash of all that determines the grader's result."""
        return hash_json([self.grader_hash, reply.text, case.expected])


def validate_prompts(requirements: Requirements, cases: Sequence[Case]) -> Strings:
    """Yield an error message if a prompt omits the input, or reveals the answer to a case."""
    for variant in requirements.base, *requirements.variants.values():
        if "{report}" not in variant.prompt and any(case.report for case in cases):
            yield f"{REQUIREMENTS}: prompt is {quote(variant.prompt)}; it must contain {{report}}."
            return
    for case in find_leaked_cases(requirements, cases):
        yield (
            f"{HELD_OUT if case.held_out else DEVELOPMENT}, case {case.id}: it is also in "
            "examples or history, where a model can copy the answer. Remove it here or there."
        )


def validate_rule(requirements: Requirements, development: Sequence[Case]) -> Strings:
    """Yield an error message if the rule cannot be met, or if a constant answer meets it."""
    rule = Rule(requirements, development)
    key = "accuracy_target" if rule.accuracy.uses_interval else "development_passes_required"
    required = Proportion(rule.accuracy.count_required(rule.case_count), rule.case_count)
    subject = f"{REQUIREMENTS}: {key} requires {required} development cases"
    if rule.accuracy.threshold > 1:
        yield f"{subject}. Lower it or add cases."
    if isinstance(minimums := rule.criteria.label_accuracy_floor, dict):
        keys = filter(minimums.get, sorted(minimums))
        for label in [*requirements.schema.find_labels(key) for key in keys]:
            if label not in rule.case_counts:
                yield (
                    f"{REQUIREMENTS}: label_accuracy_floor names {quote(label)}, which no "
                    "development case has. Correct it, or add such cases."
                )
    constant_passes = count_constant_passes(requirements, development)
    if constant_passes == rule.case_count:
        answer = quote(development[0].expected)
        yield f"{DEVELOPMENT}: one answer, {answer}, is correct for every case. Add other cases."
    elif constant_passes:
        yield f"{subject}, but a constant answer passes {constant_passes}. Raise it."


def read_input_columns(document: JsonObject, cases: Iterable[Case]) -> JsonObject:
    """Return the keys that `import` stored in the development `document` about the inputs."""
    stored = document["import"] if is_object(document.get("import")) else {}
    keys = {key: stored[key] for key in ("report", "id", "images", "bare_joins") if key in stored}
    return keys | {"bare_joins": True} if has_unnamed_joins(stored, cases) else keys


def parse_task(files: JsonObject, hash_image: FileHasher, hash_code: FileHasher) -> Task:
    """Return the task in `files`, by file name. Raise a UserError that lists all their errors."""
    errors = ValidationErrors()
    requirements = read_requirements(files[REQUIREMENTS], errors)
    cases = parse_cases(files, find_shortest_variant(requirements), hash_image, errors)
    development = [case for case in cases if not case.held_out]
    if not development:
        errors.add(DEVELOPMENT, "there is no case. Add some, or use `import FILE`.")
    if not errors.messages:  # these checks need valid values
        errors.messages += validate_prompts(requirements, cases)
        errors.messages += validate_rule(requirements, development)
    grader_hash = ""
    if requirements.schema.grader:
        path, _, function = requirements.schema.grader.rpartition(":")
        with errors.collect(f"{REQUIREMENTS}, grader: "):
            grader_hash = hash_json([hash_code(path), function])
    candidates = parse_candidates(files[CANDIDATES], errors)
    errors.raise_if_any()
    held_out = cases[len(development) :]
    columns = read_input_columns(files[DEVELOPMENT], cases)
    return Task(requirements, candidates, development, held_out, grader_hash, columns)


# ==== Evaluation ==================================================================================


class RunLog:
    """The observations, indexed. Of two about the same thing, the later one counts."""

    def __init__(self) -> None:
        self.runtimes = [Runtime()]
        self.lookups: dict[tuple[str, str], TagLookup] = {}  # by normalized tag and pinned digest
        self.models_run: dict[str, set[str]] = defaultdict(set)  # tags and digests, by runtime
        self.artifacts: dict[str, Artifact] = {}
        self.runs: list[ModelRun] = []
        self.replies: dict[str, StoredReply] = {}
        # A tag can move during a run, so replies wait here, by normalized tag, and count only if
        # the next lookup finds the same digest.
        self.unconfirmed: dict[str, dict[str, StoredReply]] = defaultdict(dict)
        self.last_failures: dict[str, str] = {}
        self.grades: dict[str, bool] = {}
        self.grader_imports = GraderImports()
        self.remeasurement = Remeasurement(running=False)
        self.write_observation: Callable[[Observation], None] = lambda _: None  # `record` sets it

    @property
    def runtime(self) -> Runtime:
        """The latest runtime. Only its replies count."""
        return self.runtimes[-1]

    def get_lookup(self, candidate: Candidate) -> TagLookup | None:
        return self.lookups.get((normalize_tag(candidate.tag), candidate.digest))

    def has_run(self, candidate: Candidate) -> bool:
        models = self.models_run[self.runtime.identity]
        return normalize_tag(candidate.tag) in models or candidate.digest in models

    def append_observation(self, observation: Observation) -> None:
        """Write and index `observation`, unless it adds nothing to the log."""
        match observation:
            case TagLookup():
                confirms_replies = self.unconfirmed.get(normalize_tag(observation.tag))
                is_new = bool(confirms_replies) or observation not in self.lookups.values()
            case Grade():
                is_new = observation.passed != self.grades.get(observation.hash)
            case _:
                latest = [self.runtime, self.grader_imports, self.remeasurement]
                is_new = observation not in [*latest, *self.artifacts.values()]
        if is_new:
            self.write_observation(observation)
            self.index_observation(observation)

    def index_observation(self, observation: Observation) -> None:
        match observation:
            case Reply():
                self.index_reply(observation)
            case Runtime():
                self.runtimes.append(observation)
            case TagLookup(tag, pin, digest):
                self.lookups[normalize_tag(tag), pin] = observation
                for reply_hash, stored in self.unconfirmed.pop(normalize_tag(tag), {}).items():
                    if self.runs[stored.run_index].digest == digest:
                        self.replies[reply_hash] = stored
            case Artifact(digest):
                self.artifacts[digest] = observation
            case ModelRun(tag, digest):
                self.runs.append(observation)
                self.models_run[self.runtime.identity] |= {normalize_tag(tag), digest}
            case MemoryPeak():
                self.runs[-1] = self.runs[-1]._replace(
                    **observation._asdict(), memory_pending=False
                )
            case Grade(grade_hash, passed):
                self.grades[grade_hash] = passed
            case GraderImports(files):
                if any(files.get(name) != old for name, old in self.grader_imports.files.items()):
                    self.grades.clear()  # a file that they depend on has changed or is gone
                self.grader_imports = observation
            case Remeasurement():
                self.remeasurement = observation
                for reply_hash in observation.hashes:
                    self.replies.pop(reply_hash, None)

    def index_reply(self, reply: Reply) -> None:
        if is_ignored_failure(reply, self.replies.get(reply.hash)):
            return
        last_failure = self.last_failures.pop(reply.hash, None)
        failure = re.sub(r"[\d.]+", "", reply.failure)  # ports and free memory vary between runs
        if failure:
            self.last_failures[reply.hash] = failure
        stored = StoredReply(reply, len(self.runs) - 1, failure == last_failure)
        self.unconfirmed[normalize_tag(self.runs[-1].tag)][reply.hash] = stored


def parse_run_log(entries: Iterable[JsonObject]) -> RunLog:
    run_log = RunLog()
    errors = ValidationErrors()
    for number, entry in enumerate(entries, 1):
        location = f"{RUN_LOG}, observation {number}"
        kind = OBSERVATION_KINDS.get(str(entry.get("kind")))
        if kind is None or (kind in (Reply, MemoryPeak) and not run_log.runs):
            errors.add(location, f"the kind {quote(entry.get('kind'))} is not valid here.")
        else:
            observation = errors.read_object(location, entry, kind)
        if errors.messages:
            raise UserError(*errors.messages, f"{RUN_LOG} is damaged. Restore it, or move it away.")
        run_log.index_observation(observation)
    return run_log


def is_remote(candidate: Candidate, lookup: TagLookup | None) -> bool:
    return is_cloud_tag(candidate.tag) or bool(lookup and lookup.remote)


def explain_unavailable(candidate: Candidate, lookup: TagLookup | None) -> str:
    """Return why the pinned artifact cannot be run, according to `lookup`; "" if it can."""
    if is_remote(candidate, lookup):
        return "it runs remotely, so cases would leave this machine"
    if lookup is None or lookup.digest == candidate.digest:
        return ""
    if not lookup.digest:
        return f"it is not installed (ollama pull {candidate.tag})"
    return (
        f"its digest is now {lookup.digest[:12]}, not the pinned {candidate.digest[:12]} "
        f"(to accept that: pin {candidate.tag})"
    )


def check_capabilities(task: Task, endpoint: Endpoint, artifact: Artifact) -> list[str]:
    """Return a reason to exclude `artifact` for each capability that it lacks."""
    required = set(to_list(task.requirements.criteria.capability or endpoint.capability))
    if endpoint.variant.think:
        required.add("thinking")
    if any(case.images for case in task.cases):  # Ollama would answer without reading the image
        required.add("vision")
    missing = sorted(required.difference(artifact.capabilities))
    return [f"it lacks the {name} capability" for name in missing]


class EvaluationResult:
    """All that is known about one configuration. Its metrics are those of the development split."""

    def __init__(
        self,
        task: Task,
        run_log: RunLog,
        candidate: Candidate,
        variant_name: str,
        endpoint: Endpoint,
        request_hashes: Mapping[str, list[str]],
    ) -> None:
        self.task = task
        self.run_log = run_log
        self.candidate = candidate
        self.configuration = Configuration(candidate.tag, variant_name)
        self.criteria = task.requirements.criteria
        self.endpoint = endpoint
        self.variant = endpoint.variant
        self.load_key = candidate.tag, endpoint.load_options  # if equal, no reload is needed
        artifact = self.artifact = run_log.artifacts.get(candidate.digest)  # None: never inspected

        # 1. Check the artifact. One that was run here still competes after it is deleted.
        lookup = run_log.get_lookup(candidate)
        self.unavailable_reason = explain_unavailable(candidate, lookup)
        has_local_runs = run_log.has_run(candidate) and not is_remote(candidate, lookup)
        self.is_absent = bool(self.unavailable_reason) and not has_local_runs
        self.exclusion_reasons = [self.unavailable_reason] if self.is_absent else []
        if artifact:
            self.exclusion_reasons += check_capabilities(task, endpoint, artifact)
            self.exclusion_reasons += endpoint.check_task(task.cases)
            self.exclusion_reasons += check_thinking_level(self.variant, artifact)
            self.exclusion_reasons += check_context_length(self.variant, artifact)
            if self.criteria.licenses:
                self.exclusion_reasons += check_license(self.criteria.licenses, candidate, artifact)

        # 2. Find and grade the replies: one for each repeat of each case.
        self.reply_hashes = {
            case_id: [hash_reply(candidate.digest, run_log.runtime, each) for each in hashes]
            for case_id, hashes in request_hashes.items()
        }
        self.development = [self.grade_case(case, run_log.replies) for case in task.development]
        self.held_out = [self.grade_case(case, run_log.replies) for case in task.held_out]
        refusals = {r.detail for r in self.development if r.reason is Reason.TOO_MANY_OPTIONS}
        self.exclusion_reasons += sorted(refusals)

        # 3. Add up the development results.
        run_indexes = {result.stored.run_index for result in self.development if result.stored}
        self.runs = [run_log.runs[index] for index in sorted(run_indexes)]
        self.accumulator = self.accumulate_results(self.development)
        self.observed = self.accumulator.compute_metrics(Bound.OBSERVED)
        self.optimistic = self.accumulator.compute_metrics(Bound.OPTIMISTIC)
        self.pessimistic = self.accumulator.compute_metrics(Bound.PESSIMISTIC)
        self.resolved_count = self.observed.coverage.total
        self.is_complete = self.resolved_count == len(self.development)
        # --stop-early requests hard and short cases first, so a partial result is biased.
        self.is_biased = not self.is_complete and any(run.stop_early for run in self.runs)

    def grade_reply(self, case: Case, stored: StoredReply | None) -> CaseResult:
        """Return the result of one reply to `case`. A failed request has the timeout's latency."""
        if stored is None:
            return CaseResult(Status.PENDING, Reason.NOT_RECORDED, case=case)
        reply = stored.reply
        latency_us = round(reply.ms * 1000)
        confidence: float | None = 0
        if result := grade_failed_request(stored, self.criteria.reply_ceiling_ms):
            latency_us = self.criteria.timeout_us
        elif reason := classify_incomplete(self.variant, reply):
            result = CaseResult(Status.INCOMPLETE, reason)
        else:
            confidence = reply.confidence
            if self.variant.schema.grader:
                result = GRADER_RESULTS[self.run_log.grades.get(self.task.hash_grade(case, reply))]
            else:
                result = grade_answer(self.variant, reply.text, case.expected)
        return result._replace(
            case=case, stored=stored, latency_us=latency_us, confidence=confidence
        )

    def grade_repeats(self, case: Case, replies: Mapping[str, StoredReply]) -> list[CaseResult]:
        return [self.grade_reply(case, replies.get(each)) for each in self.reply_hashes[case.id]]

    def grade_case(self, case: Case, replies: Mapping[str, StoredReply]) -> CaseResult:
        result = combine_repeats(self.grade_repeats(case, replies), self.criteria.timeout_us)
        return apply_threshold(result, self.variant.min_confidence)

    def accumulate_results(self, results: Sequence[CaseResult]) -> MetricsAccumulator:
        """Return a new accumulator with `results`, and this configuration's size and memory."""
        accumulator = MetricsAccumulator(
            self.configuration,
            [result.case for result in results],
            self.artifact.download_bytes if self.artifact else 0,
            self.criteria.timeout_us,
            can_abstain=bool(self.variant.min_confidence),
        )
        for result in results:
            accumulator.add_result(result)
        for run in self.runs:
            accumulator.add_run(run)
        return accumulator

    def measure_results(self, results: Sequence[CaseResult]) -> Metrics:
        """Return the observed metrics of other `results`, such as the held-out ones."""
        return self.accumulate_results(results).compute_metrics(Bound.OBSERVED)


class Selection:
    """A task joined with a run log: the result of each configuration, and the choice."""

    def __init__(self, task: Task, run_log: RunLog) -> None:
        self.task = task
        self.run_log = run_log
        self.rule = Rule(task.requirements, task.development)

        # 1. Evaluate each candidate under each variant that it supports.
        hash_requests = cache(self.hash_requests)
        variants = task.requirements.variants
        chat_endpoints = {name: ChatEndpoint(variants[name]) for name in variants}
        self.results: dict[Configuration, EvaluationResult] = {}
        for candidate in task.candidates:
            for name, endpoint in self.select_endpoints(candidate, chat_endpoints).items():
                hashes = hash_requests(endpoint)
                result = EvaluationResult(task, run_log, candidate, name, endpoint, hashes)
                self.results[result.configuration] = result

        # 2. Apply the rule to those that passed the artifact checks.
        self.admitted = [result for result in self.results.values() if not result.exclusion_reasons]
        self.possible_choices = self.rule.list_possible_choices(
            [r.accumulator for r in self.admitted]
        )
        # One possible choice is a verdict. [None] means that no configuration qualifies.
        self.is_decided = len(self.possible_choices) == 1
        choice = self.possible_choices[0] if self.is_decided else None
        self.chosen = self.results[choice] if choice else None

    def hash_requests(self, endpoint: Endpoint) -> dict[str, list[str]]:
        """Return, by case id, the hash of the request for each repeat."""
        hashes = defaultdict(list)
        for case, repeat in itertools.product(self.task.cases, range(self.rule.criteria.samples)):
            request = endpoint.build_request(case, repeat, case.image_hashes)
            hashes[case.id].append(hash_json(request))
        return hashes

    def select_endpoints(
        self, candidate: Candidate, endpoints: Mapping[str, Endpoint]
    ) -> Mapping[str, Endpoint]:
        """Return, by variant, the chat `endpoints` or the decision endpoints for `candidate`.

        Leave out the variants that it lacks a capability for, unless it lacks one for all.
        """
        artifact = self.run_log.artifacts.get(candidate.digest)
        if not artifact:
            return endpoints
        if "decision" in artifact.capabilities:
            endpoints = {name: DecisionEndpoint(endpoints[name].variant) for name in endpoints}
        supported = {
            name: endpoint
            for name, endpoint in endpoints.items()
            if not check_capabilities(self.task, endpoint, artifact)
        }
        return supported or endpoints

    def require_candidates(self) -> None:
        """Raise a UserError if no model can run, since "none qualifies" would have no evidence."""
        results = self.results.values()
        if all(result.is_absent for result in results):
            raise UserError(
                "No candidate is installed or recorded. Pull one, or `pin` one that you have.",
                *sorted({f"{r.candidate.tag}: {r.unavailable_reason}" for r in results}),
            )


# ==== Decision ====================================================================================
#
# The choice is `Selection.chosen`. This section validates it, and writes down the evidence.

# ---- Held-out validation


def find_contradictions(selection: Selection) -> Strings:
    """Yield each minimum that the chosen configuration misses significantly on held-out cases.

    Each is an exact one-sided binomial test, with a Bonferroni correction.
    """
    if not selection.chosen:
        return
    metrics = selection.chosen.measure_results(selection.chosen.held_out)
    tested = [c for c in selection.rule.minimums if c.threshold and c.measure(metrics).total]
    for constraint in tested:
        hits, total = constraint.measure(metrics)
        p_value = compute_binomial_cdf(hits, total, constraint.threshold)
        if p_value <= SIGNIFICANCE_LEVEL / len(tested):
            counts = constraint._replace(uses_interval=False).format_counts(metrics)
            yield f"{constraint.name}: {counts}"


def validate_choice(selection: Selection) -> str | None:
    """Return `held_out_status`, or None if nothing is chosen or there is no held-out case."""
    chosen = selection.chosen
    if not chosen or not chosen.held_out:
        return None
    if any(find_contradictions(selection)):
        return "contradicted"
    if not all(result.is_resolved for result in chosen.held_out):
        return "pending"
    accuracy = chosen.measure_results(chosen.held_out).accuracy
    if accuracy.total and accuracy.fraction >= selection.rule.accuracy.threshold:
        return "confirmed"
    return "inconclusive"


class ExitCode(enum.IntEnum):
    CHOSEN = 0
    ERROR = 1
    NONE = 2
    UNDECIDED = 3
    UNCONFIRMED = 4
    INTERRUPTED = 130


def get_exit_code(decision: JsonObject) -> ExitCode:
    if decision["held_out_status"] not in ("confirmed", None):
        return ExitCode.UNCONFIRMED
    return ExitCode[decision["outcome"].upper()]


# ---- The entry of one configuration


def round_latency(result: EvaluationResult, latency_ms: Fraction) -> float | None:
    """Return an observed `latency_ms`, or None if `result` has no unbiased sample."""
    return float(round(latency_ms, 2)) if result.resolved_count and not result.is_biased else None


def compute_gpu_fraction(result: EvaluationResult) -> float | None:
    """Return the lowest fraction of the model that was on a GPU in any run."""
    fractions = [
        round(run.gpu_bytes / run.memory_bytes, 4)
        for run in result.runs
        if run.memory_bytes and run.gpu_bytes is not None
    ]
    return min(fractions, default=None)


def count_by_field(schema: AnswerSchema, results: Iterable[CaseResult]) -> dict[str, Proportion]:
    """Return the accuracy of each field on the answered `results`."""
    answered = [result for result in results if result.is_answered]
    if schema.is_label_task or not answered:
        return {}
    # A reply that could not be parsed has no mismatch, and no correct field.
    parsed_count = sum(result.is_correct or bool(result.mismatches) for result in answered)
    incorrect = Counter(m.field.name for result in answered for m in result.mismatches)
    return {
        field.name: Proportion(parsed_count - incorrect[field.name], len(answered))
        for field in schema.graded_fields
    }


def compute_breakdowns(result: EvaluationResult) -> dict[str, dict[str, Proportion]]:
    """Return the accuracy of each field under "field", and each label's recall under "label"."""
    schema = result.variant.schema
    breakdowns = {}
    if not schema.is_label_task:
        breakdowns["field"] = count_by_field(schema, result.development)
    if labels := sorted({*schema.recall_labels, *result.observed.answered} - {ALL_CASES}):
        breakdowns["label"] = {label: result.observed.compute_recall([label]) for label in labels}
    return breakdowns


def get_check_value(constraints: Sequence[Constraint], result: EvaluationResult) -> object:
    """Return the figure that decision.json gives for the `constraints` of one check."""
    constraint = constraints[0]
    match constraint.violation:
        case Violation.ACCURACY:
            return str(result.pessimistic.accuracy)
        case Violation.RECALL:
            return {each.name: each.format_counts(result.pessimistic) for each in constraints}
        case Violation.COVERAGE:
            return constraint.format_counts(result.pessimistic)
        case Violation.LATENCY:
            if result.is_biased:
                return f"at least {math.floor(constraint.measure(result.optimistic))}"
            return round_latency(result, constraint.measure(result.observed))
    tenths = math.ceil(constraint.measure(result.observed) * 10)
    return result.accumulator.memory_bytes and tenths / 10


def list_checks(rule: Rule, result: EvaluationResult) -> Iterator[tuple[str, bool | None, object]]:
    """Yield each check's name, whether it is met (None if pending cases decide), and its figure."""
    if result.exclusion_reasons:
        yield "artifact checks", False, "; ".join(result.exclusion_reasons)
        return
    if result.artifact:
        yield "artifact checks", True, "passed"
    else:
        yield "artifact checks", None, "not inspected"
    for name, constraints in group_by(rule.constraints, lambda each: each.check).items():
        can_be_met = all(each.is_met(result.optimistic) for each in constraints)
        must_be_met = all(each.is_met(result.pessimistic) for each in constraints)
        is_met = can_be_met if can_be_met == must_be_met else None
        yield name, is_met, get_check_value(constraints, result)


def count_statuses(results: Iterable[CaseResult]) -> dict[str, int] | None:
    counts = Counter[str](result.status for result in results if result.is_answered)
    return {status: counts[status] for status in ("pass", "fail", "incomplete")} if counts else None


def compute_coverage(results: Iterable[CaseResult]) -> float | None:
    answered = [result.is_answered for result in results if result.is_resolved]
    return round(sum(answered) / len(answered), 4) if answered else None


def build_accuracy_entry(result: EvaluationResult) -> dict[str, float] | None:
    accuracy = result.observed.accuracy
    if not result.is_complete or not accuracy.total:
        return None
    low, high = compute_wilson_interval(*accuracy)
    figures = {"value": float(accuracy.fraction), "low": low, "high": high}
    return {name: round(figure, 4) for name, figure in figures.items()}


def build_result_entry(rule: Rule, result: EvaluationResult) -> JsonObject:
    checks = list(list_checks(rule, result))
    entry: JsonObject = {
        "tag": result.candidate.tag,
        "variant": result.configuration.variant or None,
        "digest": result.candidate.digest,
        "download_bytes": result.artifact and result.artifact.download_bytes,
        "eligible": min((met for _, met, _ in checks), key=[False, None, True].index),
        "checks": [{"requirement": name, "met": met, "value": v} for name, met, v in checks],
        "development": count_statuses(result.development),
        "held_out": count_statuses(result.held_out),
        "answered": {
            "development": compute_coverage(result.development),
            "held_out": compute_coverage(result.held_out),
        },
        "accuracy": build_accuracy_entry(result),
        "median_reply_ms": round_latency(result, result.observed.median_ms),
        "slowest_tenth_ms": round_latency(result, result.observed.p90_ms),
        "memory_bytes": result.accumulator.memory_bytes,
        "gpu_share": compute_gpu_fraction(result),
    }
    for unit, counts in compute_breakdowns(result).items():
        entry[unit + "s"] = {name: {"right": p.hits, "of": p.total} for name, p in counts.items()}
    return entry


# ---- The document


def sort_by_accuracy(rule: Rule, results: Iterable[EvaluationResult]) -> list[EvaluationResult]:
    """Return `results`, best first: by sufficient coverage, accuracy, field accuracy and rank."""

    def compute_key(result: EvaluationResult) -> tuple[object, ...]:
        fields = count_by_field(result.variant.schema, result.development)
        return (
            not rule.coverage.is_met(result.optimistic),
            -result.observed.accuracy.fraction,
            -sum(accuracy.fraction for accuracy in fields.values()),
            rule.compute_rank(result.optimistic),
        )

    return sorted(results, key=compute_key)


def find_best(selection: Selection) -> EvaluationResult | None:
    """Return the chosen result, or else the most accurate one if no sample is biased."""
    started = [result for result in selection.admitted if result.resolved_count]
    if selection.chosen or not started or any(result.is_biased for result in started):
        return selection.chosen
    complete = [result for result in started if result.is_complete]
    return sort_by_accuracy(selection.rule, complete or started)[0]


def count_discordant(first: Iterable[CaseResult], second: Iterable[CaseResult]) -> tuple[int, int]:
    """Return how many cases only `first` has correct, and how many only `second`."""
    differences = [a.is_correct - b.is_correct for a, b in zip(first, second, strict=True)]
    return differences.count(1), differences.count(-1)


def compare_top_two(selection: Selection) -> JsonObject | None:
    """Return McNemar's test of the two most accurate complete results."""
    complete = [result for result in selection.admitted if result.is_complete]
    if len(complete) < 2:
        return None
    first, second = pair = sort_by_accuracy(selection.rule, complete)[:2]
    only_first, only_second = count_discordant(first.development, second.development)
    return {
        "tags": [result.candidate.tag for result in pair],
        "variants": [result.configuration.variant or None for result in pair],
        "only_first": only_first,
        "only_second": only_second,
        "p": round(compute_mcnemar_p_value(only_first, only_second), 6),
    }


def build_decision(selection: Selection, input_hashes: JsonObject, prose: JsonObject) -> JsonObject:
    """Return decision.json. `prose` holds its summary, rule and notes, from the next section."""
    tag = selection.chosen and selection.chosen.candidate.tag
    outcome = "chosen" if tag else "none"
    best = find_best(selection)
    variant_name = best.configuration.variant if best else selection.rule.variant_names[0]
    variant = selection.task.requirements.variants[variant_name]
    endpoint = best.endpoint if best else ChatEndpoint(variant)
    return {
        "outcome": outcome if selection.is_decided else "undecided",
        "chosen": tag,
        "variant": variant_name if tag and variant_name else None,
        "held_out_status": validate_choice(selection),
        "held_out_contradicts": list(find_contradictions(selection)),
        **prose,
        "endpoint": endpoint.path,
        "request": {"model": tag, **endpoint.template},
        "min_confidence": variant.min_confidence,
        "max_report_characters": variant.max_report_characters,
        "input_columns": selection.task.input_columns,
        "inputs": input_hashes,
        "candidates": [build_result_entry(selection.rule, r) for r in selection.results.values()],
        "comparison": compare_top_two(selection),
    }


def serialize_decision(decision: JsonObject) -> str:
    return json.dumps(decision, indent=2) + "\n"


# ==== Text classifier =============================================================================

CLASSIFIED_CHARACTERS = 500  # of each text
TRAINING_CHARACTERS = 60_000  # of all texts together, which bounds the cost


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text[:CLASSIFIED_CHARACTERS].casefold())


def count_features(text: str) -> Counter[str]:
    """Return the counts of the words and the character 4-grams in `text`."""
    words = split_words(text)
    joined = f" {' '.join(words)} "
    return Counter(words + ["#" + joined[index : index + 4] for index in range(len(joined) - 3)])


def thin_cases(cases: Sequence[Case], max_characters: int = TRAINING_CHARACTERS) -> Sequence[Case]:
    """Return every nth of `cases`, so that their texts have about `max_characters` at most."""
    characters = sum(min(len(case.report), CLASSIFIED_CHARACTERS) for case in cases)
    return cases[:: characters // max_characters + 1]


class TextClassifier[K]:
    """Nearest centroid on TF-IDF vectors. A training text is scored as if it were left out."""

    def __init__(self, cases_by_class: Mapping[K, Iterable[Case]]) -> None:
        features = {
            (name, case.report): count_features(case.report)
            for name, cases in cases_by_class.items()
            for case in cases
        }
        self.training = set(features)
        self.document_counts = Counter([*counts for counts in features.values()])
        self.sums: dict[str, dict[K, float]] = defaultdict(lambda: defaultdict(float))
        for (name, _), counts in features.items():
            for feature, weight in self.compute_vector(counts).items():
                self.sums[feature][name] += weight
        self.squared_norms = dict.fromkeys(cases_by_class, 0.0)  # of each class's sum of vectors
        for weights in self.sums.values():
            for name, weight in weights.items():
                self.squared_norms[name] += weight**2

    def compute_vector(self, counts: Counter[str]) -> dict[str, float]:
        vector = {}
        for feature, count in counts.items():
            rarity = (1 + len(self.training)) / (1 + self.document_counts[feature])
            vector[feature] = (1 + math.log(count)) * (1 + math.log(rarity))
        norm = math.hypot(*vector.values())
        return {feature: weight / norm for feature, weight in vector.items()}

    def compute_similarities(self, text: str) -> dict[K, float]:
        """Return the cosine of `text` with the centroid of each class, without `text` itself."""
        vector = self.compute_vector(count_features(text))
        products = dict.fromkeys(self.squared_norms, 0.0)
        for feature in vector.keys() & self.sums.keys():
            for name, weight in self.sums[feature].items():
                products[name] += vector[feature] * weight
        similarities = {}
        for name, product in products.items():
            own = bool(vector) and (name, text) in self.training
            squared_norm = self.squared_norms[name] - own * (2 * product - 1)
            # Rounding makes ties independent of the order of summation.
            similarities[name] = round((product - own) / math.sqrt(max(squared_norm, 0.001)), 9)
        return similarities

    def compute_margin(self, text: str, name: K) -> float:
        """Return the typicality of `text`: how much nearer it is to `name` than to any other."""
        similarities = self.compute_similarities(text)
        return similarities.pop(name, 0) - max(similarities.values(), default=0)


def evaluate_classifier(
    schema: AnswerSchema, training: Iterable[Case], tested: Sequence[Case]
) -> Proportion | None:
    """Return the accuracy on `tested` after `training`, or None unless the task labels texts."""
    if not schema.is_label_task or schema.grader or not tested or any(c.images for c in tested):
        return None
    classifier = TextClassifier(
        group_by(training, lambda case: min(schema.list_answer_keys(case.expected)))
    )
    correct_count = 0
    for case in tested:
        similarities = classifier.compute_similarities(case.report)
        predicted = max(similarities, key=similarities.__getitem__)
        correct_count += predicted in schema.list_answer_keys(case.expected)
    return Proportion(correct_count, len(tested))


# ==== Summary =====================================================================================

# ---- Figures, rounded so that none contradicts its verdict


def format_count(count: float, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def count_decimals(total: int) -> int:
    """Return the decimals of a percentage that distinguish any two counts out of `total`."""
    return max(0, len(str(total - 1)) - 2)


def add_decimals(decimals: int, value: float, minimum: Fraction, round_down: bool = False) -> int:
    """Return `decimals` or more, so that `value` in percent stays on its side of `minimum`."""
    shown_minimum = round(minimum, 4)  # as the rule prints it
    for count in range(decimals, 6):
        scale = 100 * 10**count
        shown = Fraction(math.floor(value * scale) if round_down else round(value * scale), scale)
        if (shown >= shown_minimum) == (value >= float(minimum)):
            return count
    return decimals


def format_percent(hits: int, total: int, minimum: Fraction = Fraction(0)) -> str:
    """Return `hits` of `total` as a percentage that does not contradict `minimum`.

    >>> format_percent(39, 49), format_percent(39, 49, minimum=Fraction(4, 5))
    ('80%', '79.6%')
    """
    if not total:
        return "-"
    return f"{hits / total:.{add_decimals(count_decimals(total), hits / total, minimum)}%}"


def format_required_accuracy(hits: int, total: int) -> str:
    """Return a percentage that requires exactly `hits` of `total` cases."""
    scale = 10 ** (count_decimals(total) + 3)
    return format_fraction(Fraction(hits * scale // total, scale))


def format_accuracy(hits: int, total: int, required: Fraction = Fraction(0)) -> str:
    """Return the accuracy and its interval, rounded outwards. Neither contradicts `required`.

    >>> format_accuracy(33, 36), format_accuracy(1199, 1200)
    ('92% (78-98)', '99.92% (99.52-99.99)')
    """
    if not total:
        return "-"
    low, high = compute_wilson_interval(hits, total)
    decimals = add_decimals(count_decimals(total), low, required, round_down=True)
    decimals = add_decimals(decimals, hits / total, required)
    scale = 100 * 10**decimals
    top = scale if hits == total else min(math.ceil(high * scale), scale - 1)
    bounds = [f"{100 * bound / scale:.{decimals}f}" for bound in (math.floor(low * scale), top)]
    return f"{hits / total:.{decimals}%} ({'-'.join(bounds)})"


def format_p_value(p_value: float) -> str:
    if p_value < 0.001:
        return "which is unlikely to be chance (p < 0.001)"
    verdict = "is unlikely to be chance" if p_value < SIGNIFICANCE_LEVEL else "could be chance"
    return f"which {verdict} (p = {math.floor(p_value * 1000) / 1000})"


def format_size(size_bytes: float | None) -> str:
    return f"{math.ceil(size_bytes / MB)} MB" if size_bytes else "-"


def format_median(result: EvaluationResult) -> str:
    """Return the median latency, or its lower bound if the sample is biased."""
    if median_ms := round_latency(result, result.observed.median_ms):
        return f"{math.ceil(median_ms)} ms"
    lower_bound = math.floor(result.optimistic.median_ms)
    return f"{lower_bound}+ ms" if lower_bound else "-"


def redact_paths(text: str) -> str:
    """Return `text` without file paths. Ollama's errors name the user's home directory.

    >>> redact_paths("open model:/home/some one/x: no room for local/tiny")
    'open <path>: no room for local/tiny'
    """
    slash = r"(?:[\\/]|%2f|%5c)"

    def redact_match(match: re.Match[str]) -> str:
        path, rest = match.groups()
        if re.search(rf"(?i)\b(home|users){slash}+[^\\/]*$", path):
            return "<path>"  # it ends in a user name, which may continue after a space
        if re.fullmatch(r"['(]?\w[\w.-]*/\w[^\\/%]*", path):  # a model name, or "I/O"
            return match[0]
        return "<path>" + re.sub(r"^( [A-Z]\w*)+", "", rest)  # as in "D:/Jane Doe"

    # From the first word with a slash to the last, within one clause: names may contain spaces.
    clause = r'(?:(?!: )[^"\n])*'
    word = r'(?:(?!: )[^\s"])*'
    pattern = rf'(?i)(?<![^\s"])({word}{slash}(?:{clause}{slash})?{word})({clause})'
    return re.sub(pattern, redact_match, text[:1000])


def format_reason(result: CaseResult) -> str:
    return f"{result.reason}: {redact_paths(result.detail)}" if result.detail else result.reason


# ---- The rule and the outcome


def format_rule(rule: Rule) -> str:
    parts = list(dict.fromkeys(constraint.description for constraint in rule.constraints))
    if rule.criteria.licenses:
        parts.append(f"licence {' or '.join(rule.criteria.licenses)}")
    return f"Required: {', '.join(parts)}. Tie-break: {rule.criteria.tie_break}."


def format_violations(rule: Rule, violated: Sequence[Constraint], metrics: Metrics) -> str:
    """Return the verdicts for the `violated` constraints, with the recalls and the coverage."""
    details = []
    for constraint in violated:
        if constraint.violation is Violation.COVERAGE:
            details.append(f"answered {constraint.format_counts(metrics)}")
        elif constraint.violation is Violation.RECALL:
            detail = f"{constraint.name}: {constraint.format_counts(metrics)}"
            case_count = constraint.measure(metrics._replace(answered=rule.case_counts)).total
            if abstained_count := case_count - constraint.measure(metrics).total:
                detail += f", with {abstained_count} more not answered"
            details.append(detail)
    verdicts = join_words(dict.fromkeys(constraint.violation for constraint in violated))
    return f"{verdicts} ({truncate('; '.join(details), 300)})" if details else verdicts


def format_shortfall(rule: Rule, best: EvaluationResult) -> str:
    """Return the figures of `best` and the constraints that it violates."""
    accuracy = best.observed.accuracy
    subject = f"{best.configuration}:"
    if threshold := best.variant.min_confidence:
        subject = (
            f"{best.configuration} with min_confidence {threshold}: it answers "
            f"{best.observed.coverage} cases, and gets"
        )
    return (
        f"The best is {subject} {accuracy} correct, "
        f"{format_accuracy(*accuracy, rule.accuracy.threshold)}. Its verdict: "
        f"{format_violations(rule, rule.find_violated(best.optimistic), best.optimistic)}."
    )


def format_choice(selection: Selection, chosen: EvaluationResult, scope: str) -> str:
    """Return the summary for `chosen`. `scope` says among which candidates, if not all."""
    choice = str(chosen.configuration)
    metrics = chosen.measure_results(chosen.held_out)
    accuracy = format_accuracy(*metrics.accuracy, selection.rule.accuracy.threshold)
    figures = f"got {metrics.accuracy}, {accuracy}"
    if threshold := chosen.variant.min_confidence:
        choice += f" with min_confidence {threshold}"
        coverage = format_percent(*metrics.coverage, selection.rule.coverage.threshold)
        figures = f"answered {metrics.coverage} ({coverage}) and {figures}"
    required = format_fraction(round(selection.rule.accuracy.threshold, 4))

    match validate_choice(selection):
        case "confirmed":
            sentence = (
                f"Use {choice}{scope and ', chosen' + scope}: on held-out cases it {figures}."
            )
            low, _ = compute_wilson_interval(*metrics.accuracy)
            if low < selection.rule.accuracy.threshold:
                sentence += (
                    f" That meets the required {required}, but the true accuracy may be lower."
                )
            return sentence
        case "inconclusive":
            return (
                f"The held-out cases do not confirm the choice of {choice}{scope}: it {figures}, "
                f"and {required} is required. The difference could be chance. Import more "
                "labelled rows, or lower the required accuracy."
            )
        case "contradicted":
            return (
                f"The held-out cases contradict the choice of {choice}{scope} "
                f"({'; '.join(find_contradictions(selection))}). In all it {figures}. "
                "Do not ship it yet: `show --held-out` lists the errors."
            )
        case "pending":
            pending_count = len(chosen.held_out) - metrics.coverage.total
            return (
                f"The choice of {choice}{scope} is not confirmed yet: {pending_count} of "
                f"{len(chosen.held_out)} held-out cases are pending. Run `record`."
            )
    return f"Use {choice}{scope and ', chosen' + scope}. No held-out case validates this choice."


def format_outcome(selection: Selection) -> str:
    admitted_count = len({result.candidate for result in selection.admitted})
    admitted = Proportion(admitted_count, len(selection.task.candidates))
    scope = f" among the {admitted} candidates that could compete" if admitted.fraction < 1 else ""
    if selection.chosen:
        return format_choice(selection, selection.chosen, scope)
    if len(selection.possible_choices) > 4:
        count = sum(map(bool, selection.possible_choices))
        return f"Undecided: {count} configurations could still win."
    if not selection.is_decided:
        choices = [choice or "no model" for choice in selection.possible_choices]
        return f"Undecided: it could still be {join_words(choices, 'or')}."
    sentence = f"No model qualifies{scope}."
    if best := find_best(selection):
        sentence += " " + format_shortfall(selection.rule, best)
    elif any(result.is_biased for result in selection.admitted):
        sentence += " Stopping early hides which comes closest; a plain `record` shows it."
    return sentence


# ---- Hints

SubjectHints = Iterator[tuple[object, str]]  # what a hint is about, and its text
THINKING_HINT = 'A model that must think, such as gpt-oss, needs "think": "low".'
CONFIDENCE_HINT = (
    'Logprobs must cover the whole reply. A draft model omits them: put "draft_num_predict": 0 in '
    "options. So does a character that spans tokens: use ASCII labels. Update Ollama if it sends "
    "none. Then run `record`, or do without a threshold."
)
HINTS = {
    Reason.MISSPELLED: 'Try "structured": "label", or examples.',
    Reason.INVALID_VALUE: "Show the valid form in examples, or in a schema through structured.",
    Reason.INVALID_JSON: 'Set "structured": true, or show the form in examples.',
    Reason.SCHEMA_IGNORED: "Ollama ignores it for some models. Update Ollama, or pin a GGUF build.",
    Reason.ABORTED: "Try examples, or a repeat_penalty in options.",
    Reason.OUTPUT_LIMIT: "Request a shorter reply, or raise output_tokens.",
    Reason.WHITESPACE_LOOP: "Try examples, or a GGUF build: MLX can do this under a schema.",
    Reason.THINKING_LIMIT: f"Raise output_tokens. {THINKING_HINT}",
    Reason.ONLY_THINKING: f"{THINKING_HINT} Or try an instruct build of it.",
    Reason.EMPTY: f"{THINKING_HINT} Otherwise check any stop option.",
    Reason.TOOL_CALL: "Request a plain answer.",
    Reason.TIMED_OUT: "No reply came within reply_ceiling_ms; raise that timeout to wait longer.",
    Reason.PROMPT_TOO_LONG: "Raise context_tokens (for a decision model, the server's context "
    "length), or lower max_report_characters.",
    Reason.REQUEST_FAILED: "It failed twice. Fix the server, then run `record --again TAG`.",
    Reason.NO_CONFIDENCE: CONFIDENCE_HINT,
}


def merge_hints(hints: SubjectHints) -> list[str]:
    """Return one line for each distinct text in `hints`, which names all its subjects."""
    groups = group_by(dict.fromkeys(hints), operator.itemgetter(1))
    return [f"{join_words(dict(group))}: {text}" for text, group in groups.items()]


def hint_too_few_cases(rule: Rule) -> Strings:
    if rule.accuracy.count_required(rule.case_count) > rule.case_count:
        yield (
            f"No model can qualify yet: {format_count(rule.case_count, 'development case')} cannot "
            "show the accuracy_target, which takes "
            f"{compute_sample_size(rule.accuracy.threshold, Fraction(1))} even if all are "
            "correct. Add cases, or set development_passes_required instead."
        )


def hint_missing_evidence(selection: Selection) -> SubjectHints:
    """Yield what is pending for each configuration that could still be chosen."""
    for configuration in filter(None, selection.possible_choices):
        result = selection.results[configuration]
        reasons = {each.reason for each in result.development if not each.is_resolved}
        if not reasons:
            if selection.rule.uses_memory and result.pessimistic.memory_mb == math.inf:
                hint = "Run `record --again`, or leave memory out of the rule."
                yield configuration, f"memory is unknown, as Ollama did not report it. {hint}"
        elif result.unavailable_reason and reasons != {Reason.NOT_GRADED}:
            hint = f"Then run `record`. Or remove it with `pin --remove {configuration.tag}`."
            yield configuration.tag, f"cases are pending, but {result.unavailable_reason}. {hint}"
        elif missing := sorted(reasons & {Reason.NOT_RECORDED, Reason.NOT_GRADED}):
            yield configuration, f"some cases are {join_words(missing, 'or')}. Run `record`."


def hint_deployment(chosen: EvaluationResult) -> Strings:
    if chosen.unavailable_reason:
        yield f"Its results stand, but it cannot be used as it is: {chosen.unavailable_reason}."
    limit = chosen.variant.max_report_characters or math.inf
    if count := sum(len(case.report) > limit for case in chosen.task.cases):
        yield (
            f"max_report_characters truncated {format_count(count, 'case')} to {limit} "
            "characters. Have your application truncate its texts there too."
        )


def hint_failure_reasons(selection: Selection) -> SubjectHints:
    """Yield each reason that has a hint. Of a loser's fails, only one that explains most."""
    for result in selection.admitted:
        blocking = [r for r in result.held_out if result is selection.chosen and not r.is_resolved]
        counts = Counter(
            (r.status, r.reason, r.reason if r.status is Status.FAIL else format_reason(r))
            for r in result.development + blocking
            if r.reason in HINTS
        )
        correct_count, answered_count = result.observed.accuracy
        for (status, reason, text), count in counts.items():
            is_minor = 2 * count <= answered_count - correct_count
            hint = HINTS[reason]
            if status is Status.PENDING and reason is not Reason.NO_CONFIDENCE:
                hint = "The next `record` retries."
            if status is not Status.FAIL or not is_minor or result is selection.chosen:
                subject = f"{format_count(count, 'case')} of {result.configuration}"
                yield subject, f"{truncate(text, 300)}. {hint}"


def hint_ignored_settings(selection: Selection) -> SubjectHints:
    """Yield where a model's replies show that `think` or the order of fields was ignored."""
    names = [field.name for field in selection.task.requirements.schema.fields]
    for result in selection.admitted:
        replies = [each.stored.reply for each in result.development if each.stored]
        replies = [reply for reply in replies if not reply.failure]
        if not replies:
            continue
        has_thinking = any(reply.thinking.strip() or "<think>" in reply.text for reply in replies)
        if has_thinking and not result.variant.think:
            hint = 'Give it a token budget with "think": "low", or pin an instruct build.'
            yield result.configuration, f"thinks although think is false. {hint}"
        if result.variant.think and not has_thinking:
            hint = "Examples show answers without thinking: try it without them."
            yield result.configuration, f"never thought, although think is set. {hint}"
        keys = [key for key in re.findall(r'"([^"]+)"\s*:', replies[0].text) if key in names]
        if keys == sorted(names) != names:
            hint = "Sort the fields by name, so that the prompt shows that order too."
            yield result.configuration, f"Ollama made it give the fields sorted. {hint}"


def hint_other_models(selection: Selection) -> Strings:
    others = {*run.others_loaded for result in selection.admitted for run in result.runs}
    if others and selection.rule.uses_latency:
        yield (
            f"{join_words(sorted(others))} stayed loaded, and may have slowed the replies. "
            "Stop other models, then run `record --again`."
        )


# ---- Suggesting a confidence threshold

MIN_SUGGESTED_COVERAGE = 0.2  # unless answered_share_floor is set


class ThresholdTrial(NamedTuple):
    result: EvaluationResult
    threshold: float
    metrics: Metrics
    violated: list[Constraint]


def compute_confidence_p_value(result: EvaluationResult) -> float:
    """Return the p-value that correct replies have higher confidence than incorrect ones."""
    confidences: dict[bool, list[float]] = {True: [], False: []}
    for each in result.development:
        confidences[each.status is Status.PASS].append(each.confidence or 0)
    return compute_rank_p_value(confidences[True], confidences[False])


def add_margin(accuracy: Constraint, case_count: int) -> Constraint:
    """Return `accuracy` raised by one standard error, so that held-out cases usually confirm it."""
    if accuracy.uses_interval:  # which is a larger margin already
        return accuracy
    standard_error = math.sqrt(accuracy.threshold * (1 - accuracy.threshold) / case_count)
    return accuracy._replace(
        threshold=min(accuracy.threshold + Fraction(standard_error), Fraction(1))
    )


def try_thresholds(rule: Rule, result: EvaluationResult) -> Iterator[ThresholdTrial]:
    """Yield each recorded confidence that could be the best threshold, and last the threshold 0."""
    results = [each._replace(abstained=False) for each in result.development]
    by_confidence = group_by(results, lambda each: each.confidence or 0)
    thresholds = sorted(by_confidence.keys() - {0}, reverse=True)
    accumulator = result.accumulate_results([])
    for threshold, next_lower in itertools.pairwise([*thresholds, 0, None]):
        for each in by_confidence.get(threshold or 0, ()):
            accumulator.add_result(each)
        if next_lower and all(each.is_correct for each in by_confidence[next_lower]):
            continue  # the next threshold only adds correct answers
        counts = accumulator.compute_metrics(Bound.OBSERVED)
        coverage = Proportion(counts.accuracy.total, len(results))
        metrics = result.pessimistic._replace(
            correct=counts.correct, answered=counts.answered, coverage=coverage
        )
        accuracy = add_margin(rule.accuracy, coverage.hits) if threshold else rule.accuracy
        violated = [c for c in (accuracy, *rule.constraints[1:]) if not c.is_met(metrics)]
        yield ThresholdTrial(result, threshold or 0, metrics, violated)


def list_inaccurate(selection: Selection) -> list[EvaluationResult]:
    """Return the complete results that miss a minimum, which a threshold could change."""
    return [
        result
        for result in selection.admitted
        if result.is_complete
        and not all(c.is_met(result.observed) for c in selection.rule.minimums)
    ]


def has_confidences(result: EvaluationResult) -> bool:
    return all(each.confidence is not None for each in result.development)


def hint_missing_confidences(selection: Selection) -> Strings:
    results = [result for result in list_inaccurate(selection) if not has_confidences(result)]
    if any(result.variant.min_confidence is None for result in results):
        yield 'To let models abstain, add "min_confidence": 0 and run `record`.'
    elif results:
        names = join_words(result.configuration for result in results)
        yield f"{names}: no threshold was tried, as a reply has no confidence. {CONFIDENCE_HINT}"


def format_suggestion(rule: Rule, trial: ThresholdTrial) -> tuple[str, list[str]]:
    """Return the hint for a `trial` that qualifies, and the lines to paste."""
    low, _ = compute_wilson_interval(*trial.metrics.coverage)  # other cases will differ a little
    keys: JsonObject = {
        "min_confidence": trial.threshold,
        "answered_share_floor": rule.criteria.answered_share_floor or max(int(low * 100), 1) / 100,
    }
    if isinstance(count := rule.criteria.development_passes_required, int) and count:
        keys["development_passes_required"] = format_required_accuracy(count, rule.case_count)
    location = REQUIREMENTS
    if "min_confidence" in trial.result.variant.overridden_keys:
        location += " (min_confidence in that variant)"
    hint = (
        f"{trial.result.configuration} would qualify with another confidence threshold: it would "
        f"answer {format_percent(*trial.metrics.coverage)} of the cases, and get "
        f"{trial.metrics.accuracy} correct. Put these lines in {location}, in place of any with "
        "the same key, and run `record`, which reuses its replies:"
    )
    return hint, [f'"{key}": {to_json(keys[key])},' for key in keys]


def suggest_threshold(selection: Selection) -> tuple[str, list[str]]:
    """Return a hint on the threshold that gives most correct answers, and any lines to paste."""
    results = list(filter(has_confidences, list_inaccurate(selection)))
    if not results:
        return "", []

    requirements = selection.task.requirements
    min_coverage = requirements.criteria.answered_share_floor or MIN_SUGGESTED_COVERAGE
    criteria = requirements.criteria._replace(answered_share_floor=min_coverage)
    rule = Rule(requirements._replace(criteria=criteria), selection.task.development)
    trials: list[ThresholdTrial] = []
    for result in results:
        if compute_confidence_p_value(result) <= SIGNIFICANCE_LEVEL / len(results):
            trials += try_thresholds(rule, result)
        elif result.variant.min_confidence:  # it may qualify without its threshold
            trials += [
                t for t in try_thresholds(rule, result) if not t.threshold and not t.violated
            ]
    if not trials:
        return "No threshold helps: correct replies are not significantly more confident.", []

    def compute_distance(trial: ThresholdTrial) -> tuple[bool, int, int]:
        is_inaccurate = any(each.violation is Violation.ACCURACY for each in trial.violated)
        return is_inaccurate, len(trial.violated), -trial.metrics.accuracy.hits

    best = min(trials, key=compute_distance)
    if not best.violated:
        return format_suggestion(selection.rule, best)
    return (
        "No threshold helps. The closest, if accuracy must have a safety margin, is "
        f"{best.result.configuration} with min_confidence {best.threshold}: "
        f"{format_violations(rule, best.violated, best.metrics)}."
    ), []


# ---- All of the prose


class Summary(NamedTuple):
    """The prose of a decision."""

    outcome: str
    rule: str
    hints: list[str]
    snippet: Sequence[str] = ()  # lines to paste, which the last hint introduces

    def serialize(self) -> JsonObject:
        return {"summary": self.outcome, "rule": self.rule, "notes": [*self.hints, *self.snippet]}


def summarize_selection(selection: Selection) -> Summary:
    rule = selection.rule
    blockers = list(hint_too_few_cases(rule))
    hints = merge_hints(hint_ignored_settings(selection))
    hints += merge_hints(hint_failure_reasons(selection))
    hints += hint_other_models(selection)
    snippet: list[str] = []
    best = find_best(selection)
    if selection.chosen:
        hints += hint_deployment(selection.chosen)
    elif not selection.is_decided:
        blockers += merge_hints(hint_missing_evidence(selection))
    elif best and not blockers:
        if not all(constraint.is_met(best.optimistic) for constraint in rule.minimums):
            hints.append(f"`show {best.candidate.tag}` lists its errors; use them on the prompt.")
        hints += hint_missing_confidences(selection)
        hint, snippet = suggest_threshold(selection)
        hints += filter(None, [hint])
    return Summary(format_outcome(selection), format_rule(rule), blockers + hints, snippet)


# ==== Rendering ===================================================================================

BOLD = "1"
GREEN = "1;32"
RED = "1;31"
YELLOW = "1;33"
COST_HEADINGS = ("median", "p90", "memory", "download", "ran on")
PLOT_WIDTHS = range(22, 53)
MAX_BREAKDOWN_ITEMS = 12


def escape_controls(text: str) -> str:
    """Return `text` with escapes for what could control a terminal or fail to encode."""
    unsafe = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


class Terminal(NamedTuple):
    width: int
    has_color: bool = False

    def wrap_text(self, text: str, prefix: str = "", indent: str | None = None) -> str:
        """Return `text` wrapped after `prefix`. Later lines align with it, or take `indent`."""
        return textwrap.fill(
            escape_controls(text),
            self.width,
            initial_indent=prefix,
            subsequent_indent=" " * len(prefix) if indent is None else indent,
            break_long_words=False,
            break_on_hyphens=False,  # tags contain them
        )

    def colorize_text(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.has_color else text

    def render_table(self, rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
        """Return `rows` with each column aligned < or >. If too wide, wrap after the first."""
        rows = [list(map(escape_controls, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        fits = sum(widths) + 2 * len(widths) <= self.width
        lines = []
        for row in rows:
            columns = zip(row, alignments, widths, strict=True)
            name, *cells = [f"{cell:{alignment}{width}}" for cell, alignment, width in columns]
            name = name + "  " if fits else row[0] + "\n    "
            lines.append(f"  {name}{'  '.join(cells)}".rstrip())
        return lines


def format_verdict(selection: Selection, result: EvaluationResult) -> str:
    if result is selection.chosen:
        return "chosen"
    if violated := selection.rule.find_violated(result.optimistic):
        return violated[0].violation
    if not result.is_complete:
        return "pending" if result.configuration in selection.possible_choices else "cannot win"
    return "memory unknown" if selection.rule.find_violated(result.pessimistic) else "eligible"


def build_quality_rows(selection: Selection) -> list[list[str]]:
    """Return a heading, then a row for each admitted configuration."""
    rows = [["model", "correct", "accuracy (95%)", "verdict"]]
    for result in selection.admitted:
        counts = "{}/{}".format(*result.observed.accuracy)
        if threshold := result.variant.min_confidence:
            counts += f" of {result.resolved_count} at {threshold}"
        if result.is_complete:
            accuracy = format_accuracy(*result.observed.accuracy, selection.rule.accuracy.threshold)
        elif not result.resolved_count:
            counts = accuracy = "-"
        elif result.is_biased:
            can_win = result.configuration in selection.possible_choices
            accuracy = "unfinished" if can_win else "stopped early"
        else:
            accuracy = f"{format_percent(*result.observed.accuracy)} so far"
        verdict = format_verdict(selection, result)
        rows.append([str(result.configuration), counts, accuracy, verdict])
    return rows


def format_device(result: EvaluationResult) -> str:
    fraction = compute_gpu_fraction(result)
    if fraction is None:
        return "-"
    if 0 < fraction < 1:
        return f"{math.floor(fraction * 100)}% GPU"
    return "GPU" if fraction else "CPU"


def build_cost_cells(result: EvaluationResult) -> list[str]:
    p90_ms = round_latency(result, result.observed.p90_ms)
    return [
        format_median(result),
        f"{math.ceil(p90_ms)} ms" if p90_ms else "-",
        format_size(result.accumulator.memory_bytes),
        format_size(result.observed.download_bytes),
        format_device(result),
    ]


def list_exclusions(selection: Selection) -> list[str]:
    lines = merge_hints(
        (result.configuration, f"excluded, as {'; '.join(result.exclusion_reasons)}")
        for result in selection.results.values()
        if result.exclusion_reasons
    )
    used = {configuration.variant for configuration in selection.results}
    skipped = [name for name in selection.rule.variant_names if name not in used]
    return lines + [f"variant {name}: skipped, as no candidate can think" for name in skipped]


def render_interval(required: Fraction, accuracy: Proportion, width: int) -> str:
    """Return a plot such as [--o-|-]. What reaches `required` stands to the right of the |."""
    required_column = max(1, round(required * (width - 2)))

    def compute_column(fraction: Fraction | float) -> int:
        column = round(fraction * (width - 2))
        return column + 1 if fraction >= required else min(column, required_column - 1)

    low, high = map(compute_column, compute_wilson_interval(*accuracy))
    symbols = dict.fromkeys(range(low, high), "-")
    symbols |= {low: "[", high: "]", compute_column(accuracy.fraction): "o", required_column: "|"}
    return "".join(symbols.get(column, " ") for column in range(width))


def render_quality_table(selection: Selection, terminal: Terminal) -> list[str]:
    rows = build_quality_rows(selection)
    lines = terminal.render_table(rows, "<><<")
    width = min(terminal.width - max(map(len, lines)) - 2, max(PLOT_WIDTHS))
    if width in PLOT_WIDTHS and any(result.is_complete for result in selection.admitted):
        rows[0].append("0%" + "| required".center(width - 6) + "100%")
        for row, result in zip(rows[1:], selection.admitted, strict=True):
            accuracy = result.observed.accuracy
            row.append("")
            if result.is_complete and accuracy.total:
                row[-1] = render_interval(selection.rule.accuracy.threshold, accuracy, width)
        lines = terminal.render_table(rows, "<><<<")
    if selection.chosen:
        index = selection.admitted.index(selection.chosen) + 1
        lines[index] = terminal.colorize_text(">" + lines[index][1:], GREEN)
    return lines + [terminal.wrap_text(line, "  ", "    ") for line in list_exclusions(selection)]


def render_cost_table(selection: Selection, terminal: Terminal) -> list[str]:
    started = [result for result in selection.admitted if result.resolved_count]
    rows = [[str(result.configuration), *build_cost_cells(result)] for result in started]
    return terminal.render_table([["model", *COST_HEADINGS], *rows], "<>>>><") if rows else []


def format_breakdown(unit: str, breakdown: Mapping[str, Proportion]) -> str:
    """Return the counts by `unit`, "label" or "field". Of many, return only the weakest."""
    names = list(breakdown)
    if len(names) > MAX_BREAKDOWN_ITEMS:
        unit += f", the weakest {MAX_BREAKDOWN_ITEMS} of {len(names)}"
        names = sorted(names, key=lambda name: breakdown[name].fraction)[:MAX_BREAKDOWN_ITEMS]
    counts = ", ".join("{} {}/{}".format(name, *breakdown[name]) for name in names)
    return f"by {unit}: {counts}."


def format_comparison(pair: JsonObject) -> str:
    first, second = map(Configuration, pair["tags"], pair["variants"], strict=True)
    if not pair["only_first"] and not pair["only_second"]:
        return f"The two most accurate, {first} and {second}, pass the same cases."
    return (
        f"Where the two most accurate differ, {first} is correct in "
        f"{format_count(pair['only_first'], 'case')} and {second} in {pair['only_second']}, "
        f"{format_p_value(pair['p'])}."
    )


def describe_pass(requirements: Requirements) -> str:
    """Return the sentence that says what a pass certifies."""
    schema = requirements.schema
    if schema.grader:
        meaning = f"that {schema.grader} returned True"
    elif schema.is_label_task:
        meaning = FIELD_TYPES["label"].pass_description
    else:
        names = defaultdict(list)
        for field in schema.fields:
            if field.is_list:
                names["all of its items and no others, in any order"].append(field.name)
            for part in field.fields or [field]:
                names[FIELD_TYPES[part.type].pass_description].append(part.name)
        parts = "; ".join(
            f"{', '.join(names[description])}: {description}" for description in names
        )
        meaning = f"that every field matches ({parts})"
    if requirements.criteria.samples > 1:
        meaning += f", in all {requirements.criteria.samples} repeats"
    return f"A pass means {meaning}."


def list_baselines(task: Task) -> Strings:
    """Yield what the development cases give without a language model. The rule ignores these."""
    schema = task.requirements.schema
    majority_count = max(map(len, group_by_answer(schema, task.development)))
    if majority_count > 1:
        yield f"Majority-class baseline: {format_percent(majority_count, len(task.development))}."
    cases = thin_cases(task.development)
    if accuracy := evaluate_classifier(schema, [*cases, *task.requirements.base.examples], cases):
        yield f"TF-IDF baseline, cross-validated: {accuracy}, {format_accuracy(*accuracy)}."


def list_findings(selection: Selection) -> Strings:
    task = selection.task
    if best := find_best(selection):
        for unit, breakdown in compute_breakdowns(best).items():
            if breakdown:
                yield f"{best.configuration} {format_breakdown(unit, breakdown)}"
    if comparison := compare_top_two(selection):
        yield format_comparison(comparison)
    yield describe_pass(task.requirements)
    yield from list_baselines(task)
    runtime = selection.run_log.runtime
    facts = [str(fact) for _, fact in sorted(runtime.machine.items(), reverse=True) if fact != ""]
    machine = runtime.hardware or ", ".join(facts)
    yield f"Recorded with Ollama {runtime.ollama} on {machine}. Memory is as reported by Ollama."


def render_text(selection: Selection, summary: Summary, style: str, terminal: Terminal) -> str:
    """Return the printed result. `style` colours its first paragraph."""
    wrap_text = terminal.wrap_text
    hints = [wrap_text(hint, "- ") for hint in summary.hints]
    hints += [wrap_text(line, "    ") for line in summary.snippet]
    blocks = [
        [terminal.colorize_text(wrap_text(summary.outcome), style)],
        [
            wrap_text(line)
            for line in (selection.task.requirements.application, summary.rule)
            if line
        ],
        render_quality_table(selection, terminal),
        render_cost_table(selection, terminal),
        list(map(wrap_text, list_findings(selection))),
        [terminal.colorize_text(hint, BOLD) for hint in hints],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def escape_markdown(text: str) -> str:
    """Return `text` as literal Markdown. A word that would be a mention or a link becomes code."""
    parts = re.split(r"([^\s`|\\]+)", escape_controls(text))
    for index, part in enumerate(parts):
        if re.search(r"(?i)@\w|://|www\.", part):
            parts[index] = f"`{part}`"
        else:
            part = re.sub(r"[\\`*_\[\]|~#$]", r"\\\g<0>", part)
            parts[index] = part.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return "".join(parts)


def render_markdown_list(items: Iterable[str]) -> str:
    return "\n".join("- " + escape_markdown(item) for item in items)


def render_markdown(selection: Selection, summary: Summary) -> str:
    heading, *qualities = build_quality_rows(selection)
    rows = [[*heading, *COST_HEADINGS], ["--- | --: | --- | --- | --: | --: | --: | --: | ---"]]
    for result, cells in zip(selection.admitted, qualities, strict=True):
        bold = "**" if result is selection.chosen else ""
        cells += build_cost_cells(result)
        rows.append([bold + escape_markdown(cell) + bold for cell in cells])
    blocks = [
        "### " + escape_markdown(selection.task.requirements.application or "Model selection"),
        escape_markdown(summary.outcome),
        escape_markdown(summary.rule),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        render_markdown_list(list_exclusions(selection)),
        *map(escape_markdown, list_findings(selection)),
        render_markdown_list([*summary.hints, *summary.snippet]),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def escape_csv_cell(text: str) -> str:
    """Return `text`, after an apostrophe if a spreadsheet would run it as a formula."""
    text = "\n".join(map(escape_controls, text.split("\n")))
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_predicted(variant: Variant, result: CaseResult) -> str:
    """Return the text of the reply, without the JSON around a structured label."""
    text = result.stored.reply.text if result.stored else ""
    if variant.schema.is_label_task:
        with contextlib.suppress(ValueError):
            text = to_text(variant.parse_reply(text)["answer"])
    return text.strip()


def get_split_name(held_out: bool) -> str:
    return "held-out" if held_out else "development"


def render_csv(selection: Selection) -> str:
    heading = ["id", "set", "report", "expected"]
    rows = [
        [case.id, get_split_name(case.held_out), case.report, to_text(case.expected)]
        for case in selection.task.cases
    ]
    for result in selection.admitted:
        heading += [str(result.configuration), f"{result.configuration} outcome"]
        for row, each in zip(rows, result.development + result.held_out, strict=True):
            status = "handed over" if each.abstained else each.status
            row.append(format_predicted(result.variant, each))
            row.append(status if each.is_correct else f"{status}: {format_reason(each)}")
    for result in selection.admitted:
        heading.append(f"{result.configuration} confidence")
        for row, each in zip(rows, result.development + result.held_out, strict=True):
            confidence = (
                each.confidence
                if each.stored and each.stored.reply.confidence is not None
                else None
            )
            row.append("" if confidence is None else str(confidence))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows(map(escape_csv_cell, row) for row in [heading, *rows])
    return output.getvalue()


# ==== Diagnostics =================================================================================

# ---- show

ERRORS_IN_OVERVIEW = 5
THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
LabelPair = tuple[list[str], list[str]]  # the expected and the predicted labels of one case


def pair_labels(variant: Variant, field: Field, result: CaseResult) -> LabelPair:
    """Return the labels of `field`. Of alternatives, a correct prediction is the expected one."""
    expected = variant.schema.list_answers(result.case.expected)[0][field.name]
    predicted = []
    if result.stored and result.status is not Status.INCOMPLETE:
        with contextlib.suppress(ValueError):
            value = variant.parse_reply(result.stored.reply.text)[field.name]
            predicted = to_list(field.normalize_value(value)) if field.is_valid(value) else []
    return predicted if result.is_correct else to_list(field.normalize_value(expected)), predicted


def render_label_table(
    field: Field, pairs: Sequence[LabelPair], minimums: Mapping[str, Fraction], terminal: Terminal
) -> list[str]:
    """Return precision, recall and F1 for each label of `field`, and macro-F1.

    `minimums` has the minimum recalls by label. Macro-F1 leaves out labels that never occur.
    """
    expected = Counter([*labels for labels, _ in pairs])
    predicted = Counter([*labels for _, labels in pairs])
    hits = Counter([*set(first).intersection(second) for first, second in pairs])
    rows = [
        [
            field.name if field.is_list or field.nullable else "label",
            "precision",
            "recall",
            "F1",
            "cases",
        ]
    ]
    f1_scores = []
    for label in field.labels:
        precision = format_percent(hits[label], predicted[label])
        minimum = minimums.get(label) or minimums.get(f"{field.name}: {label}", Fraction(0))
        recall = format_percent(hits[label], expected[label], minimum)
        f1_text = "-"
        if occurrences := expected[label] + predicted[label]:
            f1_scores.append(2 * hits[label] / occurrences)
            f1_text = f"{f1_scores[-1]:.2f}"
        rows.append([label, precision, recall, f1_text, str(expected[label])])
    if f1_scores:
        rows.append(["macro-F1", "", "", f"{sum(f1_scores) / len(f1_scores):.2f}", ""])
    return terminal.render_table(rows, "<>>>>")


def render_confusion_matrix(
    labels: Sequence[str], pairs: Iterable[LabelPair], terminal: Terminal
) -> list[str]:
    """Return the matrix, or nothing if it is wider than `terminal`."""
    matrix = Counter((*expected, *predicted) for expected, predicted in pairs)
    rows = [["expected \\ predicted", *labels, "other"]]
    for label in labels:
        counts = [matrix[label, predicted] for predicted in labels] + [matrix[label,]]
        rows.append([label, *map(str, counts)])
    lines = terminal.render_table(rows, "<".ljust(len(rows[0]), ">"))
    return ["", *lines] if max(map(len, lines)) <= terminal.width else []


def render_threshold_table(
    rule: Rule, results: Sequence[CaseResult], terminal: Terminal
) -> list[str]:
    if not any(result.confidence for result in results):
        return []
    rows = [["min_confidence", "coverage", "accuracy (95%)"]]
    for threshold in 0, *THRESHOLDS:
        passes = [result.is_correct for result in results if (result.confidence or 0) >= threshold]
        coverage = format_percent(len(passes), len(results), rule.coverage.threshold)
        accuracy = format_accuracy(sum(passes), len(passes), rule.accuracy.threshold)
        rows.append([str(threshold), coverage, accuracy])
    return ["", *terminal.render_table(rows, "<><")]


def list_item_errors(mismatch: Mismatch) -> list[tuple[str, Json]]:
    """Return each item of a list field that is "missing" or "extra"."""
    field, predicted, expected = mismatch
    if not field.is_list or not field.is_valid(predicted):
        return []
    predicted = field.normalize_value(predicted)
    expected = field.normalize_value(expected)
    missing = [("missing", item) for item in field.find_unmatched(expected, predicted)]
    return missing + [("extra", item) for item in field.find_unmatched(predicted, expected)]


def categorize_mismatch(mismatch: Mismatch) -> list[str]:
    """Return descriptions of `mismatch` that are general enough to count across cases."""
    field, predicted, expected = mismatch
    if errors := list_item_errors(mismatch):
        return [f"{kind} {item if field.labels else 'item'}" for kind, item in errors]
    if is_null(predicted):
        return ["left null"]
    if is_null(expected):
        return ["a value where null is expected"]
    if field.labels:
        return [f"{to_text(expected)} predicted as {quote(predicted)}"]
    return ["incorrect value"]


def describe_mismatch(mismatch: Mismatch) -> list[str]:
    lines = [f"{kind} {quote(item, 200)}" for kind, item in list_item_errors(mismatch)]
    return lines or [f"expected {quote(mismatch.expected)}, predicted {quote(mismatch.predicted)}"]


def format_mismatches(
    schema: AnswerSchema, result: CaseResult, describe: Callable[[Mismatch], list[str]]
) -> list[str]:
    """Return the lines that `describe` gives for each mismatch, after the name of its field."""
    return [
        line if schema.is_label_task else f"{mismatch.field.name}: {line}"
        for mismatch in result.mismatches
        for line in describe(mismatch)
    ]


def format_excerpt(text: str) -> str:
    return truncate(" ".join(text.split()), 300)


def list_error_details(schema: AnswerSchema, result: CaseResult) -> Strings:
    reply = result.stored.reply if result.stored else Reply("", "", 0)
    if result.case.images:
        yield f"images: {', '.join(result.case.images)}"
    if reply.thinking:
        yield f"thinking: {format_excerpt(reply.thinking)}"
    if result.confidence:
        yield f"confidence: {result.confidence}"
    yield from format_mismatches(schema, result, describe_mismatch) or [
        f"expected {quote(result.case.expected, 200)}, "
        f"got {format_excerpt(reply.text) or 'nothing'} ({format_reason(result)})"
    ]


def render_errors(
    rule: Rule, result: EvaluationResult, held_out: bool, limit: int | None, terminal: Terminal
) -> Strings:
    """Yield the lines of `show` for one split, abstentions included, with up to `limit` errors."""
    schema = result.variant.schema
    split = result.held_out if held_out else result.development
    resolved = [each._replace(abstained=False) for each in split if each.is_resolved]
    errors = [each for each in resolved if not each.is_correct]
    errors.sort(key=lambda each: each.confidence or 0, reverse=True)  # these are often mislabelled

    accuracy = Proportion(len(resolved) - len(errors), len(resolved))
    title = f"{result.configuration}: {accuracy} {get_split_name(held_out)} cases correct"
    if result.is_biased and not held_out:
        title += " (partial, and --stop-early runs the hard ones first)"
    elif len(resolved) < len(split):
        title += f", with {len(split) - len(resolved)} pending"
    if waiting := result.run_log.unconfirmed.get(normalize_tag(result.candidate.tag)):
        title += (
            f"; {format_count(len(waiting), 'more response')} will count once a running or "
            "resumed `record` has confirmed the model's digest"
        )
    title = terminal.wrap_text("; ".join([title, *result.exclusion_reasons]))
    yield terminal.colorize_text(title, BOLD)
    if fields := count_by_field(schema, resolved):
        yield terminal.wrap_text(f"Correct {format_breakdown('field', fields)}", "  ")
    for field in schema.graded_fields if resolved else ():
        if field.labels:
            pairs = [pair_labels(result.variant, field, each) for each in resolved]
            minimums = {
                c.name: c.threshold for c in rule.minimums if c.violation is Violation.RECALL
            }
            yield from render_label_table(field, pairs, minimums, terminal)
            if schema.is_label_task:
                yield from render_confusion_matrix(field.labels, pairs, terminal)
    yield from render_threshold_table(rule, resolved, terminal)
    if errors:
        yield ""
    categories: Counter[str] = Counter()
    for each in errors:
        lines = format_mismatches(schema, each, categorize_mismatch)
        categories.update(lines or [format_reason(each)])
    for category, count in categories.most_common(limit or 20):
        yield terminal.wrap_text(category, f"  {count:5} x ")
    for each in errors[:limit]:
        yield terminal.wrap_text(
            format_excerpt(f"[{each.case.id}] {each.case.report}"), "  ", "    "
        )
        for detail in list_error_details(schema, each):
            yield terminal.wrap_text(detail, "      ", "        ")
    if limit and len(errors) > limit:
        yield f"  Name one model and variant to see all {len(errors)} errors."


# ---- --check and compare


def list_differences(old: Json, new: Json, path: str = "") -> Strings:
    """Yield `path: old -> new` for each location where two JSON values differ."""
    if old == new:
        return
    if isinstance(old or new, list) and path.endswith(("history", "examples", "messages")):
        yield f"{path}: edited ({len(to_list(old or []))} -> {len(to_list(new or []))} entries)"
    elif is_object(old) and is_object(new):
        for name in old | new:
            yield from list_differences(old.get(name), new.get(name), f"{path}.{name}".lstrip("."))
    elif OBJECTS.is_valid(old) and OBJECTS.is_valid(new):
        for index, (first, second) in enumerate(itertools.zip_longest(old, new)):
            yield from list_differences(first, second, f"{path}[{index}]")
    else:
        if STRINGS.is_valid(old) and STRINGS.is_valid(new) and quote(old) == quote(new):
            old, new = map(" ".join, (old, new))  # they differ only beyond what is quoted
        if isinstance(old, str) and isinstance(new, str) and old != new:
            while old[:45] == new[:45]:  # skip to where they differ
                old = "..." + old[23:]
                new = "..." + new[23:]
        yield f"{path}: {quote(old)} -> {quote(new)}"


class SavedSelection(NamedTuple):
    """A selection, with what identifies the files that it was read from."""

    selection: Selection
    requirements_json: JsonObject
    input_hashes: dict[str, str]


def collect_inputs(saved: SavedSelection) -> JsonObject:
    """Return everything that can change a result, by the name under which `compare` lists it."""
    task = saved.selection.task
    run_log = saved.selection.run_log
    inputs: JsonObject = saved.requirements_json | {"application": None, "options": None}
    inputs |= {f"options.{name}": value for name, value in task.requirements.base.options.items()}
    if task.grader_hash:
        inputs["grader"] += f", code {hash_json([task.grader_hash, run_log.grader_imports])[:8]}"
    inputs["candidates"] = {
        normalize_tag(c.tag): [c.digest[:12], c.card_license, c.license_reviewed]
        for c in task.candidates
    }
    inputs["Ollama version"] = run_log.runtime.ollama
    inputs["machine"] = {**run_log.runtime.machine, "hardware": run_log.runtime.hardware}
    return inputs


def compare_cases(before: Task, after: Task) -> list[str]:
    """Return one line that counts the changes to the cases, or none."""
    old = {hash_input(case): case for case in before.cases}
    new = {hash_input(case): case for case in after.cases}
    shared = [(old[key], new[key]) for key in old.keys() & new]
    counts = {
        "added": len(new) - len(shared),
        "removed": len(old) - len(shared),
        "relabelled": sum(first.expected != second.expected for first, second in shared),
        "moved to the other split": sum(a.held_out != b.held_out for a, b in shared),
    }
    changes = ", ".join(f"{count} {change}" for change, count in counts.items() if count)
    return [f"cases: {changes}"] if changes else []


def compare_results(first: EvaluationResult, second: EvaluationResult) -> str:
    """Return the change from `first` to `second`, on the development cases that both resolved."""
    by_input = {hash_input(each.case): each for each in first.development if each.is_resolved}
    after = [r for r in second.development if r.is_resolved and hash_input(r.case) in by_input]
    before = [by_input[hash_input(each.case)] for each in after]
    lost, gained = count_discordant(before, after)
    accuracies = first.measure_results(before).accuracy, second.measure_results(after).accuracy
    counts = " -> ".join(str(accuracy.hits) for accuracy in accuracies) + " correct of"
    if any(accuracy.total < len(after) for accuracy in accuracies):
        counts = "{} -> {} answered cases correct, in".format(*accuracies)
    change = f"{gained} gained and {lost} lost"
    if first.is_biased or second.is_biased:
        change += ", in a sample that stopping early biased"
    elif gained or lost:
        change += f", {format_p_value(compute_mcnemar_p_value(lost, gained))}"
    title = " -> ".join(dict.fromkeys([str(first.configuration), str(second.configuration)]))
    return (
        f"{title}: {counts} {format_count(len(after), 'case')}; {change}. "
        f"Median {format_median(first)} -> {format_median(second)}."
    )


def compare_selections(before: SavedSelection, after: SavedSelection) -> dict[str, list[str]]:
    """Return the output of `compare`, as lines by heading."""
    old_inputs = collect_inputs(before)
    new_inputs = collect_inputs(after)
    case_changes = compare_cases(before.selection.task, after.selection.task)
    differences = [*list_differences(old_inputs, new_inputs), *case_changes]
    for tag in old_inputs["candidates"].keys() - new_inputs["candidates"]:
        del old_inputs["candidates"][tag]  # a removed candidate changes no other's result
    change_count = sum(old_inputs.get(k) != new_inputs.get(k) for k in old_inputs | new_inputs)
    change_count += len(case_changes)
    heading = "Inputs that differ"
    if change_count > 1:
        heading = f"{change_count} inputs differ, so no one of them can take the credit"

    old = before.selection
    new = after.selection
    pairs = [(find_best(old), find_best(new))]
    for configuration, result in new.results.items():
        without_variant = old.results.get(Configuration(configuration.tag, ""))
        pairs.append((old.results.get(configuration, without_variant), result))
    lines = [compare_results(a, b) for a, b in pairs if a and b and a.runs and b.runs]
    return {
        heading: differences or ["none"],
        "Results": list(dict.fromkeys(lines)) or ["no model was run in both"],
        "Outcome": [f"Before: {format_outcome(old)}", f"Now: {format_outcome(new)}"],
    }


# ==== Table reader ================================================================================
#
# What has only one reading is read. The rest is refused, with the cause and the next step.

Row = dict[str, Json]  # cells by column; a row that ends early lacks its last columns
TEXT_COLUMNS = ("report", "input", "text", "title")
ANSWER_COLUMNS = ("expected", "label", "target", "answer")
IMAGE_COLUMNS = ("image", "images")
HEADER_SEARCH_ROWS = 20
NO_SEPARATOR = "\x1f"  # for a table of one column, whose texts may contain any punctuation
TOO_MANY_ROWS = f"more than {MAX_CASES:,} rows. Save a part of the file, and import that."


class ImportFlags(NamedTuple):
    """The flags of `import`. Those with a validator are stored in the development file."""

    report: StringList = ()
    expected: StringList = ()
    id: Annotated[str | None, STRING] = None
    images: Annotated[str | None, STRING] = None
    held_out: Annotated[float, FRACTION] = 0.25
    sample: OptionalCount = None  # stored as `ImportState.sample_rate`
    clip: Boolean = False
    any_of: StringList = ()
    types: StringList = ()  # each as COLUMN=TYPE
    empty: String = ""
    separators: StringList = ()  # each as COLUMN=MARK
    all_of: Sequence[str] = ()
    no_header: bool = False
    encoding: str = "utf-8"
    examples: int | None = None
    update: bool = False


class Table(NamedTuple):
    columns: list[str]
    rows: dict[int, Row]  # by the row number that a spreadsheet or editor shows
    rows_above_header: Sequence[int] = ()
    has_header: bool = True

    def list_cells(self, column: str) -> list[Json]:
        return [row.get(column) for row in self.rows.values()]


def format_rows(numbers: Collection[int]) -> str:
    text = ", ".join(map(str, sorted(numbers)[:30]))
    if len(numbers) > 30:
        text += f" and {len(numbers) - 30} more"
    return f"row {text}" if len(numbers) == 1 else f"rows {text}"


def reject_rows(numbers: Collection[int], message: str) -> None:
    """Raise a UserError with `message` if there are any row `numbers`."""
    if numbers:
        raise UserError(f"{format_rows(numbers)}: {message}")


def iterate_lines(text: str) -> Strings:
    """Yield lines lazily, so that a huge file is refused before it fills the memory."""
    return (match[0] for match in re.finditer(".*\n|.+", text))


def number_rows[T](rows: Iterable[T], has_content: Callable[[T], object]) -> dict[int, T]:
    """Return the non-empty `rows` by number, up to enough to detect that there are too many."""
    filled = ((number, row) for number, row in enumerate(rows, 1) if has_content(row))
    return dict(itertools.islice(filled, MAX_CASES + HEADER_SEARCH_ROWS + 1))


def has_text(cells: Iterable[str]) -> bool:
    return bool("".join(cells).strip())


def is_object_list(cell: object) -> bool:
    return bool(cell and OBJECTS.is_valid(cell))


# ---- CSV and TSV


def split_tsv_line(line: str) -> list[str]:
    """Return the cells of `line`, a whole row. A quote is text unless it encloses its cell."""
    cells = [cell.strip() for cell in line.split("\t")]
    is_quoted = re.compile(r'"([^"]|"")*"').fullmatch
    return [cell[1:-1].replace('""', '"') if is_quoted(cell) else cell for cell in cells]


def read_first_rows(text: str, separator: str) -> dict[int, list[str]]:
    lines = iterate_lines(text[:MB])
    rows: Iterator[list[str]] = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    if separator == "\t":
        rows = map(split_tsv_line, lines)
    return number_rows(itertools.islice(rows, HEADER_SEARCH_ROWS), has_text)


def find_header(text: str, names: Collection[str]) -> tuple[str, int | None]:
    """Return the separator, and the number of the first row that has some of the column `names`."""
    # On a tie the comma comes last: texts contain it often, and the others seldom.
    first_rows = {
        separator: read_first_rows(text, separator) for separator in "\t;|," + NO_SEPARATOR
    }
    numbers = range(1, HEADER_SEARCH_ROWS + 1)
    for minimum, number, separator in itertools.product((2, 1), numbers, first_rows):
        cells = set(map(normalize_text, first_rows[separator].get(number, []))) - {""}
        if len(cells) > 1 and len(cells.intersection(names)) >= minimum:
            return separator, number
    first_row = next(iter(first_rows[NO_SEPARATOR].values()), [""])
    if normalize_text(first_row[0]) in names:
        return NO_SEPARATOR, min(first_rows[NO_SEPARATOR])

    def count_equal_widths(separator: str) -> int:
        widths = Counter(len(row) for row in first_rows[separator].values() if len(row) > 1)
        return max(widths.values(), default=0)

    return max(first_rows, key=count_equal_widths), None


def has_multiline_cell(lines: Sequence[str]) -> bool:
    """Return whether one of the TSV `lines` has a quote and an unusual number of cells."""
    tab_count = find_most_common(line.count("\t") for line in lines)
    return any('"' in line and line.count("\t") != tab_count for line in lines)


def read_csv_rows(text: str, separator: str, header: int) -> Iterator[list[str]]:
    body = itertools.islice(iterate_lines(text), max(header - 1, 0), MAX_CASES + HEADER_SEARCH_ROWS)
    lines = iterate_lines(text)
    if separator == "\t" and not has_multiline_cell(list(filter(str.strip, body))):
        yield from map(split_tsv_line, lines)
        return
    number = 1
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            yield row
            number += 1
    except csv.Error as error:
        raise UserError(f"row {number} has a stray quote ({error}). Correct it.") from None


def format_flag(name: str, value: str) -> str:
    """Return the flag `name` with `value`, quoted for a shell."""
    return f"--{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"


def validate_header(rows: Sequence[list[str]]) -> None:
    """Raise a UserError if the first of `rows` has a long text, a number, or a repeated value."""
    columns = list(zip(*rows, strict=True))
    for cell, *below in columns:
        is_data = cell in below or len(cell) > 60 or parse_number(cell) is not None
        if is_data and cell.strip() and len(columns) > 1:
            flags = "--report and --expected with their names"
            if len(columns) == 2:
                answers, texts = sorted(columns, key=lambda column: len("".join(column[1:])))
                flags = f"{format_flag('report', texts[0])} {format_flag('expected', answers[0])}"
            raise UserError(
                f"there may be no header row: the file begins with {quote(rows[0], 100)}. If that "
                f"is data, add --no-header, and columns go by number. If not, add {flags}"
            )


def validate_single_header(header: list[str], rows: Mapping[int, list[str]]) -> None:
    """Raise a UserError if one of `rows` is a different header, as in concatenated files."""
    names = list(map(normalize_text, header))
    for number, row in rows.items():
        cells = [cell.strip().casefold() for cell in row]
        shared = set(cells).intersection(names) - {""}
        if len(shared) > max(len(cells) / 2, 1) and cells != names:
            raise UserError(
                f"row {number} is another header, {quote(row)}. "
                "Save each part as a file of its own, and import them in turn."
            )


def name_columns(header: Sequence[str]) -> Strings:
    """Yield the names in `header`. An empty or repeated one gets its column number."""
    counts = Counter(map(normalize_text, header))
    for number, cell in enumerate(header, 1):
        name = cell.strip().replace("\n", " ")  # a flag could not name a line break
        is_unique = name and counts[normalize_text(name)] == 1
        yield name if is_unique else f"{name} column {number}".strip()


def read_csv_table(text: str, names: Collection[str], no_header: bool) -> Table:
    csv.field_size_limit(len(text) + 1)
    separator, header_number = find_header(text, names)
    first_rows = read_first_rows(text, separator)
    if not first_rows:
        return Table([], {})
    width = find_most_common(map(len, first_rows.values()))
    if no_header:
        header_number = 0
        first_rows[0] = [str(number) for number in range(1, width + 1)]
    elif header_number is None:
        full_rows = {number: row for number, row in first_rows.items() if len(row) == width}
        validate_header(list(full_rows.values()))
        header_number = min(full_rows)

    filled = number_rows(read_csv_rows(text, separator, header_number), has_text)
    header = filled.get(header_number) or first_rows[header_number]
    rows = {number: row for number, row in filled.items() if number > header_number}
    if not no_header:
        validate_single_header(header, rows)
    width = max(len(header), min(map(len, rows.values()), default=0))  # all may end in a separator
    reject_rows(
        [n for n, row in rows.items() if len(row) > width or has_text(row[len(header) :])],
        f"more cells than columns. Put quotes around text that contains {quote(separator)}.",
    )
    columns = list(name_columns(header))
    named_rows = {number: dict(zip(columns, row, strict=False)) for number, row in rows.items()}
    return Table(columns, named_rows, [n for n in filled if n < header_number], not no_header)


# ---- JSON and JSON Lines


def unify_keys(objects: Sequence[Row]) -> list[Row]:
    """Return `objects` with one spelling for keys such as City and city, unless one has both."""
    counts = Counter(key for each in objects for key in each)
    if len(counts) > 100 and len(counts) * len(objects) > 20 * counts.total():
        rarest = min(counts, key=counts.__getitem__)
        raise UserError(
            f"the objects have {len(counts)} different keys, most of them in few rows, such as "
            f'{quote(rarest)}. Save them as lists like [{{"name": ..., "value": ...}}].'
        )
    renames: dict[str, str] = {}
    for spellings in group_by(sorted(counts), normalize_text).values():
        if spellings[1:] and all(len(each.keys() & spellings) <= 1 for each in objects):
            renames |= dict.fromkeys(spellings, max(spellings, key=counts.__getitem__))
    if not renames:
        return list(objects)
    return [{renames.get(key, key): each[key] for key in each} for each in objects]


def unpack_conversation(number: int, row: Row) -> Row:
    """Return `row` with a list of chat messages split into history, input and answer."""
    for name in "input", "messages", "conversations":
        if not is_object_list(row.get(name)):
            continue
        cells = dict(row)
        messages = []
        for message in cells.pop(name):
            if message.get("function_call") or message.get("tool_calls"):
                raise UserError(
                    f"row {number}: a function call cannot be graded. "
                    'To test the arguments, save them as {"text": ..., "expected": {...}}.'
                )
            messages.append({"role": message.get("role"), "content": message.get("content")})
        if messages[-1]["role"] == "assistant" and cells.keys().isdisjoint(ANSWER_COLUMNS):
            cells["answer"] = messages.pop()["content"]
        if not messages or not MESSAGES.is_valid(messages) or messages[-1]["role"] != "user":
            raise UserError(
                f"row {number}: {name} is a list of chat messages that cannot be split. It must be "
                f"{MESSAGES.description} that ends with the user's text, or with the answer to it."
            )
        return cells | {"input": messages[-1]["content"], "history": messages[:-1]}
    return row


def parse_json_rows(text: str, names: Collection[str]) -> list[Json]:
    """Return the rows of a list, or of an object that holds one list or has rows by id."""
    keys = set(re.findall(r'"[^"]+":', text[:1000])[:10])
    if any(text.count(key) > 10 * MAX_CASES for key in keys):  # too large to parse and count
        raise UserError(TOO_MANY_ROWS)
    document = parse_json(text, "the file")
    if not is_object(document):
        return to_list(document)
    if set(map(normalize_text, document)).isdisjoint(names):
        lists = list(filter(is_object_list, document.values()))
        if len(lists) == 1:
            return list(lists[0])
        if FIELDS.is_valid(document):
            return [{"id": key} | row for key, row in document.items()]
    if all(isinstance(value, list | dict) for value in document.values()):
        raise UserError(
            "this JSON lists columns or tables, not rows. "
            'Save one object for each row, as pandas does with orient="records".'
        )
    return [document]


def read_json_table(text: str, names: Collection[str]) -> Table:
    first_lines = list(itertools.islice(filter(str.strip, iterate_lines(text)), 2))
    if len(first_lines) > 1 and re.fullmatch(r"\s*\{.*\}\s*", first_lines[0]):
        lines = number_rows(iterate_lines(text), str.strip)
        rows = {number: parse_json(line, f"line {number}") for number, line in lines.items()}
    else:
        rows = dict(enumerate(parse_json_rows(text, names), 1))
    reject_rows(
        [number for number, row in rows.items() if not is_object(row)],
        "not a JSON object. Give one object for each case.",
    )
    unified = zip(rows, unify_keys(list(rows.values())), strict=True)
    rows = {number: unpack_conversation(number, row) for number, row in unified}
    blank = {key: "" for row in rows.values() for key in row}  # a missing key is empty, not null
    return Table(list(blank), {number: blank | row for number, row in rows.items()})


def read_table(data: bytes, suffix: str, flags: ImportFlags, known_columns: Iterable[str]) -> Table:
    """Return the rows in `data`. `known_columns` help to find the header."""
    if data.startswith(b"PK\x03\x04") or suffix.lower() in (".xls", ".parquet", ".gz"):
        raise UserError("this is a workbook, an archive or Parquet. Save it as CSV UTF-8.")
    try:
        text = data.decode(flags.encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"cannot be read as {flags.encoding} ({error}). "
            "Name its encoding with --encoding, such as cp1252 or utf-16."
        ) from None
    text = re.sub("\r\n?", "\n", text)
    names = {*TEXT_COLUMNS, *ANSWER_COLUMNS, *IMAGE_COLUMNS}
    if not flags.no_header:
        names.update(map(normalize_text, [*flags.report, *flags.expected, *known_columns]))
    if suffix.lower() in (".json", ".jsonl", ".ndjson"):
        table = read_json_table(text, names)
    elif text.startswith(('{"', '[{"')):
        raise UserError("this is JSON. Give the file a name that ends in .json or .jsonl.")
    else:
        table = read_csv_table(text, names, flags.no_header)
    if not table.rows:
        raise UserError("there is no row of data. Check the file.")
    if len(table.rows) > MAX_CASES:
        raise UserError(TOO_MANY_ROWS)
    return table


# ---- Column mapping


class ColumnMapping(NamedTuple):
    """The columns for each role, in the table's spelling. The names are those of the flags."""

    report: Sequence[str]
    expected: Sequence[str]
    id: str | None
    images: str | None


def find_column(table: Table, flag: str, *names: str) -> str:
    """Return the one column that has one of `names`. The error suggests `flag`."""
    normalized = set(map(normalize_text, names))
    found = [column for column in table.columns if normalize_text(column) in normalized]
    if len(found) == 1:
        return found[0]
    message = (
        f"{'several columns are' if found else 'no column is'} called "
        f"{join_words(map(quote, names), 'or')}. The columns are "
        f"{', '.join(map(quote, table.columns[:50]))}. Choose with --{flag} COLUMN."
    )
    if table.has_header and not found:
        message += " If the first row is data, add --no-header."
    raise UserError(message)


def find_optional_column(table: Table, flag: str, name: str | None, *defaults: str) -> str | None:
    """Return the column `name`, or else one of `defaults`. An empty `name` means none."""
    if name is None and not set(defaults).isdisjoint(map(normalize_text, table.columns)):
        return find_column(table, flag, *defaults)
    return name and find_column(table, flag, name)


def find_longest_column(table: Table) -> str:
    return max(
        reversed(table.columns), key=lambda c: sum(len(cell or "") for cell in table.list_cells(c))
    )


def find_answer_columns(table: Table, flags: ImportFlags, field_names: Sequence[str]) -> list[str]:
    """Return the columns that `flags` name, or else those with `field_names` or a default name."""
    present = set(map(normalize_text, table.columns))
    names = flags.expected
    if not table.has_header and len(present) == 2 and not (names or flags.report or flags.images):
        return list(present - {find_longest_column(table)})
    if not names and present.intersection(map(normalize_text, field_names)):
        names = field_names
    if not names and present.isdisjoint(ANSWER_COLUMNS):
        names = [*flags.all_of, *flags.any_of]
    columns = [find_column(table, "expected", name) for name in names]
    return columns or [find_column(table, "expected", *ANSWER_COLUMNS)]


def map_columns(table: Table, flags: ImportFlags, answers: Sequence[str]) -> ColumnMapping:
    """Return the input columns that `flags` name or that have default names, beside `answers`."""
    images = find_optional_column(table, "images", flags.images, *IMAGE_COLUMNS)
    unused = set(map(normalize_text, table.columns)).difference(map(normalize_text, answers))
    texts = flags.report
    if not texts and not images and not table.has_header and len(unused) == 1:
        texts = list(unused)
    if not texts and "body" in unused and unused.intersection(TEXT_COLUMNS) <= {"title"}:
        texts = [name for name in ("title", "body") if name in unused]
    texts = [find_column(table, "report", name) for name in texts]
    if not texts and (not images or unused.intersection(TEXT_COLUMNS)):
        texts = [find_column(table, "report", *TEXT_COLUMNS)]
    if both := set(texts) & set(answers):
        raise UserError(f"{quote(both.pop())} is both --report and --expected. Choose one.")
    return ColumnMapping(texts, answers, find_optional_column(table, "id", flags.id, "id"), images)


def validate_short_rows(table: Table, columns: ColumnMapping) -> None:
    """Raise a UserError for rows that lack cells, if their answers may have shifted."""
    answers = set(columns.expected)
    short_rows = {}
    full_rows = []
    for number, row in table.rows.items():
        if len(row) < len(table.columns) and row.keys() & answers:
            short_rows[number] = row
        else:
            full_rows.append(row)
    shifted = {number for number, row in short_rows.items() if not answers.issubset(row)}
    for name in answers if short_rows else ():
        if len(short_rows) < len(full_rows):  # then an answer that no full row has is suspect
            known = {row.get(name) for row in full_rows}
            shifted.update(n for n in short_rows if short_rows[n].get(name) not in known)
        else:  # this file omits empty cells at the end; an answer in a text column is suspect
            known = set(filter(None, table.list_cells(name)))
            for column in columns.report:
                shifted.update(n for n in short_rows if short_rows[n].get(column) in known)
    reject_rows(shifted, "fewer cells than columns. Add the missing ones, even if they are empty.")


# ---- From rows to inputs and answer cells

ERROR_CELL = re.compile(
    r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|SPILL|VALUE)!)|Err:\d+"
    r"|\d\.\d+E\+(1[1-9]|[2-9]\d)"  # a long code, shown as a number that lost its last digits
)
TOTAL_CELL = re.compile(r"(grand |sub)?(totals?|sum|average|count)( amount)?:?")
ENCLOSED = re.compile(r"(?s)\[.*\]|\{.*\}|\([^()]*\)|<[^<>]*,[^<>]*>|[（［｛【].*[）］｝】]")
IMAGE_NAME = re.compile(r"(?i)[^\n]{1,200}\.(png|jpe?g|webp|gif|bmp|tiff?|heic)")


class ImageResolver(NamedTuple):
    locate: Callable[[str], str]  # from a cell to a path inside the directory
    hash: FileHasher


class RowSet(NamedTuple):
    """The rows that remain as cases, and why each other row was skipped. Both are by number."""

    cases: dict[int, Case]
    skip_reasons: dict[int, str]

    def skip_rows(self, numbers: Iterable[int], reason: str) -> RowSet:
        skipped = dict.fromkeys(numbers, reason)
        cases = {number: case for number, case in self.cases.items() if number not in skipped}
        return RowSet(cases, self.skip_reasons | skipped)


def clean_cell(cell: object) -> Json:
    """Return a string `cell` normalized and stripped, or None if empty. Other values stay."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip() or None
    return cell


def join_cells(row: Row, columns: Iterable[str | None], with_names: bool = False) -> str:
    parts = []
    for column in filter(None, columns):
        if (cell := clean_cell(row.get(column))) is not None:
            parts.append(f"{column}: {to_text(cell)}" if with_names else to_text(cell))
    return "\n\n".join(parts)


def is_total_row(row: Row, columns: ColumnMapping, answer_counts: Counter[str]) -> bool:
    """Return whether `row` is called a total, and has no answer or figures that no other has."""
    if not TOTAL_CELL.fullmatch(normalize_text(join_cells(row, columns.report))):
        return False
    answer = join_cells(row, columns.expected)
    return not answer or (answer_counts[answer] == 1 and not any(map(str.isalpha, answer)))


def find_skip_reason(row: Row, columns: ColumnMapping, answer_counts: Counter[str]) -> str | None:
    names = [*columns.report, *columns.expected]
    cells = [join_cells(row, [name]) for name in names]
    if names and cells == names:
        return "the header again"
    if any(map(ERROR_CELL.fullmatch, cells)):
        return "with a spreadsheet error in a cell"
    if not join_cells(row, [*columns.report, columns.images]):
        return "with no text or image" if columns.images else "with no text"
    if not columns.expected:  # in `predict`, any text is an input
        return None
    if len(row) == 1 and not strip_non_alphanumeric(join_cells(row, row)):
        return "only punctuation, such as a rule or a code fence"
    return "a spreadsheet total" if is_total_row(row, columns, answer_counts) else None


def has_history(table: Table) -> bool:
    """Return whether a column `history` holds chat messages, as in a case file or a chat."""
    has_lists = any(isinstance(cell, list) for cell in table.list_cells("history"))
    return has_lists and not {"report", "input"}.isdisjoint(table.columns)


def is_image_column(table: Table, column: str) -> bool:
    cells = table.list_cells(column)[:100]
    return is_majority(IMAGE_NAME.fullmatch(to_text(cell).strip()) for cell in cells)


def read_inputs(
    table: Table, columns: ColumnMapping, images: ImageResolver, unnamed_joins: bool
) -> RowSet:
    """Return the rows of `table` as cases that have no expected answer yet."""
    validate_short_rows(table, columns)
    if not columns.images and is_image_column(table, columns.report[0]):
        flag = format_flag("images", columns.report[0])
        raise UserError(f"the text column holds the names of images. Give it as {flag} instead.")
    with_names = len(columns.report) > 1 and table.has_header and not unnamed_joins
    keeps_history = has_history(table)
    answer_counts = Counter(join_cells(row, columns.expected) for row in table.rows.values())
    errors = ValidationErrors()
    rows = RowSet({}, {})
    for number, row in table.rows.items():
        if reason := find_skip_reason(row, columns, answer_counts):
            rows.skip_reasons[number] = reason
            continue
        location = f"row {number}"
        if any(is_object_list(row.get(name)) for name in columns.report):
            errors.add(location, "the text is a list of objects. Save it as plain text.")
        case = Case(join_cells(row, [columns.id]), join_cells(row, columns.report, with_names))
        if keeps_history and row.get("history"):
            case = case._replace(**errors.read_keys(location, row, {"history": MESSAGES}))
        if names := clean_cell(row.get(columns.images or "")):
            with errors.collect(f"{location}: "):
                paths = [images.locate(to_text(name)) for name in to_list(names)]
                case = case._replace(images=paths, image_hashes=list(map(images.hash, paths)))
        rows.cases[number] = case
    errors.raise_if_any()
    return rows


def parse_literal(cell: Json) -> Json:
    """Return the list or object that JSON, Python or NumPy wrote into `cell`, or else `cell`."""
    if not isinstance(cell, str) or not ENCLOSED.fullmatch(text := cell.strip()):
        return cell
    with contextlib.suppress(UserError):
        return parse_json(text, "cell")
    text = re.sub(r"""(?<=['"])\s+(?=['"])""", ",", text)  # NumPy writes no commas
    if re.fullmatch(r"\[[-\d.\s]*\]", text):
        text = re.sub(r"(?<=[\d.])\s+", ",", text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        node = ast.parse(text, mode="eval").body
        # A set keeps its repeats. In parentheses, 1,250 could be an accountant's negative number.
        if isinstance(node, ast.List | ast.Set) or (isinstance(node, ast.Tuple) and "'" in text):
            return json.loads(to_json(list(map(ast.literal_eval, node.elts))))
        if isinstance(node, ast.Dict) and len(value := ast.literal_eval(node)) == len(node.keys):
            return json.loads(to_json(value))
    return cell


def read_answer_column(name: str, cells: dict[int, Json]) -> dict[int, Json]:
    """Return `cells` with the JSON objects in them parsed. All or none must be objects."""
    parsed = {number: parse_literal(cell) for number, cell in cells.items()}
    has_keys = any(is_object(value) and value for value in parsed.values())  # or {} is a list
    values = {}
    for number, value in parsed.items():
        values[number] = value if is_object(value) and has_keys else cells[number]
        if is_object(value) and value.keys() == {"choices"}:  # Label Studio's form of a list
            values[number] = value["choices"]
    if any(map(is_object, values.values())):
        reject_rows(
            [
                number
                for number, value in values.items()
                if not is_object(value) and not is_null(value)
            ],
            f"{name} is not a JSON object, as it is in other rows. Give all rows one form.",
        )
    return values


def read_answer_cells(
    table: Table, names: Sequence[str], rows: RowSet, verbatim: Collection[str]
) -> dict[int, Row]:
    """Return the cells of `rows` in the answer columns `names`. An object's keys become cells.

    The `verbatim` columns are not searched for JSON. A key that two columns share gets a prefix.
    """
    by_column = {}
    for name in names:
        cells = {number: table.rows[number].get(name, "") for number in rows.cases}
        cells = cells if name in verbatim else read_answer_column(name, cells)
        has_objects = any(map(is_object, cells.values()))
        objects = [{name: cell} for cell in cells.values()]
        if has_objects:
            objects = [
                c if is_object(c) else {} if is_null(c) else {name: c} for c in cells.values()
            ]
        by_column[name] = unify_keys(objects)
    keys = {name: {*each for each in by_column[name]} for name in names}
    owner_counts = Counter([*set(map(normalize_text, keys[name])) for name in names])
    answers: dict[int, Row] = {number: {} for number in rows.cases}
    for name, objects in by_column.items():
        shared = {key for key in keys[name] - {name} if owner_counts[normalize_text(key)] > 1}
        for answer, each in zip(answers.values(), objects, strict=True):
            answer |= {f"{name}.{key}" if key in shared else key: each[key] for key in each}
    if all(map(is_unlabelled, answers.values())):
        raise UserError("no row has both a text and an answer. Check --report and --expected.")
    return answers


def is_unlabelled(cells: Row) -> bool:
    """Return whether all answer `cells` are empty. A JSON null is an answer."""
    return all(cell is not None and is_null(cell) for cell in cells.values())


def get_system_text(case: Case) -> str:
    return "".join(m["content"] + "\n\n" for m in case.history if m["role"] == "system")


def remove_system_messages(case: Case, prefix: str = "") -> Case:
    """Return `case` without system messages in its history, and with `prefix` before its text."""
    history = tuple(message for message in case.history if message["role"] != "system")
    return case._replace(report=prefix + case.report, history=history)


def extract_system_prompt(rows: RowSet) -> tuple[RowSet, str]:
    """Return `rows` without system messages, and the one that all share. Others join the text."""
    shared, *others = set(map(get_system_text, rows.cases.values()))
    cases = {
        number: remove_system_messages(case, get_system_text(case) if others else "")
        for number, case in rows.cases.items()
    }
    return RowSet(cases, rows.skip_reasons), "" if others else shared.strip()


# ==== Type inference ==============================================================================
#
# `import` reads spelling, and asks the user about meaning.

Column = list[tuple[int, Json]]  # values, each with its row number
MAX_FEW_VALUES = 20
CODE = re.compile(r"0\d+|\+\d{7,}|\d{16,}|\d+[eE]\d+")  # digits that a number would not preserve
SEPARATORS = "|;,\n"
OFFSETS_HINT = (
    "character offsets, which a language model cannot count. Save the text of each span instead, "
    "or if they are no offsets, give their type with --type."
)
SERIAL_EPOCH = datetime.date(1899, 12, 30)  # day 0 of a spreadsheet


def list_labels(column: Column) -> list[str]:
    """Return each label of `column` once, in its most frequent spelling."""
    counts = Counter(to_text(value) for _, value in column)
    rarest_first = sorted(counts, key=lambda spelling: (counts[spelling], spelling))
    return sorted({normalize_label(spelling): spelling for spelling in rarest_first}.values())


def drop_nulls(column: Column) -> Column:
    return [(number, value) for number, value in column if value is not None]


def split_objects(objects: Column) -> dict[str, Column]:
    """Return a column for each key of `objects`, sorted, as Ollama sorts them for some models."""
    numbers = [number for number, _ in objects]
    unified = unify_keys([cells for _, cells in objects])
    return {
        key: [(n, clean_cell(cells.get(key))) for n, cells in zip(numbers, unified, strict=True)]
        for key in sorted({*cells for cells in unified})
    }


def reject_nested(name: str, column: Column) -> None:
    reject_rows(
        {number for number, value in column if isinstance(value, list | dict)},
        f"{name} holds JSON that fits no field. To grade it with your own code, first write "
        'requirements.json: {"system_prompt": "...", "grader": "grade.py:accept", '
        '"accuracy_target": 0.9}',
    )


def is_offset_pair(item: Json) -> bool:
    """Return whether `item` has the start and the end of a span of text."""
    if not is_object(item):
        return False
    keys = " ".join(key.lower() for key in item if type(item[key]) is int)
    return bool(re.search(r"\b(start|begin)", keys) and re.search(r"\bend", keys))


# ---- Lists in cells


def split_cell(cell: Json, separators: Sequence[str]) -> list[Json]:
    """Return the items of `cell`: a list literal, or text between `separators`, or one value."""
    items = parse_literal(cell) or None
    if isinstance(items, str):
        is_enclosed = ENCLOSED.fullmatch(items)
        pattern = "|".join(map(re.escape, separators)) or "(?!)"
        items = re.split(pattern, items[1:-1] if is_enclosed else items)
        if is_enclosed:  # as in PostgreSQL's {a,"b c"}
            items = [re.sub(r"""^\s*(["'])(.*)\1\s*$""", r"\2", item) for item in items]
    elif not isinstance(cell, str):
        items = cell
    return [item for item in map(clean_cell, to_list(items)) if item is not None]


def split_cells(column: Column, separators: Sequence[str], labels: Sequence[str] = ()) -> Column:
    """Return each cell of `column` as a list. A cell that is one of `labels` is one item."""
    return [(n, [cell] if cell in labels else split_cell(cell, separators)) for n, cell in column]


def flatten_lists(lists: Column) -> Column:
    return [(number, item) for number, items in lists for item in items]


def find_separators(column: Column, labels: Sequence[str]) -> dict[str, tuple[int, Json]]:
    """Return each separator that the lists in `column` could have, with a cell that shows it.

    An empty separator means that a cell is one item unless it is a list literal.
    """
    found: dict[str, tuple[int, Json]] = {}
    for number, cell in drop_nulls(column):
        if isinstance(parse_literal(cell), list):
            found.setdefault("", (number, cell))
        elif isinstance(cell, str) and cell not in labels:
            for mark in filter(cell.__contains__, SEPARATORS):
                found.setdefault(mark, (number, cell))
    # Is a comma between digits part of a number? Then only a comma with a space separates.
    texts = [cell for _, cell in column if isinstance(cell, str) and cell not in labels]
    text = "|".join(text for text in texts if isinstance(parse_literal(text), str))
    if re.search(r"\d,\d{3}", text) or (re.search(r"\d,\d", text) and ", " in text):
        found[", "] = found[","]
    return found


@lru_cache
def is_balanced(text: str) -> bool:
    """Return whether `text` closes its brackets, and has no lone quote at its start."""
    categories = Counter(map(unicodedata.category, re.sub("[„‚]", "", text)))
    has_open_quote = text.startswith('"') and text.count('"') % 2
    return categories["Ps"] == categories["Pe"] and not has_open_quote


def validate_items(field: Field, items: Column) -> None:
    """Raise a UserError for `items` that show a cell was split in the wrong way."""
    texts = [(number, item) for number, item in items if isinstance(item, str)]
    hint = 'Write the cell as a JSON list, such as ["a (b, c)", "d"] or [1250, 30].'
    reject_rows(
        {number for number, text in texts if not is_balanced(text)},
        f"an item of {field.name} has an unmatched bracket or quote. {hint}",
    )
    reject_rows(
        {n for n, text in texts if field.type == "number" and re.search(r"\d\s+\d", text)},
        f"an item of {field.name} could be one number or several. {hint}",
    )


def find_list_cells(column: Column, labels: Sequence[str] = ()) -> Column:
    """Return the cells in brackets, or whose parts recur. Parts of numbers must occur alone."""
    column = [(n, c) for n, c in column if not is_object(parse_literal(c)) or c == "{}"]
    enclosed = [(n, c) for n, c in column if c not in labels and ENCLOSED.fullmatch(to_text(c))]
    value_type = infer_value_type(column)
    if enclosed or value_type == "date":
        return enclosed
    cells = {normalize_label(cell): cell for _, cell in column if cell not in labels}
    parts = {key: set(map(normalize_label, split_cell(cells[key], SEPARATORS))) for key in cells}
    counts = Counter(itertools.chain(*parts.values()))
    known = set(parts) if value_type == "number" else {part for part in counts if counts[part] > 1}
    known.update(map(normalize_label, labels))
    is_list = {cell: parts[cell] <= known for cell in parts if len(parts[cell]) > 1}
    if value_type == "number" and not is_majority(is_list.values()):  # these are decimal commas
        return []
    return [(number, cell) for number, cell in column if is_list.get(normalize_label(cell))]


# ---- Scalar values


def guess_date(cell: Json) -> Json:
    """Return `cell` rewritten as a date, if it is one only by a guess that the user must confirm.

    >>> [guess_date(cell) for cell in ("13-Oct-26", "46085", "20261013", "3/4/2026 14:30")]
    ['13-Oct-2026', '2026-03-04', '2026-10-13', '3/4/2026']
    """
    text = to_text(cell)
    if re.fullmatch(r"4\d{4}(\.0)?", text):
        return str(SERIAL_EPOCH + datetime.timedelta(float(text)))
    text = re.sub(r"^((?:19|20)\d\d)([01]\d)([0-3]\d)$", r"\1-\2-\3", text)
    text = re.sub(r"(?i)(?<=\d)(,? |T|:)\d\d?:\d\d[-+:.\d]* ?([ap]m|z|utc|gmt)?$", "", text)
    start = (
        r"(?i)(\d\d?[-/. ]?[a-z]{3,9}\.?[-/. ]?|\d\d?([-/.])\d\d?\2|[a-z]{3,9}[- ]\d\d?(?:-|, ))"
    )
    if match := re.fullmatch(start + r"(\d\d)", text):
        text = match[1] + ("19" if match[3] >= "69" else "20") + match[3]
    return cell if text == to_text(cell) else text


def is_parsable(type_name: str, cell: object) -> bool:
    return any(parse(cell) is not None for parse in FIELD_TYPES[type_name].cell_parsers)


def is_guessed_date(cell: object) -> bool:
    guess = guess_date(cell)
    return guess is not cell and is_parsable("date", guess) and not is_parsable("date", cell)


def infer_value_type(column: Column) -> str:
    """Return "boolean", "number", "date" or "text", whichever most values of `column` have."""
    if column and all(type(value) is bool for _, value in column):
        return "boolean"
    values = [value for _, value in column[:: len(column) // 1000 + 1]]  # enough for a majority
    if is_majority(is_parsable("number", value) for value in values):
        return "number"
    return "date" if is_majority(is_parsable("date", guess_date(v)) for v in values) else "text"


def is_binary(column: Column) -> bool:
    return all(normalize_label(value) in ("0", "1") for _, value in drop_nulls(column))


def is_lossy_as_numbers(texts: Collection[str]) -> bool:
    """Return whether numbers would lose a distinction in `texts`: 1.10 and 1.9, or $5 and 5%."""
    text = " ".join(texts) + " "
    has_versions = re.search(r"\.[1-9]0 ", text) and re.search(r"\.\d ", text)
    return bool(has_versions) or len(set(filter(is_unit_sign, set(text)))) > 1


def is_quoted_in(text: str, value: object) -> bool:
    """Return whether `value` occurs in `text`, where digits may be grouped."""
    text = normalize_text(text)
    label = normalize_label(value)
    return label in text or label in re.sub(r"(?<=\d)[,. '](?=\d{3})", "", text)


def infer_types(column: Column, cases: Mapping[int, Case], is_only_column: bool) -> list[str]:
    """Return the possible types of `column`. Labels recur; free values seldom do, or are quotes."""
    value_type = infer_value_type(column)
    if value_type in ("date", "boolean") or not column:
        return [value_type]
    counts = Counter(normalize_label(value) for _, value in column)
    unique_rate = Fraction(list(counts.values()).count(1), len(column))
    are_few = len(counts) <= MAX_FEW_VALUES
    are_quotes = is_majority(is_quoted_in(cases[number].report, value) for number, value in column)
    texts = {to_text(value) for _, value in column}

    free_types = [value_type]
    if not are_quotes and all(map(is_guessed_date, texts)):
        return ["date", "number"]
    if not is_only_column and counts.keys() == {"0", "1"}:
        return ["boolean", "number"]
    if any(map(CODE.fullmatch, texts)):
        free_types = ["text"]
    elif value_type == "number":
        if is_lossy_as_numbers(texts):
            free_types.append("text")
        are_indexes = all(key.isdecimal() and int(key) <= 2 * len(counts) for key in counts)
        if not is_only_column or not (are_few or are_indexes):
            return free_types

    if is_only_column and are_few and (len(counts) <= 3 or unique_rate <= 0.1):
        return ["label"]
    if unique_rate >= 0.75 or len(counts) == 1 or (are_quotes and not are_few):
        return free_types
    if unique_rate <= 0.1 and not are_quotes:
        return ["label"]
    return ["label", *free_types]


def parse_values(field: Field, column: Column, hint: str) -> list[Json]:
    """Return the scalar cells of `column` as they are stored. A column has one notation.

    `hint` says how to change the type of the field, if a cell does not have it.
    """
    reject_nested(field.name, column)
    labels = {normalize_label(label): label for label in field.labels}

    def parse_label(value: object) -> object:
        return value if value in field.labels else labels.get(normalize_label(value))

    field_type = FIELD_TYPES[field.type]
    parsers = [parse_label] if field.labels else field_type.cell_parsers or [field_type.parse]
    cells = drop_nulls(column)
    notations = []
    for parse in parsers:
        parse = lru_cache(typed=True)(parse)
        notations.append({number_and_cell: parse(number_and_cell[1]) for number_and_cell in cells})
    best, *others = sorted(notations, key=lambda values: list(values.values()).count(None))
    if invalid := [cell for cell in cells if best[cell] is None]:
        raise UserError(
            f"{field.name}, {format_rows(dict(invalid))}: {quote(invalid[0][1])} is not "
            f"{field.describe_values()}. Correct it, or {hint}."
        )
    for other in others:
        if None not in other.values() and other != best:
            number, value = cell = next(cell for cell in cells if best[cell] != other[cell])
            notation = "YYYY-MM-DD" if field.type == "date" else "1250 or 1.25"
            raise UserError(
                f"{field.name}, row {number}: {quote(value)} could be {best[cell]} or "
                f"{other[cell]}, and no row tells which. Write the column like {notation}."
            )
    return [best.get(cell) for cell in column]


def parse_objects(
    fields: Sequence[Field], objects: Column, parse: Callable[[Field, Column], list[Json]]
) -> list[JsonObject]:
    """Return `objects` with the keys of `fields`, and the values that `parse` gives for each."""
    if not objects:
        return []
    columns = split_objects(objects)
    spellings = {normalize_text(key): key for key in columns}
    keys = [
        f.name if f.name in columns else spellings.get(normalize_text(f.name), "") for f in fields
    ]
    if sorted(keys) != list(columns):
        raise UserError(
            f"{REQUIREMENTS} has the fields {quote([field.name for field in fields])}, not "
            f"{quote(list(columns))}. Name those with --expected."
        )
    answers: list[JsonObject] = [{} for _ in objects]
    for field, key in zip(fields, keys, strict=True):
        for answer, value in zip(
            answers, parse(field._replace(name=key), columns[key]), strict=False
        ):
            answer[field.name] = value
    return answers


TYPE_MEANINGS = {
    "label": "only this file's values are allowed",
    "boolean": "0 and 1 mean no and yes",
    "date": "it is a day (a two-digit year is 1969 to 2068, and a time is dropped)",
}


def parse_assignments(flags: Iterable[str]) -> dict[str, str]:
    """Return the values of `flags` of the form COLUMN=VALUE, by column. The last one counts."""
    return dict(flag.rsplit("=", 1) for flag in flags)


def respell_flags(flags: ImportFlags, columns: Collection[str]) -> ImportFlags:
    """Return `flags` with the names of answer `columns` in the file's own letter case."""
    spellings = {normalize_text(name): name for name in columns}

    def respell_name(name: str) -> str:
        return name if name in columns else spellings.get(normalize_text(name), name)

    def respell_assignments(assignments: Iterable[str]) -> list[str]:
        return [f"{respell_name(k)}={value}" for k, value in parse_assignments(assignments).items()]

    return flags._replace(
        all_of=list(map(respell_name, flags.all_of)),
        any_of=list(map(respell_name, flags.any_of)),
        types=respell_assignments(flags.types),
        separators=respell_assignments(flags.separators),
    )


class AnswerParser:
    """Turns answer cells into a schema and typed answers, and collects questions for the user."""

    def __init__(
        self, rows: RowSet, cells: dict[int, Row], flags: ImportFlags, given: ImportFlags
    ) -> None:
        """`flags` include those of earlier imports, and `given` are this command's own."""
        self.rows = rows
        self.cells = cells
        self.columns = split_objects(list(cells.items()))
        flags = self.flags = respell_flags(flags, self.columns)
        given = self.given = respell_flags(given, self.columns)
        self.any_of = set(flags.any_of)
        self.types = parse_assignments(flags.types)
        self.separators = parse_assignments(given.separators)  # those that are settled
        self.earlier_separators = parse_assignments(flags.separators)
        self.is_schema_inferred = False
        self.asked: set[str] = set()  # the columns with a question
        self.questions = ValidationErrors()

    # ---- Questions. After each, one answer is assumed, so that the other columns can be read.

    def ask_user(self, name: str, example: tuple[int, Json], options: Iterable[str]) -> None:
        if name in self.asked:  # a second question would rest on the assumed answer
            return
        self.asked.add(name)
        number, cell = example
        self.questions.add(
            f"{name}, row {number}",
            f"{quote(cell)} can be read in several ways. Add {join_words(options, 'or')}.",
        )

    def ask_about_type(self, name: str, example: tuple[int, Json], types: Sequence[str]) -> None:
        options = []
        for each in types:
            meaning = TYPE_MEANINGS.get(each, f"any {each} is allowed")
            options.append(f"{format_flag('type', f'{name}={each}')} if {meaning}")
        self.ask_user(name, example, options)
        self.types[name] = types[0]

    def ask_about_lists(self, name: str, column: Column, field: Field | None) -> None:
        """Ask what list-like cells mean. An existing `field` cannot become a list."""
        if name in self.flags.all_of or name in self.any_of:
            return
        if name in self.types:
            is_given = f"{name}={self.types[name]}" in self.given.types
            has_lists = any(isinstance(cell, list) for _, cell in column)
            if is_given or self.types[name] == "label" or not has_lists:
                return
        column = drop_nulls(column)
        if cells := find_list_cells(column, field.labels if field else ()):
            options = [] if field else [format_flag("all-of", name) + " if all parts are required"]
            options.append(format_flag("any-of", name) + " if any one part is correct")
            for each in [field.type] if field else ["label", "text"]:
                options.append(f"{format_flag('type', f'{name}={each}')} if it is one {each}")
            self.ask_user(name, cells[0], options)
            self.any_of.add(name)

    def split_lists(self, name: str, column: Column, labels: Sequence[str] = ()) -> Column:
        """Return each cell as a list. Ask the user if the column has several separators."""
        if name not in self.separators:
            found = {
                to_json(mark)[1:-1]: cell for mark, cell in find_separators(column, labels).items()
            }
            if any(found) and name in self.earlier_separators:
                found.setdefault(self.earlier_separators[name], found[max(found)])
            self.separators[name] = max(found, default="")
            if len(found) > 1:
                options = [
                    format_flag("separator", f"{name}={mark}")
                    + (f' if only "{mark}" separates items' if mark else " if nothing does")
                    for mark in sorted(found, reverse=True)
                ]
                self.ask_user(name, max(found.values(), key=operator.itemgetter(0)), options)
        separator = self.separators[name].replace("\\n", "\n")
        return split_cells(column, [separator] if separator else [], labels)

    def list_separator_flags(self) -> Sequence[str]:
        """Return the separators to remember, so that a later file is not split in another way."""
        used = {name: mark for name, mark in self.separators.items() if mark}
        return list(map("=".join, (self.earlier_separators | used).items())) or ()

    # ---- The first import defines the schema.

    def infer_scalar(self, name: str, column: Column, is_only_column: bool = False) -> JsonObject:
        column = drop_nulls(column)
        if name not in self.types:
            types = infer_types(column, self.rows.cases, is_only_column)
            if len(types) > 1:
                self.ask_about_type(name, column[0], types)
        field_type = self.types.get(name) or types[0]
        return {"labels": list_labels(column)} if field_type == "label" else {"type": field_type}

    def infer_field(self, name: str) -> JsonObject:
        column = self.columns[name]
        items = flatten_lists(split_cells(column, separators=()))
        if is_object_list([item for _, item in items]) and name not in self.types:
            parts = split_objects(items)
            for key in parts:
                reject_nested(key, parts[key])
            if all(is_offset_pair(item) for _, item in items) and self.types.keys().isdisjoint(
                parts
            ):
                raise UserError(f"{name} holds {OFFSETS_HINT}")
            return {"list": True, "fields": {k: self.infer_scalar(k, parts[k]) for k in parts}}
        if name not in self.types:
            reject_nested(name, items)
        self.ask_about_lists(name, column, None)
        is_list = name in self.flags.all_of
        if is_list or name in self.any_of:
            column = flatten_lists(self.split_lists(name, column))
        entry = self.infer_scalar(name, column, is_only_column=len(self.columns) == 1)
        return {"list": True} | entry if is_list else entry

    def infer_schema(self) -> JsonObject:
        """Return the key `labels` or `fields` for new requirements."""
        self.is_schema_inferred = True
        if len(self.columns) > 1 and all(map(is_binary, self.columns.values())):  # one-hot
            self.types = dict.fromkeys(self.columns, "boolean") | self.types
            for name, column in self.columns.items():
                values = {normalize_label(value) for _, value in column}
                if values == {"1", "null"} and self.types[name] == "boolean":
                    raise UserError(
                        f"{name} has only 1 and empty cells. Write 0 where it means no."
                    )
        fields = {name: self.infer_field(name) for name in self.columns}
        first, *others = fields.values()
        return first if not others and first.keys() == {"labels"} else {"fields": fields}

    # ---- Every import reads the cells as the schema defines them.

    def parse_scalars(self, field: Field, column: Column) -> list[Json]:
        hint = f"change the labels or fields in {REQUIREMENTS}"
        if self.is_schema_inferred:
            hint = f"add {format_flag('type', field.name + '=text')} to compare it as text"
        if field.type == "date":
            guessed = [(number, cell) for number, cell in column if is_guessed_date(cell)]
            if guessed and field.name not in self.types:
                types = ["date", "text"] if self.is_schema_inferred else ["date"]
                self.ask_about_type(field.name, guessed[0], types)
            if guessed:
                column = [(number, guess_date(cell)) for number, cell in column]
        return parse_values(field, column, hint)

    def parse_column(self, field: Field, column: Column) -> list[Json]:
        """Return the expected value of `field` for each cell, or [] after a question or error."""
        if field.name in self.asked:
            return []
        with self.questions.collect():
            if not field.is_list:
                self.ask_about_lists(field.name, column, field)
                if field.name not in self.any_of:
                    scalars = [(n, to_json(c) if isinstance(c, list) else c) for n, c in column]
                    return self.parse_scalars(field, scalars)
            lists = self.split_lists(field.name, column, field.labels)
            items = flatten_lists(lists)
            if field.fields:
                non_objects = {number for number, item in items if not is_object(item)}
                reject_rows(non_objects, f"{field.name} must be {field.describe_values()}.")
                values = iter(parse_objects(field.fields, items, self.parse_scalars))
            else:
                whole = {n for n, c in column if isinstance(parse_literal(c), list)}
                validate_items(
                    field, [(number, item) for number, item in items if number not in whole]
                )
                values = iter(self.parse_scalars(field.item, items))
            cells = [list(itertools.islice(values, len(parts))) for _, parts in lists]
            if field.is_list:
                return cells
            return [cell if len(cell) > 1 else next(iter(cell), None) for cell in cells]
        return []

    def validate_flags(self, schema: AnswerSchema) -> None:
        """Raise a UserError if a given flag names no answer, or contradicts `schema`."""
        flags = self.given
        valid = []
        for field in schema.fields:
            for part in field, *field.fields:
                name = min(self.columns) if schema.is_label_task else part.name
                valid += [f"{name}={part.type}", f"--{'all' if part.is_list else 'any'}-of {name}"]
        list_flags = [
            *map("--all-of {}".format, flags.all_of),
            *map("--any-of {}".format, flags.any_of),
        ]
        for name in self.separators.keys() - self.columns:
            raise UserError(f"--separator names {quote(name)}. {suggest_name(name, self.columns)}")
        for flag in *list_flags, *map("=".join, parse_assignments(flags.types).items()):
            if normalize_text(flag) not in map(normalize_text, valid):
                raise UserError(f"{flag} does not fit the answers. {suggest_name(flag, valid)}")

    def parse_answers(self, schema: AnswerSchema) -> RowSet:
        """Return the rows with the expected answers that `schema` calls for."""
        (name, column), *others = self.columns.items()
        has_fields = schema.fields and not schema.is_label_task
        if has_fields:
            answers = parse_objects(schema.fields, list(self.cells.items()), self.parse_column)
        elif schema.is_label_task:
            if others:
                raise UserError(f"{REQUIREMENTS} has labels, which take one --expected column.")
            answers = self.parse_column(schema.fields[0]._replace(name=name), column)
        elif others:  # the cells go to the grader as they are
            answers = [
                {k: clean_cell(row.get(k)) for k in self.columns} for row in self.cells.values()
            ]
        else:
            answers = [cell for _, cell in column]

        unlabelled = {number for number, cells in self.cells.items() if is_unlabelled(cells)}
        empty = self.flags.empty
        if [(field.type, field.is_list) for field in schema.fields] == [("boolean", False)]:
            unlabelled = {number for number, cell in column if cell is None}  # as among labels
            empty = "skip"
        if unlabelled and has_fields and not empty:
            self.questions.add(
                format_rows(unlabelled),
                "no answer is given. Add --empty keep if the correct answer is that there is "
                "nothing to extract, or --empty skip if such rows are not labelled yet.",
            )
        self.questions.raise_if_any()
        cases = {}
        skipped = []
        for (number, case), answer in zip(self.rows.cases.items(), answers, strict=True):
            cases[number] = schema.attach_answer(case, answer)
            if answer is None or (number in unlabelled and empty != "keep"):
                skipped.append(number)
        return RowSet(cases, self.rows.skip_reasons).skip_rows(skipped, "with no answer")


# ==== Import ======================================================================================


class ImportState(NamedTuple):
    """What earlier imports did. It is stored with the flags, in the development file."""

    sample_rate: Annotated[float, FRACTION] = 1
    bare_joins: Boolean = False  # see `has_unnamed_joins`
    bar: String = ""  # the required accuracy that `import` wrote, until the user changes it
    seen: String = ""  # a short hash of each row that was imported, since its case may be edited


# ---- Duplicates

BEYOND_SAMPLE = "beyond the sample"


def hash_for_deduplication(case: Case, variant: Variant) -> str:
    """Return one hash for inputs that are duplicates, after any truncation by `variant`."""
    text = normalize_for_deduplication(variant.truncate_input(case.report))
    return hash_input(remove_system_messages(case)._replace(report=text))


def hash_seen_row(case: Case) -> str:
    """Return the hash that `ImportState.seen` stores. A change would forget the stored ones."""
    return hash_input(case._replace(report=strip_full_stop(case.report)))[:12]


def deduplicate_rows(rows: RowSet, requirements: Requirements) -> RowSet:
    """Return `rows` without duplicates of each other."""
    variant = find_shortest_variant(requirements)
    list_keys = requirements.schema.list_answer_keys
    repeats = []
    conflicts = []
    groups = group_by(rows.cases, lambda n: hash_for_deduplication(rows.cases[n], variant))
    for first, *others in groups.values():
        if any(
            list_keys(rows.cases[n].expected) != list_keys(rows.cases[first].expected)
            for n in others
        ):
            conflicts += [first, *others]
        else:
            repeats += others
    rows = rows.skip_rows(repeats, "repeating an earlier row")
    if len(conflicts) == len(rows.cases) or len(conflicts) > max(10, len(rows.cases) // 2):
        reject_rows(
            conflicts,
            "most texts occur in several rows, whose answers disagree. Keep one row for each, "
            "or check that --report and --expected are not swapped.",
        )
    return rows.skip_rows(conflicts, "with conflicting answers for one text")


def skip_leaked_rows(rows: RowSet, requirements: Requirements) -> RowSet:
    leaked = set(map(id, find_leaked_cases(requirements, rows.cases.values())))
    numbers = [number for number, case in rows.cases.items() if id(case) in leaked]
    return rows.skip_rows(numbers, "the same as an example")


def match_existing(rows: RowSet, variant: Variant, existing: Sequence[Case]) -> dict[int, int]:
    """Return, by index in `existing`, the number of the row that duplicates each case."""
    numbers = {hash_for_deduplication(rows.cases[n], variant): n for n in rows.cases if existing}
    matches = {}
    for index, case in enumerate(existing):
        for prefix in {"", get_system_text(case)}:
            input_hash = hash_for_deduplication(remove_system_messages(case, prefix), variant)
            if input_hash in numbers:
                matches[index] = numbers[input_hash]
    return matches


def find_imported_rows(
    rows: RowSet, variant: Variant, existing: Sequence[Case], seen: str
) -> dict[int, str]:
    """Return, with a reason to skip each, the `rows` that are or were among the `existing`."""
    reasons = dict.fromkeys(
        match_existing(rows, variant, existing).values(), "already among the cases"
    )
    hashes = set(seen.split() if existing else ())
    edited = [n for n, case in rows.cases.items() if hash_seen_row(case) in hashes]
    if not seen:
        edited = find_rows_by_id(rows.cases, existing, reasons)
    return dict.fromkeys(edited, "imported before, and edited or removed since") | reasons


def validate_text_columns(rows: RowSet, existing: Sequence[Case]) -> None:
    """Raise a UserError if a row is an `existing` case, read with more or fewer text columns."""
    split_text = re.compile(r"(?:^|\n\n)(?:[^:\n]+: )?").split
    texts = {case.report for case in existing} - {""}
    parts = {*split_text(text) for text in texts} - {""}
    for number, case in rows.cases.items():
        is_known = case.report in parts or texts.intersection(split_text(case.report))
        if is_known and case.report not in texts:
            raise UserError(
                f"row {number} is a case already, read from other columns. Name the columns of "
                "the earlier import with --report, or use a new directory."
            )


# ---- Sampling and splitting


def stratify_rows(schema: AnswerSchema, cases: dict[int, Case]) -> dict[str, list[int]]:
    """Return the row numbers by label; without labels, by the most common answer and the rest.

    Hashes give the order, so the order of the rows in the file has no effect.
    """
    numbers = sorted(cases, key=lambda number: hash_input(cases[number]))
    answers = {number: min(schema.list_answer_keys(cases[number].expected)) for number in numbers}
    majority = find_most_common(answers.values() or [""])
    strata = group_by(
        numbers, lambda n: answers[n] if schema.is_label_task or answers[n] == majority else ""
    )
    return dict(sorted(strata.items()))


def sample_rows(
    rows: RowSet, schema: AnswerSchema, rate: float, flags: ImportFlags, imported: Collection[int]
) -> tuple[RowSet, list[str]]:
    """Return the fraction `rate` of each stratum, and a hint if that makes labels rare.

    The `imported` rows count towards the sample, so a larger one only adds, and a corrected label
    adds nothing.
    """
    if rate == 1 or not rows.cases:
        return rows, []
    common_size = math.ceil(COMMON_LABEL_CASES / (1 - to_fraction(flags.held_out) or 1))
    strata = sorted(stratify_rows(schema, rows.cases).items(), key=lambda item: -len(item[1]))
    # The rounding remainder goes to the next stratum. It starts at a hash, so small files add up.
    remainder = int(min(map(hash_input, rows.cases.values()))[-2:], 16) / 256
    added = []
    open_count = -sum(number in imported for number in rows.cases)
    sizes = []
    for rank, (label, numbers) in enumerate(strata):
        kept_count, remainder = divmod(remainder + rate * len(numbers), 1)
        if flags.sample and rank < 2:  # one answer alone would test nothing
            kept_count = max(kept_count, 1)
        unused = [number for number in numbers if number not in imported]
        added += unused[: max(int(kept_count) - (len(numbers) - len(unused)), 0)]
        open_count += int(kept_count)
        if kept_count < common_size <= len(numbers) and flags.sample and schema.is_label_task:
            sizes.append(f"{label} from {math.ceil(common_size * len(rows.cases) / len(numbers))}")
    hint = f"A larger --sample gives more labels their own minimum recall: {', '.join(sizes[:8])}."
    # A corrected label moves a row between strata. The total keeps that from opening a position.
    added.sort(key=lambda number: hash_input(rows.cases[number]))
    skipped = rows.cases.keys() - imported - set(added[: max(open_count, 0)])
    return rows.skip_rows(skipped, BEYOND_SAMPLE), [hint] if sizes else []


def split_cases(
    rows: RowSet, schema: AnswerSchema, existing: Sequence[Case], held_out: float
) -> list[Case]:
    """Return `rows` with ids, and with the fraction `held_out` of each stratum held out.

    The `existing` cases decide how that is rounded, and never change splits.
    """
    everything = rows.cases | {-number: case for number, case in enumerate(existing, 1)}
    used_ids = {case.id for case in existing}
    remainder = Fraction(0)  # of rounding; it goes to the next stratum
    cases = []
    for numbers in stratify_rows(schema, everything).values():
        exact_count = to_fraction(held_out) * len(numbers)
        remainder += exact_count
        count = min(round(remainder), math.ceil(exact_count), len(numbers) - 1)
        remainder -= count
        count -= sum(everything[number].held_out for number in numbers)
        added = [rows.cases[number] for number in numbers if number in rows.cases]
        own_count = to_fraction(held_out) * len(added)
        count = min(max(count, math.floor(own_count)), math.ceil(own_count))
        for index, case in enumerate(added):
            input_hash = hash_input(case)
            case_id = case.id or input_hash[:8]
            if case_id in used_ids:
                case_id += "-" + input_hash[8:16]
            used_ids.add(case_id)
            cases.append(case._replace(id=case_id, held_out=index < count))
    # The start of the hash chose the split, so its end gives the order.
    return sorted(cases, key=lambda case: hash_input(case)[::-1])


# ---- Token budgets

TEXT_LIMITS = (1000, 3000, 7000, 15_000)
COMMON_CONTEXT_TOKENS = 8192  # nearly every model supports this context length
TOKENS_PER_IMAGE = 2048
TOKENS_PER_MESSAGE = 5  # that the chat template adds


def estimate_tokens(text: str) -> float:
    """Return an upper estimate: one for each UTF-8 byte, half for an ASCII letter or space."""
    return len(text.encode(errors="replace")) - len(re.findall("[a-zA-Z ]", text)) / 2


def estimate_context_tokens(variant: Variant, cases: Iterable[Case]) -> float:
    """Return the context length for the longest of `cases`, or for the longest English text."""

    def estimate_messages(messages: Iterable[ChatMessage]) -> float:
        return sum(estimate_tokens(each["content"]) + TOKENS_PER_MESSAGE for each in messages)

    inputs = [(variant.max_report_characters or 0) / 2]
    for case in cases:
        tokens = estimate_tokens(variant.truncate_input(case.report))
        inputs.append(
            tokens + estimate_messages(case.history) + len(case.images) * TOKENS_PER_IMAGE
        )
    prompt_tokens = estimate_messages(build_chat_template(variant)["messages"])
    return prompt_tokens + max(inputs) + variant.output_tokens


def round_up_to_power_of_two(value: float) -> int:
    return 1 << math.ceil(value - 1).bit_length()


def estimate_budgets(variant: Variant, cases: Sequence[Case]) -> dict[str, int]:
    """Return the token budgets that `cases` need. Models add whitespace to the correct reply."""
    format_reply = to_text if variant.schema.grader else variant.format_reply
    reply_tokens = max((estimate_tokens(format_reply(case.expected)) for case in cases), default=1)
    output_tokens = max(round_up_to_power_of_two(1.5 * reply_tokens), variant.output_tokens)
    context = estimate_context_tokens(variant._replace(output_tokens=output_tokens), cases)
    return {"output_tokens": output_tokens, "context_tokens": round_up_to_power_of_two(context)}


# ---- Few-shot examples

MAX_EXAMPLES = 24  # unless there are more labels; half as many in a task without labels
EXAMPLE_POOL_ROWS = 200  # of each stratum, by hash, among which the typical ones are found
EXAMPLE_CHARACTERS = 6000  # of all the examples together


def list_strata(schema: AnswerSchema, case: Case) -> Iterator[tuple[str, str]]:
    """Yield what examples should cover: each label, each list length, null and non-null."""
    for field in schema.fields:
        value = schema.list_answers(case.expected)[0][field.name]
        if field.is_list:
            yield field.name, f"{min(len(value), 4)} items"
        if field.type in ("label", "boolean"):
            yield from ((field.name, to_text(label)) for label in to_list(value))
        elif not field.is_list:
            yield field.name, "null" if value is None else "given"


def count_default_examples(schema: AnswerSchema, stratum_count: int, row_count: int) -> int:
    """Return the same number for each label. Examples of only some would bias the model."""
    label_count = len(schema.fields[0].labels) if schema.is_label_task else 0
    if not stratum_count or row_count // 5 < label_count:
        return 0
    has_labels = any(field.labels for field in schema.fields)
    count = max(MAX_EXAMPLES if has_labels else MAX_EXAMPLES // 2, stratum_count)
    if schema.is_label_task:
        count -= count % stratum_count
    return min(count, row_count // 5)


def select_examples(cases: dict[int, Case], variant: Variant, count: int | None) -> list[int]:
    """Return the row numbers of `count` examples, taken in rounds of one for each stratum."""
    plain = [number for number, case in cases.items() if not case.images and not case.history]
    strata = {number: set(list_strata(variant.schema, cases[number])) for number in plain}
    members = defaultdict(list)
    for number in sorted(plain, key=lambda number: hash_input(cases[number])):
        for stratum in strata[number]:
            members[stratum].append(number)

    # 1. By default, take at most a fifth of a stratum, and little of the context.
    characters = tokens = math.inf
    quotas = Counter({stratum: len(numbers) - 1 for stratum, numbers in members.items()})
    if count is None:
        characters = max(EXAMPLE_CHARACTERS, 200 * len(members))
        needed = estimate_context_tokens(variant, cases.values())
        tokens = max(COMMON_CONTEXT_TOKENS, round_up_to_power_of_two(needed)) - needed or 1
        quotas = Counter({stratum: len(numbers) // 5 for stratum, numbers in members.items()})
        count = count_default_examples(variant.schema, len(+quotas), len(cases))
    if not count:
        return []

    @cache
    def compute_cost(number: int) -> float:
        """Return the fraction of the budget that row `number` takes."""
        case = cases[number]
        text = variant.format_user_message(case.report) + variant.format_reply(case.expected)
        token_cost = (estimate_tokens(text) + 2 * TOKENS_PER_MESSAGE) / tokens
        return max((len(text) + 20) / characters, token_cost)

    # 2. Of each stratum, take the first rows that are short enough, or else its shortest, and
    # rank them by typicality. A list that is shorter than usual would show too little.
    pools = []
    for stratum in sorted(+quotas):
        usual_size = find_most_common(len(strata[number]) for number in members[stratum])
        costs = {n: compute_cost(n) for n in members[stratum] if len(strata[n]) >= usual_size}
        max_cost = max(1 / count, *sorted(costs.values())[: math.ceil(count / len(+quotas))])
        affordable = [number for number in costs if costs[number] <= max_cost]
        pools.append({n: cases[n] for n in affordable[: max(EXAMPLE_POOL_ROWS, count)]})
    classifier = TextClassifier({index: pool.values() for index, pool in enumerate(pools)})
    queues = []
    for index, pool in enumerate(pools):
        margins = {n: classifier.compute_margin(case.report, index) for n, case in pool.items()}
        queues.append(iter(sorted(margins.items(), key=lambda item: -item[1])))

    def take_next(queue: Iterator[tuple[int, float]]) -> dict[int, float]:
        for number, margin in queue:
            if number in strata and all(quotas[stratum] for stratum in strata[number]):
                quotas.subtract(strata.pop(number))
                return {number: margin}
        return {}

    # 3. Take rounds. The last example biases a small model most, so it is the most typical one.
    selected: list[int] = []
    last = None
    while len(selected) < count:
        scores = ChainMap(*map(take_next, queues))
        numbers = sorted(scores, key=lambda number: hash_input(cases[number]))
        del numbers[count - len(selected) :]
        if not numbers or sum(map(compute_cost, selected + numbers)) > 1:
            break
        selected += numbers
        last = max(numbers, key=scores.__getitem__)
    return sorted(selected, key=lambda number: number == last)


# ---- Requirements

DEFAULT_ACCURACY = "90%"
# Ollama's penalties would count against the words of the text and the last example's answer.
DEFAULT_KEYS = {"options": {"repeat_penalty": 1, "presence_penalty": 0}, "min_confidence": 0}


def create_requirements(rows: RowSet, schema_keys: JsonObject, system_prompt: str) -> JsonObject:
    """Return requirements.json for a first import. `schema_keys` has `labels` or `fields`."""
    longest = max(len(case.report) for case in rows.cases.values())
    subject = "picture" if any(case.images for case in rows.cases.values()) else "text"
    instruction = f"Extract the requested fields from the {subject}."
    prompt = "Text: {report}"
    if "labels" in schema_keys:
        instruction = f"Give the {subject} the one label that fits it best."
        prompt += f"\n\nWhich label fits this {subject}?"
    elif all(field.keys() == {"list", "labels"} for field in schema_keys["fields"].values()):
        instruction = f"Give the {subject} all the labels that apply to it."
        prompt += f"\n\nWhich labels apply to this {subject}?"
    document = {
        "application": instruction,
        **schema_keys,
        "system_prompt": system_prompt or instruction,
        "prompt": prompt if longest else instruction,
        "structured": "label" if "labels" in schema_keys else True,
        **DEFAULT_KEYS,
        "development_passes_required": DEFAULT_ACCURACY,
    }
    if parse_requirements(document).schema.recall_labels:
        document["label_accuracy_floor"] = 0.7
    if longest:
        sufficient = [limit for limit in TEXT_LIMITS if limit >= longest]
        document["max_report_characters"] = min(sufficient, default=max(TEXT_LIMITS))
    return document | {"context_tokens": 2048}


def warn_about_long_text(rows: RowSet, variant: Variant) -> Strings:
    """Yield a warning if the longest of `rows` leaves little of a common context length."""
    number = max(rows.cases, key=lambda number: estimate_tokens(rows.cases[number].report))
    tokens = estimate_context_tokens(variant, [rows.cases[number]])
    if tokens > COMMON_CONTEXT_TOKENS * 3 / 4:
        yield (
            f"Row {number} needs up to {tokens:.0f} tokens, which limits the examples and the "
            "models that fit. If it is not typical, shorten it and import into a new directory."
        )


def update_budgets(document: JsonObject, cases: list[Case], before: dict[str, int]) -> JsonObject:
    """Return `document` with the token budgets that `cases` need, if more than `before` needed.

    A new budget makes every reply stale, so only what this import adds may be a reason for one.
    """
    variant = parse_requirements(document).base
    document = dict(document)
    for key, tokens in estimate_budgets(variant, cases).items():
        if tokens > max(getattr(variant, key), before.get(key, 0)):
            document[key] = tokens
    if "examples" in document:  # last, since they are long
        document["examples"] = document.pop("examples")
    return document


def update_required_accuracy(
    document: JsonObject, existing: list[Case], new: list[Case], is_default: bool
) -> JsonObject:
    """Return `document` with a percentage for a count, and one that no constant answer meets."""
    key = "development_passes_required"
    development = [case for case in existing + new if not case.held_out]
    old_count = sum(not case.held_out for case in existing)
    if not new or not development:
        return document
    document = dict(document)
    if COUNT.is_valid(document.get(key)) and document[key] <= old_count:
        document[key] = format_required_accuracy(document[key], old_count)
    elif is_default:  # it may have had to be higher with fewer cases
        document[key] = DEFAULT_ACCURACY
    constant_passes = count_constant_passes(parse_requirements(document), development)
    if STRING.is_valid(document.get(key)) and 0 < constant_passes < len(development):
        document[key] = f"{100 * constant_passes // len(development) + 1}%"
    return document


# ---- The printed summary

MANY_CASES = 2000
NULL_MARKERS = {"n/a", "na", "nan", "null", "none", "-", "--", "?"}


def summarize_columns(table: Table, columns: ColumnMapping) -> Strings:
    roles: dict[str, Sequence[Json]] = {
        "text": columns.report,
        "images": [columns.images],
        "history": ["history"] if has_history(table) else [],
        "answer": columns.expected,
        "id": [columns.id],
    }
    used = {*names for names in roles.values()}
    unused = [name for name in table.columns if name not in used]
    roles["not used"] = [name for name in unused if not all(map(is_null, table.list_cells(name)))]
    yield f"Read {format_count(len(table.rows), 'row')}."
    for role, names in roles.items():
        if any(names):
            yield f"  {role}: {truncate(', '.join(map(quote, names)), 400)}"
    for name in roles["not used"]:
        if is_image_column(table, name):
            yield f"  To show the model the images, import again with {format_flag('images', name)}"


def summarize_rows(table: Table, rows: RowSet, new: Sequence[Case]) -> Strings:
    held_out_count = sum(case.held_out for case in new)
    yield f"{len(new) - held_out_count:7} added to {DEVELOPMENT}"
    yield f"{held_out_count:7} added to {HELD_OUT}"
    for reason, numbers in group_by(rows.skip_reasons, rows.skip_reasons.get).items():
        location = "" if reason == BEYOND_SAMPLE else f": {format_rows(numbers)}"
        yield f"{len(numbers):7} left out, {reason}{location}"
    if table.rows_above_header:
        yield f"Skipped, above the header: {format_rows(table.rows_above_header)}."


def summarize_requirements(before: JsonObject, after: JsonObject, new: Sequence[Case]) -> Strings:
    """Yield what changed in requirements.json, and the request for the first `new` case."""
    variant = parse_requirements(after).base
    if before:
        yield from (f"In {REQUIREMENTS}, {change}" for change in list_differences(before, after))
    else:
        yield (
            f"Wrote {REQUIREMENTS}, with {format_count(len(variant.examples), 'example')}. The "
            f"required accuracy is {after['development_passes_required']}, in replies like this: "
            f"{truncate(format_placeholder(variant.reply_field), 600)}"
        )
    if new:
        case = min(new, key=lambda case: case.held_out)
        yield "The first case, as it will be sent:"
        for line in truncate(variant.format_user_message(case.report), 300).splitlines():
            yield "  " + line
        if case.images:
            yield f"  with {', '.join(case.images)}"
        yield f"The correct reply: {truncate(variant.format_reply(case.expected), 300)}"


def hint_trained_classifier(schema: AnswerSchema, left_out: list[Case], new: list[Case]) -> Strings:
    """Yield what a classifier that is trained on the `left_out` rows gets on the `new` cases."""
    training = thin_cases(sorted(left_out, key=hash_input), 8 * TRAINING_CHARACTERS)
    tested = thin_cases([case for case in new if not case.held_out])
    if training and (accuracy := evaluate_classifier(schema, training, tested)):
        yield (
            f"A TF-IDF classifier, trained on {format_count(len(training), 'row')} beyond the "
            f"sample, gets {accuracy} development cases, {format_accuracy(*accuracy)}. If that is "
            "enough, this job needs no language model."
        )


def warn_about_answers(schema: AnswerSchema, rows: RowSet, is_new_schema: bool) -> Strings:
    """Yield a warning where the answers may hold something that the user did not mean."""
    for field in schema.graded_fields:
        answers = {n: schema.list_answers(c.expected)[0][field.name] for n, c in rows.cases.items()}
        column = drop_nulls([(n, value) for n in answers for value in to_list(answers[n])])
        texts = [(number, value) for number, value in column if isinstance(value, str)]
        is_prose = (len(text) > 100 or "\n" in text or text[0] == "{" for _, text in texts)
        if not field.labels and is_majority(is_prose):
            yield f'{field.name} holds prose or JSON, to be matched word for word. Add a "grader".'
        markers = {number: text for number, text in texts if normalize_text(text) in NULL_MARKERS}
        if markers and (field.nullable or 10 * len(markers) < len(column)):
            yield (
                f"{field.name}, {format_rows(markers)}: {quote(markers[min(markers)])} is read as "
                "the answer itself. If it means that there is none, empty the cell."
            )
        if not field.labels or not is_new_schema:  # labels in the requirements are established
            continue
        if all(parse_number(label) is not None or len(label) == 1 for label in field.labels):
            yield f"Labels such as {quote(field.labels[0])} need an explanation in system_prompt."
        counts = Counter(text for _, text in texts)
        unique = [f"{quote(text)} (row {number})" for number, text in texts if counts[text] == 1]
        if unique and len(texts) >= 5 * len(counts):
            yield f"Labels in one row only, perhaps by mistake: {', '.join(unique[:10])}."


# ---- The pipeline


class Dataset(NamedTuple):
    """What the directory holds before an import."""

    files: JsonObject  # by name; an import adds new requirements and updated answers in place
    requirements: Requirements | None  # not updated: None marks a first import
    cases: list[Case]
    stored_flags: JsonObject
    state: ImportState


def parse_dataset(files: JsonObject, hash_image: FileHasher) -> Dataset:
    requirements = None if files[REQUIREMENTS] == {} else parse_requirements(files[REQUIREMENTS])
    variant = requirements.base if requirements else Variant(AnswerSchema(), "")
    errors = ValidationErrors()
    cases = parse_cases(files, variant, hash_image, errors)
    errors.raise_if_any()
    stored = files[DEVELOPMENT].get("import")
    stored = stored if is_object(stored) else {}
    location = f"{DEVELOPMENT}, import"
    flags = errors.read_keys(location, stored, get_validators(ImportFlags))
    state = errors.read_object(location, stored, ImportState)
    errors.raise_if_any()
    state = state._replace(bare_joins="bare_joins" in read_input_columns(files[DEVELOPMENT], cases))
    return Dataset(files, requirements, cases, flags, state)


def reparse_cases(dataset: Dataset, hash_image: FileHasher) -> Dataset:
    """Return `dataset` with its cases read again, after a change to its files."""
    return dataset._replace(cases=parse_dataset(dataset.files, hash_image).cases)


def merge_flags(table: Table, stored: JsonObject, given: JsonObject) -> ImportFlags:
    """Return the `given` flags over the `stored` ones, without stored columns of another file."""
    present = set(map(normalize_text, table.columns if table.has_header else ()))
    keys = stored | given
    for role in (stored.keys() - given) & set(ColumnMapping._fields):
        if keys[role] and present.isdisjoint(map(normalize_text, to_list(keys[role]))):
            del keys[role]
    for key in "any_of", "types", "separators":
        earlier = [flag for flag in stored.get(key, []) if flag not in given.get(key, [])]
        keys[key] = earlier + given.get(key, []) or ()
    return ImportFlags(**keys)


def read_mapped_table(
    data: bytes, suffix: str, given: JsonObject, dataset: Dataset
) -> tuple[Table, ColumnMapping, ImportFlags]:
    """Return the table in `data`, its column mapping, and the flags that apply to it."""
    schema = dataset.requirements.schema if dataset.requirements else AnswerSchema()
    field_names = [field.name for field in schema.fields if not schema.is_label_task]
    stored = ImportFlags(**dataset.stored_flags)
    known_columns = [*field_names, *stored.report, *stored.expected]
    table = read_table(data, suffix, ImportFlags(**given), known_columns)
    flags = merge_flags(table, dataset.stored_flags, given)
    columns = map_columns(table, flags, find_answer_columns(table, flags, field_names))
    if schema.is_label_task and any(isinstance(case.expected, list) for case in dataset.cases):
        flags = flags._replace(any_of=columns.expected)
    return table, columns, flags._replace(**columns._asdict())


def update_answers(
    rows: RowSet, requirements: Requirements, dataset: Dataset, should_update: bool
) -> list[str]:
    """Return what to report if `rows` differ from the answers in `dataset.files`.

    With `should_update`, give those files the answers of `rows`.
    """
    files = dataset.files
    entries = [*files[name]["cases"] for name in CASE_FILES]
    cases = list(dataset.cases)
    for keys in files[REQUIREMENTS], *(files[REQUIREMENTS].get("variants") or {}).values():
        entries += keys.get("examples") or ()
    cases += [Case("", entry["report"]) for entry in entries[len(cases) :]]
    list_keys = requirements.schema.list_answer_keys
    changes = []
    for index, number in match_existing(rows, find_shortest_variant(requirements), cases).items():
        old = entries[index]["expected"]
        new = rows.cases[number].expected
        if list_keys(old) == list_keys(new):
            continue
        subject = f"case {cases[index].id}" if cases[index].id else "an example in every request"
        changes.append(f"Row {number} updates {subject}: {quote(old)} -> {quote(new)}")
        if should_update:
            entries[index]["expected"] = new
    if changes and not should_update:
        count = format_count(len(changes), "stored answer")
        return [f"This file differs from {count}. Add --update to take its answers."]
    return changes


def needs_default_examples(dataset: Dataset, flags: ImportFlags) -> bool:
    """Return whether this is the first import of development cases, into generated requirements."""
    if flags.held_out == 1 or not all(case.held_out for case in dataset.cases):
        return False
    if not dataset.requirements:
        return not dataset.cases
    return bool(dataset.state.bar) and "examples" not in dataset.files[REQUIREMENTS]


def list_verbatim_columns(dataset: Dataset, flags: ImportFlags) -> list[str]:
    """Return the answer columns in which JSON stays text: for a grader, or by their type."""
    schema = dataset.requirements.schema if dataset.requirements else AnswerSchema()
    if schema.grader and not schema.fields:
        return list(flags.expected)
    typed = list(parse_assignments(flags.types))
    return typed + [
        field.name for field in schema.fields if field.type == "text" and not field.is_list
    ]


def validate_distinct_answers(table: Table, rows: RowSet) -> None:
    """Raise a UserError if several `rows` all have one answer, which would test nothing."""
    answers = [to_json(case.expected) for case in rows.cases.values()]
    if len(answers) > 1 and len(set(answers)) == 1:
        message = f"every row has the answer {answers[0]:.60}. Name another column with --expected."
        for column in table.columns:
            if any(is_offset_pair(to_list(cell or None)[0]) for cell in table.list_cells(column)):
                message += f" The column {quote(column)} holds {OFFSETS_HINT}"
        raise UserError(message)


def reject_long_texts(cases: Mapping[int, Case], limit: float) -> None:
    reject_rows(
        [number for number, case in cases.items() if len(case.report) > limit],
        f"longer than max_report_characters ({limit}). Add --clip to have requests truncated.",
    )


def update_requirements(
    dataset: Dataset, examples: list[Case], new: list[Case]
) -> tuple[JsonObject, str]:
    """Return requirements.json with `examples`, and the budgets and accuracy that `new` needs.

    Also return the required accuracy if `import` controls it, or "" if the user does.
    """
    document = dataset.files[REQUIREMENTS]
    if examples:
        entries = [{"report": case.report, "expected": case.expected} for case in examples]
        document = document | {"examples": [*(document.get("examples") or ()), *entries]}
    old = dataset.requirements
    old_budgets = estimate_budgets(old.base, dataset.cases) if old else {}
    document = update_budgets(document, dataset.cases + new, old_budgets)
    is_default = not old or old.criteria.development_passes_required == dataset.state.bar
    document = update_required_accuracy(document, dataset.cases, new, is_default)
    return document, document["development_passes_required"] if is_default else ""


def serialize_dataset(dataset: Dataset, new: list[Case], stored: JsonObject) -> JsonObject:
    """Return the two case files, by name, with the `new` cases and the `stored` settings."""
    files = {}
    for name in CASE_FILES:
        added = [
            {"id": case.id, "report": case.report, "expected": case.expected}
            | serialize_object(case)
            for case in new
            if case.held_out == (name == HELD_OUT)
        ]
        files[name] = dataset.files[name] | {"cases": dataset.files[name]["cases"] + added}
    files[DEVELOPMENT]["import"] = stored
    return files


class Importer:
    """Adds the rows of one file to a dataset. The stages run in the order of their definition."""

    def __init__(
        self, data: bytes, suffix: str, given: JsonObject, dataset: Dataset, images: ImageResolver
    ) -> None:
        """`given` holds the flags of this command, without those of earlier imports."""
        self.given = given
        self.dataset = dataset
        self.images = images
        self.table, self.columns, self.flags = read_mapped_table(data, suffix, given, dataset)
        self.old_document = copy.deepcopy(dataset.files[REQUIREMENTS])
        self.sample_rate = dataset.state.sample_rate
        # --held-out 0 or 1 ignores the stored sample rate, and is not stored itself.
        self.is_one_split = given.get("held_out") in (0, 1)
        self.notes: list[str] = []  # warnings and hints

    def import_cases(self) -> tuple[JsonObject, list[str]]:
        """Return the files to write, by name, and the summary to print."""
        rows, requirements = self.parse_rows()
        rows = deduplicate_rows(rows, requirements)
        self.reconcile_answers(rows, requirements)
        rows = skip_leaked_rows(rows, requirements)
        variant = find_shortest_variant(requirements)
        imported = find_imported_rows(rows, variant, self.dataset.cases, self.dataset.state.seen)
        rows, examples = self.take_examples(rows, requirements.base, imported)
        rows, new = self.select_cases(rows, requirements.schema, imported)
        files = self.build_files(examples, new)
        document = files.get(REQUIREMENTS, self.old_document)
        self.add_hints(document, new)
        return files, [
            *summarize_columns(self.table, self.columns),
            *summarize_rows(self.table, rows, new),
            *summarize_requirements(self.old_document, document, new),
            *("- " + note for note in self.notes),
        ]

    def parse_rows(self) -> tuple[RowSet, Requirements]:
        """Return the rows with their answers, and the requirements. A first import creates them."""
        dataset = self.dataset
        rows = read_inputs(self.table, self.columns, self.images, dataset.state.bare_joins)
        verbatim_columns = list_verbatim_columns(dataset, self.flags)
        cells = read_answer_cells(self.table, self.columns.expected, rows, verbatim_columns)
        rows, system_prompt = extract_system_prompt(rows)
        if self.columns.report != dataset.stored_flags.get("report"):
            validate_text_columns(rows, dataset.cases)

        parser = AnswerParser(rows, cells, self.flags, ImportFlags(**self.given))
        is_first = not self.old_document
        if is_first:
            document = create_requirements(rows, parser.infer_schema(), system_prompt)
            dataset.files[REQUIREMENTS] = document
        requirements = parse_requirements(dataset.files[REQUIREMENTS])
        parser.validate_flags(requirements.schema)
        rows = parser.parse_answers(requirements.schema)
        self.flags = self.flags._replace(separators=parser.list_separator_flags())
        if is_first:
            validate_distinct_answers(self.table, rows)
        self.notes += warn_about_answers(requirements.schema, rows, is_new_schema=is_first)
        if system_prompt not in ("", requirements.base.system_prompt):
            self.notes.append(
                "The rows' system message is left out: a model is sent your system_prompt."
            )
        return rows, requirements

    def reconcile_answers(self, rows: RowSet, requirements: Requirements) -> None:
        """Report the stored answers that differ from `rows`. With --update, replace them."""
        if not self.old_document:  # any existing cases must fit the new schema
            self.dataset = reparse_cases(self.dataset, self.images.hash)
        changes = update_answers(rows, requirements, self.dataset, self.flags.update)
        if changes and self.flags.update:
            self.dataset = reparse_cases(self.dataset, self.images.hash)
        self.notes += changes

    def take_examples(
        self, rows: RowSet, variant: Variant, imported: Collection[int]
    ) -> tuple[RowSet, list[Case]]:
        """Return `rows` without the examples, and the examples, which exclude `imported` rows."""
        unused = {number: case for number, case in rows.cases.items() if number not in imported}
        if not self.flags.clip:
            reject_long_texts(unused, variant.max_report_characters or math.inf)
        if not self.flags.examples and not needs_default_examples(self.dataset, self.flags):
            return rows, []
        numbers = select_examples(unused, variant, self.flags.examples)
        if rows.cases:
            self.notes += warn_about_long_text(rows, variant)
        examples = [unused[number] for number in numbers]
        return rows.skip_rows(numbers, f"to serve as examples in {REQUIREMENTS}"), examples

    def select_cases(
        self, rows: RowSet, schema: AnswerSchema, imported: Mapping[int, str]
    ) -> tuple[RowSet, list[Case]]:
        """Return `rows` after sampling and without the `imported` ones, and their new cases."""
        rate = 1 if self.is_one_split else self.sample_rate
        if self.flags.sample:
            rate = self.sample_rate = min(self.flags.sample / max(len(rows.cases), 1), 1)
        sample, hints = sample_rows(rows, schema, rate, self.flags, imported)
        left_out = [case for number, case in rows.cases.items() if number not in sample.cases]
        known = sorted(imported.keys() & sample.cases)
        for reason, numbers in group_by(known, imported.__getitem__).items():
            sample = sample.skip_rows(numbers, reason)
        new = split_cases(sample, schema, self.dataset.cases, self.flags.held_out)
        if len(self.dataset.cases) + len(new) > MAX_CASES:
            raise UserError(
                f"{len(new)} more cases would make over {MAX_CASES:,}. Add fewer with --sample."
            )
        self.notes += hints
        self.notes += hint_trained_classifier(schema, left_out, new)
        return sample, new

    def build_files(self, examples: list[Case], new: list[Case]) -> JsonObject:
        """Return the two case files by name, and the requirements if they changed."""
        dataset = self.dataset
        document, default_accuracy = update_requirements(dataset, examples, new)
        seen = {*dataset.state.seen.split(), *map(hash_seen_row, examples + new)}
        state = dataset.state._replace(
            sample_rate=self.sample_rate, bar=default_accuracy, seen=" ".join(sorted(seen))
        )
        flags = self.flags._replace(sample=None)
        if self.is_one_split:
            flags = flags._replace(held_out=ImportFlags(**dataset.stored_flags).held_out)
        files = serialize_dataset(dataset, new, serialize_object(flags) | serialize_object(state))
        if document != self.old_document:
            files[REQUIREMENTS] = document
        return files

    def add_hints(self, document: JsonObject, new: list[Case]) -> None:
        if len(new) >= MANY_CASES:
            self.notes.append(
                "Each model will run all of these. In a new directory, try --sample 400."
            )
        if development := [case for case in self.dataset.cases + new if not case.held_out]:
            self.notes += validate_rule(parse_requirements(document), development)


# ==== Starter tasks ===============================================================================

STARTER_SOURCE = "A starter, model-written and model-labelled. Replace these cases with your own."
STARTER_ROWS = {
    "labels": """text;label
My card was charged twice for one order.;billing
The tracking page has not changed for a week.;shipping
These boots are too small. Can I send them back?;returns
Please put our VAT number on the invoice.;billing
Could the courier leave the parcel next door?;shipping
I would like to exchange the red lamp for a white one.;returns
Why was my payment declined?;billing
Do you deliver to the Azores, and how long does it take?;shipping
I have changed my mind about the rug. How do I return it?;returns
The total on my bill is higher than at the checkout.;billing
My package went to the wrong street.;shipping
The kettle was a gift and I already have one. Will you take it back?;returns
""",
    "fields": """text;customer;date;product;quantity
Ana Ruiz wants 24 mugs on 4 March 2026.;Ana Ruiz;2026-03-04;mugs;24
Send Oak Hall 6 chairs by 2026-05-19.;Oak Hall;2026-05-19;chairs;6
3 desk lamps for Li Wei, June 2, 2026.;Li Wei;2026-06-02;desk lamps;3
Tom Berg: 10 towels, due 9 July 2026.;Tom Berg;2026-07-09;towels;10
Café Luz needs 1,250 straws. No rush.;Café Luz;;straws;1250
Two tents to Ida Moe on May 1, 2026.;Ida Moe;2026-05-01;tents;2
Due 2026-08-14: 40 pens for Raj Rao.;Raj Rao;2026-08-14;pens;40
Sam Cole would like 5 notebooks.;Sam Cole;;notebooks;5
""",
}
STARTER_REQUIREMENTS: JsonObject = {
    "labels": {
        "application": "Sort a shop's e-mails into the teams billing, shipping and returns.",
        "labels": ["billing", "shipping", "returns"],
        "system_prompt": "Choose the team for a customer's e-mail. billing: payments and invoices. "
        "shipping: parcels and delivery. returns: sending an item back.",
        "prompt": "E-mail: {report}",
        "structured": "label",
    },
    "fields": {
        "application": "Pull the customer, date, product and quantity out of an order.",
        "fields": {
            "customer": {"type": "text", "description": "the person or firm, as named in the text"},
            "date": {"type": "date", "description": "the day of delivery"},
            "product": {"type": "similar", "description": "what is ordered, as named in the text"},
            "quantity": {"type": "number"},
        },
        "system_prompt": "Extract the order.",
        "prompt": "Order: {report}",
    },
}


def create_starter(kind: str, images: ImageResolver) -> JsonObject:
    """Return the files of the starter task `kind`, by importing its rows."""
    files: JsonObject = {name: {"source": STARTER_SOURCE, "cases": []} for name in CASE_FILES}
    accuracy = {"development_passes_required": "75%"}
    files[REQUIREMENTS] = STARTER_REQUIREMENTS[kind] | DEFAULT_KEYS | accuracy
    dataset = parse_dataset(files, images.hash)
    changed, _ = Importer(STARTER_ROWS[kind].encode(), ".csv", {}, dataset, images).import_cases()
    del changed[DEVELOPMENT]["import"]
    return files | changed


# ==== Scheduler ===================================================================================

MAX_FAILURE_COUNT = 3  # timeouts, or empty replies from a model that has no correct answer
EMPTY_REPLY_REASONS = (Reason.EMPTY, Reason.ONLY_THINKING, Reason.THINKING_LIMIT)
REQUEST_OVERHEAD_CHARACTERS = 400  # the fixed cost of a request, in characters of input text
PREFIX_CHARACTERS = 200  # cases that share this many share Ollama's prompt cache
BLOCK_CASES = 100  # a loss affects only its block of cases with one label, which bounds the cost
MIN_NEIGHBOUR_WEIGHT = 0.1  # between any two cases of one block
SIMILARITY_WEIGHT = 10  # times the Jaccard similarity of the words

PrioritizedCases = Iterator[tuple[float, Case]]


class RecordFlags(NamedTuple):
    stop_early: bool = False
    limit: int | None = None
    only: Sequence[str] = ()
    again: Sequence[str] | None = None  # empty: all
    hardware: str = ""

    def select_cases(self, task: Task) -> list[Case]:
        return task.development[: self.limit] if self.limit else task.cases


def find_results(selection: Selection, names: Sequence[str]) -> list[EvaluationResult]:
    """Return the results of the candidates in `names`, under the variants in `names`.

    Without a candidate or without a variant in `names`, all of them are meant.
    """
    known_tags = {normalize_tag(c.tag): c.tag for c in selection.task.candidates}
    known_variants = list(filter(None, selection.rule.variant_names))
    tags = set()
    variants = set()
    for name in names:
        if name in known_variants:
            variants.add(name)
        elif normalize_tag(name) in known_tags:
            tags.add(known_tags[normalize_tag(name)])
        else:
            hint = suggest_name(name, [*known_tags.values(), *known_variants])
            raise UserError(f"{name} is neither a candidate nor a variant. {hint}")
    results = [
        result
        for (tag, variant), result in selection.results.items()
        if (not tags or tag in tags) and (not variants or variant in variants)
    ]
    if not results:  # thinking is the only capability that a variant can require
        raise UserError(f"{join_words(names)}: no such configuration. `pin` one that can think.")
    return results


def find_runnable(selection: Selection, names: Sequence[str]) -> list[EvaluationResult]:
    """Return the results that `names` select, without those that are excluded or not installed."""
    results = find_results(selection, names)
    return [r for r in results if not r.exclusion_reasons and not r.unavailable_reason]


def build_remeasurement(
    results: Iterable[EvaluationResult], cases: Sequence[Case]
) -> Remeasurement:
    """Return the observation that invalidates the replies of `results` to `cases`."""
    hashes = {*result.reply_hashes[case.id] for result in results for case in cases}
    return Remeasurement(running=True, hashes=sorted(hashes))


def find_latency_losers(selection: Selection) -> Iterator[EvaluationResult]:
    """Yield each result that cannot be chosen, but could if its replies were instant."""
    rule = selection.rule
    to_beat = rule.choose_pessimistic(result.accumulator for result in selection.admitted)
    for result in selection.admitted:
        instant = result.optimistic._replace(median_ms=Fraction(0), p90_ms=Fraction(0))
        has_lost = result.configuration not in selection.possible_choices
        if has_lost and rule.choose([instant, to_beat]) is instant:
            yield result


def get_prefix(case: Case) -> str:
    text = "".join(message["content"] for message in case.history) + case.report
    return text[:PREFIX_CHARACTERS]


def compute_loss(result: CaseResult) -> float:
    """Return 1 for an error, and for a correct reply the probability of any other reply."""
    if not result.is_correct:
        return 1
    return 0 if result.confidence is None else 1 - result.confidence


def estimate_prior_losses(cases: Sequence[Case]) -> dict[str, float]:
    """Return, by case id, a loss from 0 for the most typical text to 0.5 for the least typical."""
    classifier = TextClassifier(group_by(thin_cases(cases), lambda case: case.labels))
    margins = {case.id: classifier.compute_margin(case.report, case.labels) for case in cases}
    ordered = sorted(margins.values())
    ranks = {key: compute_midrank(ordered, margin) for key, margin in margins.items()}
    return {key: (1 - rank / len(ordered)) / 2 for key, rank in ranks.items()}


def merge_by_priority(iterators: Iterable[PrioritizedCases]) -> PrioritizedCases:
    """Yield the first item of highest priority, and only then advance its iterator.

    So the `iterators` need not be sorted, and each can use the result of its previous case.
    """
    return iter(heapq.merge(*iterators, key=operator.itemgetter(0), reverse=True))


class CaseOrder:
    """Puts likely errors first. The order changes the request count, never the choice.

    A case's expected loss is a weighted mean of its prior, the losses of other configurations on
    it, and the losses of this configuration on similar cases in the same block.
    """

    def __init__(self, cases: Sequence[Case]) -> None:
        self.prior_losses = estimate_prior_losses(cases)
        self.losses: dict[str, dict[Configuration, float]] = defaultdict(dict)  # by case id
        self.words = {case.id: set(split_words(case.report)) for case in cases}
        counts = Counter(map(get_prefix, cases))
        # By prefix. The cases whose prefix is unique are together under None.
        self.groups = group_by(
            cases, lambda c: get_prefix(c) if counts[get_prefix(c)] > 1 else None
        )

    def compute_weight(self, first: Case, second: Case) -> float:
        """Return the weight of one case's loss for the other. The prior has the weight 1."""
        shared_count = len(self.words[first.id] & self.words[second.id])
        word_count = len(self.words[first.id]) + len(self.words[second.id]) - shared_count
        return MIN_NEIGHBOUR_WEIGHT + SIMILARITY_WEIGHT * shared_count / max(word_count, 1)

    def iterate_cases(self, configuration: Configuration, cases: Iterable[Case]) -> Iterator[Case]:
        """Yield `cases`. Each one's loss must be in `losses` before the next one is taken."""
        case_ids = {case.id for case in cases}
        groups = [self.iterate_group(configuration, prefix, case_ids) for prefix in self.groups]
        return (case for _, case in merge_by_priority(groups))

    def iterate_group(
        self, configuration: Configuration, prefix: str | None, case_ids: set[str]
    ) -> PrioritizedCases:
        """Yield the cases of one group. Once Ollama caches `prefix`, they precede all others."""
        blocks = []
        by_label = group_by(self.groups[prefix], lambda case: min(case.labels, default=None))
        for cases in by_label.values():
            for block in itertools.batched(cases, BLOCK_CASES, strict=False):
                blocks.append(self.iterate_block(configuration, block, case_ids))
        is_cached = False
        for priority, case in merge_by_priority(blocks):
            yield math.inf if is_cached else priority, case
            is_cached = prefix is not None

    def iterate_block(
        self, configuration: Configuration, block: Sequence[Case], case_ids: set[str]
    ) -> PrioritizedCases:
        """Yield those of `block` that are in `case_ids`, each time the one of highest priority."""
        pending = [case for case in block if case.id in case_ids]
        sums = {c.id: self.prior_losses[c.id] + sum(self.losses[c.id].values()) for c in pending}
        weights = {c.id: 1.0 + len(self.losses[c.id]) for c in pending}

        def compute_priority(case: Case) -> float:
            """Return the expected loss for each character of cost."""
            cost = len(case.report) + REQUEST_OVERHEAD_CHARACTERS
            return sums[case.id] / weights[case.id] / cost

        def add_loss(finished: Case) -> None:
            if (loss := self.losses[finished.id].get(configuration)) is not None:
                for case in pending:
                    weight = self.compute_weight(finished, case)
                    sums[case.id] += weight * loss
                    weights[case.id] += weight

        for case in block:
            add_loss(case)
        while pending:
            case = max(pending, key=compute_priority)
            pending.remove(case)
            yield compute_priority(case), case
            add_loss(case)


class RequestScheduler:
    """Owns the requests that one `record` has yet to send, and the metrics as they grow."""

    def __init__(self, selection: Selection, flags: RecordFlags) -> None:
        self.flags = flags
        self.rule = selection.rule
        self.case_order = CaseOrder(selection.task.development if flags.stop_early else [])
        self.sent: set[str] = set()  # reply hashes; each is requested once, whatever the result
        self.reset(selection)

    def reset(self, selection: Selection) -> None:
        """Start again from `selection`, without the requests that were already sent."""
        self.selection = selection
        self.accumulators = {r: r.accumulate_results(r.development) for r in selection.admitted}
        self.to_beat = self.rule.choose_pessimistic(self.accumulators.values())
        self.failure_counts: Counter[EvaluationResult] = Counter()
        self.case_order.losses.clear()
        self.pending_hashes: set[str] = set()
        self.pending_cases: dict[EvaluationResult, dict[str, Case]] = {
            result: {} for result in find_runnable(selection, self.flags.only)
        }
        in_scope = {case.id for case in self.flags.select_cases(selection.task)}
        for result in selection.admitted:
            for each in result.development + result.held_out:
                self.count_result(result, each)
                if (
                    not each.is_resolved
                    and each.case.id in in_scope
                    and result in self.pending_cases
                ):
                    self.add_pending_case(result, each.case)
        self.pending_hashes -= self.sent

    def has_sent(self, result: EvaluationResult, case: Case) -> bool:
        """Return whether this `record` sent the request whose latency counts for `case`."""
        return result.reply_hashes[case.id][0] in self.sent

    def invalidate_replies(self, remeasurement: Remeasurement) -> None:
        """Log `remeasurement`, and schedule its requests a second time."""
        run_log = self.selection.run_log
        run_log.append_observation(Remeasurement(running=False))  # or an equal one would resume
        run_log.append_observation(remeasurement)
        self.sent.difference_update(remeasurement.hashes)
        self.reset(Selection(self.selection.task, run_log))

    def add_pending_case(self, result: EvaluationResult, case: Case) -> None:
        self.pending_cases[result][case.id] = case
        repeats = result.grade_repeats(case, result.run_log.replies)
        for reply_hash, repeat in zip(result.reply_hashes[case.id], repeats, strict=True):
            if not repeat.is_resolved:  # before any threshold: a retry would bring no logprobs
                self.pending_hashes.add(reply_hash)

    def has_requests(self, result: EvaluationResult, case: Case) -> bool:
        return not self.pending_hashes.isdisjoint(result.reply_hashes[case.id])

    def take_requests(self, result: EvaluationResult, case: Case) -> Iterator[tuple[int, str]]:
        """Yield each pending repeat of `case` with its reply hash, and mark it as sent."""
        for repeat, reply_hash in enumerate(result.reply_hashes[case.id]):
            if reply_hash in self.pending_hashes:
                self.pending_hashes.remove(reply_hash)
                self.sent.add(reply_hash)
                yield repeat, reply_hash

    def count_result(self, result: EvaluationResult, case_result: CaseResult) -> None:
        if case_result.is_resolved:
            losses = self.case_order.losses[case_result.case.id]
            losses[result.configuration] = compute_loss(case_result)
            has_correct = self.accumulators[result].correct[ALL_CASES]
            is_empty = case_result.reason in EMPTY_REPLY_REASONS and not has_correct
            self.failure_counts[result] += is_empty or case_result.reason is Reason.TIMED_OUT

    def finish_case(self, result: EvaluationResult, case_result: CaseResult) -> None:
        """Take in the result of a pending case that has no request left."""
        del self.pending_cases[result][case_result.case.id]
        self.count_result(result, case_result)
        if case_result.stored and not case_result.case.held_out:
            self.accumulators[result].add_result(case_result)
            self.add_run(result, result.run_log.runs[case_result.stored.run_index])

    def add_run(self, result: EvaluationResult, run: ModelRun) -> None:
        """Take in the memory of `run`. A pessimistic bound only improves, so compare just this."""
        accumulator = self.accumulators[result]
        accumulator.add_run(run)
        pessimistic = accumulator.compute_metrics(Bound.PESSIMISTIC)
        self.to_beat = self.rule.choose([pessimistic, self.to_beat])

    def order_configurations(self) -> list[Configuration]:
        """Return smallest first. Each comes again, for held-out cases that had to wait."""
        order = sorted(
            self.pending_cases, key=lambda r: (r.observed.download_bytes, r.candidate.tag)
        )
        groups = list(group_by(order, lambda result: result.load_key).values())
        if self.flags.again is not None and not self.flags.stop_early:
            groups.reverse()
        twice_while_loaded = [*group * 2 for group in groups]
        return [result.configuration for result in twice_while_loaded + order]

    def should_run(self, result: EvaluationResult, held_out: bool) -> bool:
        """Return whether more cases of the given split are worth running."""
        accumulator = self.accumulators[result]
        has_failed = self.failure_counts[result] >= MAX_FAILURE_COUNT
        if has_failed and not self.rule.can_win(accumulator, to_beat=None):
            return False
        if not self.flags.stop_early:
            return True
        if not held_out:
            return self.rule.can_win(accumulator, self.to_beat)
        if not self.to_beat or self.to_beat.configuration != result.configuration:
            return False
        return len(self.rule.list_possible_choices(self.accumulators.values())) == 1

    def list_cases(self, result: EvaluationResult, held_out: bool) -> list[Case]:
        """Return the cases of one split that have requests to send, if they are worth running."""
        cases = self.pending_cases[result].values() if self.should_run(result, held_out) else ()
        return [c for c in cases if c.held_out == held_out and self.has_requests(result, c)]

    def iterate_cases(self, result: EvaluationResult, held_out: bool) -> Iterator[Case]:
        """Yield one case at a time, each chosen with the results of those before it."""
        cases: Iterable[Case] = self.list_cases(result, held_out)
        if self.flags.stop_early and not held_out:
            cases = self.case_order.iterate_cases(result.configuration, cases)
        return itertools.takewhile(lambda _: self.should_run(result, held_out), cases)

    def count_remaining(self, result: EvaluationResult) -> int:
        """Return the requests to expect. With --stop-early, only those of `result` are likely."""
        if self.flags.stop_early:
            return len(self.pending_cases[result]) * self.rule.criteria.samples
        return len(self.pending_hashes)


# ==== Storage =====================================================================================

RUN_LOG_FORMAT = 2
JOURNAL = "selection-run.journal"
LOCK = "selection-run.lock"
MAX_FILE_BYTES = 256 * MB
IMAGE_SIGNATURES = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")
MISSING_FILE_HINTS = {
    REQUIREMENTS: "Start with `import FILE` or `init`, or name the directory with --dir.",
    DEVELOPMENT: "Add cases with `import FILE`.",
    CANDIDATES: "Name the models with `pin TAG...`.",
    DECISION: "Run `decide` first.",
}
MERGE_HINTS = {
    RUN_LOG: f"Keep one side whole (git checkout --ours {RUN_LOG}); `record` requests the rest.",
    DECISION: "Merge the other files, then run `decide` to write it again.",
}

# ---- Reading


def read_bytes(path: Path) -> bytes:
    try:
        # The run log has no limit: whatever was stored must open.
        if path.stat().st_size > MAX_FILE_BYTES and path.name != RUN_LOG:
            raise UserError(f"{path}: larger than {MAX_FILE_BYTES // MB} MB. Use a part of it.")
        return path.read_bytes()
    except FileNotFoundError as error:
        hint = MISSING_FILE_HINTS.get(path.name, "Check the path.")
        raise UserError(f"{path}: {error.strerror}. {hint}") from None


def read_json(path: Path, default: JsonObject | None = None) -> Json:
    """Return the content of `path`, or `default` if that is given and the file is missing."""
    if default is not None and not path.exists():
        return default
    data = read_bytes(path)
    if data.startswith(b"<<<<<<< ") or b"\n<<<<<<< " in data:
        hint = MERGE_HINTS.get(path.name, "Resolve the conflict, and remove the markers.")
        raise UserError(f"{path}: it has git conflict markers. {hint}")
    return parse_json(data, str(path))


def get_relative_name(directory: Path, path: Path) -> str | None:
    """Return `path` relative to `directory`, or None if it lies outside."""
    with contextlib.suppress(ValueError):
        if escape_controls(str(path)) == str(path):
            return path.resolve().relative_to(directory.resolve()).as_posix()
    return None


def read_image(directory: Path, name: str) -> bytes:
    if not get_relative_name(directory, directory / name):
        raise UserError(f"the image {quote(name)} is outside {directory.resolve()}. Copy it there.")
    data = read_bytes(directory / name)
    if not data.startswith(IMAGE_SIGNATURES):
        raise UserError(f"{quote(name)} is not PNG or JPEG, which Ollama needs. Convert it.")
    return data


def encode_images(directory: Path, case: Case) -> list[str]:
    return [base64.b64encode(read_image(directory, name)).decode() for name in case.images]


def hash_image_file(directory: Path, name: str) -> str:
    return hashlib.sha256(read_image(directory, name)).hexdigest()


def build_image_resolver(directory: Path, table_path: Path) -> ImageResolver:
    """Return a resolver for image paths relative to `table_path`, or else to `directory`."""

    def locate_image(cell: str) -> str:
        for parent in table_path.parent, directory:
            path = parent / cell.replace("\\", "/")
            if (name := get_relative_name(directory, path)) and path.is_file():
                return name
        raise UserError(
            f"the image {quote(cell)} is not inside {directory.resolve()}. Copy the images there, "
            "or name that directory with --dir. With --images '', none is read."
        )

    return ImageResolver(locate_image, partial(hash_image_file, directory))


def hash_code_file(directory: Path, name: str) -> str:
    """Return a hash that ignores line endings, so that a checkout on Windows has the same one."""
    return hashlib.sha256(read_bytes(directory / name).replace(b"\r\n", b"\n")).hexdigest()


def hash_grader_imports(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the current hash of each file in `names` that exists inside `directory`."""
    inside = [name for name in sorted(names) if get_relative_name(directory, directory / name)]
    return {
        name: hash_code_file(directory, name) for name in inside if (directory / name).is_file()
    }


def require_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise UserError(f"{directory}: no such directory. Check the path.")


def load_task(directory: Path) -> tuple[Task, JsonObject]:
    """Return the task in `directory`, and the content of its four files by name."""
    require_directory(directory)
    files = {}
    errors = ValidationErrors()
    for name in REQUIREMENTS, CANDIDATES, *CASE_FILES:
        with errors.collect():
            files[name] = read_json(directory / name, {"cases": []} if name == HELD_OUT else None)
    errors.raise_if_any()
    hash_image = partial(hash_image_file, directory)
    return parse_task(files, hash_image, partial(hash_code_file, directory)), files


def read_journal(directory: Path) -> list[JsonObject]:
    """Return the entries in the journal. An unterminated last line was cut off by a crash."""
    path = directory / JOURNAL
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    entries = [parse_json(line, f"{JOURNAL}, line {n}") for n, line in enumerate(lines, 1)]
    if not OBJECTS.is_valid(entries):
        raise UserError(f"{path} is damaged. Move it away.")
    return entries


def read_entries(directory: Path) -> tuple[list[JsonObject], int]:
    """Return the entries of the run log and the journal, and how many only the journal has."""
    document = read_json(directory / RUN_LOG, {"format": RUN_LOG_FORMAT, "observations": []})
    if not is_object(document) or document.get("format") not in READABLE_FORMATS:
        raise UserError(
            f"{directory / RUN_LOG}: not a run log of format 1 or 2. "
            "Use the version of this program that wrote it, or move it away."
        )
    errors = ValidationErrors()
    entries = errors.read_entries(RUN_LOG, document, "observations")
    errors.raise_if_any()
    journal = read_journal(directory)
    # A crash between writing the run log and removing the journal leaves the same lines in both.
    if entries[-len(journal) :] == journal:
        journal = []
    return entries + journal, len(journal)


def mark_key_order(document: JsonObject) -> JsonObject:
    """Return the requirements `document` with the key order, where it matters, for its hash."""
    keys = [key for key in ("labels", "fields", "variants") if is_object(document.get(key))]
    return document | {key: document[key] | {"(order)": ", ".join(document[key])} for key in keys}


def load_selection(directory: Path) -> SavedSelection:
    task, files = load_task(directory)
    files[RUN_LOG], _ = read_entries(directory)
    if not files[RUN_LOG]:
        raise UserError(f"{directory / RUN_LOG}: nothing is recorded. Run `record` first.")
    run_log = parse_run_log(files[RUN_LOG])
    current_imports = hash_grader_imports(directory, run_log.grader_imports.files)
    run_log.index_observation(GraderImports(current_imports))  # an edit invalidates the grades

    document = files[REQUIREMENTS] = mark_key_order(files[REQUIREMENTS])
    hashes = {name: hash_json(files[name]) for name in files}
    files.clear()  # to free the memory
    return SavedSelection(Selection(task, run_log), document, hashes)


# ---- Writing


def serialize_document(document: JsonObject) -> str:
    """Return JSON for people to read and diff: one key a line, and in a list, one object a line."""
    lines = []
    for name, value in document.items():
        text = to_json(value)
        if is_object_list(value):
            text = "[\n    " + ",\n    ".join(map(to_json, value)) + "\n  ]"
        elif FIELDS.is_valid(value):
            entries = (f"{to_json(key)}: {to_json(value[key])}" for key in value)
            text = "{\n    " + ",\n    ".join(entries) + "\n  }"
        lines.append(f"  {to_json(name)}: {text}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


def create_file(path: Path, permissions_of: Path) -> io.BufferedWriter:
    """Return a new file at `path`, with the mode of `permissions_of` if that exists."""
    file = path.open("wb")
    if permissions_of.exists():
        shutil.copymode(permissions_of, path)
    return file


def write_files(directory: Path, texts: Mapping[str, str]) -> None:
    """Replace files atomically, and none before all are on disk. Links and modes are kept."""
    targets = {name: (directory / name).resolve() for name in texts}
    drafts = {name: targets[name].with_name(f".{name}.{os.getpid()}.tmp") for name in texts}
    try:
        for name, draft in drafts.items():
            with create_file(draft, targets[name]) as file:
                # A lone surrogate becomes its escape, which is still the same JSON.
                file.write(texts[name].encode("utf-8", "backslashreplace"))
                file.flush()
                os.fsync(file)
        for name, draft in drafts.items():
            draft.replace(targets[name])
    except OSError as error:
        raise UserError(
            f"{directory / ', '.join(texts)}: {error.strerror}. "
            "Free disk space or fix the permissions, then run the same command."
        ) from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def write_documents(directory: Path, files: JsonObject) -> None:
    write_files(directory, {name: serialize_document(files[name]) for name in files})


def compact_journal(directory: Path) -> None:
    """Move the journal's entries into the run log."""
    journal = directory / JOURNAL
    if journal.exists() and b"\n" in journal.read_bytes():  # at least one whole line
        entries, _ = read_entries(directory)
        lines = ",\n".join(map(to_json, entries))
        text = f'{{"format": {RUN_LOG_FORMAT}, "observations": [\n{lines}\n]}}\n'
        write_files(directory, {RUN_LOG: text})
    journal.unlink(missing_ok=True)


@contextlib.contextmanager
def open_journal(directory: Path) -> Iterator[Callable[[Observation], None]]:
    """Yield a function that stores an observation at once, without rewriting the run log."""
    kind_names = {kind: name for name, kind in OBSERVATION_KINDS.items()}

    def write_observation(observation: Observation) -> None:
        entry = {"kind": kind_names[type(observation)]} | serialize_object(observation)
        file.write(json.dumps(entry).encode() + b"\n")
        file.flush()

    for stale in directory.glob(f".{RUN_LOG}.*.tmp"):
        stale.unlink()
    compact_journal(directory)
    try:
        with create_file(directory / JOURNAL, directory / RUN_LOG) as file:
            yield write_observation
    except OSError as error:
        raise UserError(
            f"{directory / JOURNAL}: {error.strerror}. "
            "Earlier replies are kept. Free disk space, then run the same command."
        ) from None
    finally:
        compact_journal(directory)


def acquire_lock(descriptor: int) -> None:
    """Lock `descriptor` until the process ends. Raise OSError if another process holds it."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def lock_directory(directory: Path, may_create: bool) -> Iterator[None]:
    """Let one command at a time change the inputs or the run log."""
    if may_create:
        directory.mkdir(parents=True, exist_ok=True)
    require_directory(directory)
    path = directory / LOCK
    with path.open("ab") as file:
        try:
            acquire_lock(file.fileno())
            is_locked = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except BlockingIOError, PermissionError, FileNotFoundError:
            is_locked = False
        if not is_locked:
            raise UserError(f"{directory}: another record, import or pin is running. Wait for it.")
        try:
            yield
        finally:
            if sys.platform == "win32":  # where no process can remove an open file
                file.close()
            with contextlib.suppress(OSError):
                path.unlink()


# ---- The terminal

PROGRESS_INTERVAL_SECONDS = 30


def detect_terminal(stream: TextIO) -> Terminal:
    width = min(max(shutil.get_terminal_size((100, 0)).columns, 40), 120)
    # The classic Windows console sets neither of these, and shows escape codes raw.
    name = os.getenv("TERM") or os.getenv("WT_SESSION") or "dumb"
    return Terminal(width, stream.isatty() and name != "dumb" and not os.getenv("NO_COLOR"))


def write_stream(stream: TextIO, text: str) -> bool:
    """Write `text`. Return False if the reader has closed the pipe, as `head` does."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or exiting fails likewise
        if stream is sys.stdout and error.errno not in (errno.EPIPE, errno.EINVAL):
            raise UserError(f"standard output: {error.strerror}.") from None
        return False
    return True


def draw_progress(line: str) -> None:
    """On a terminal, overwrite the progress line with `line`, or with the end of it."""
    if sys.stderr.isatty():
        width = detect_terminal(sys.stderr).width - 1
        write_stream(sys.stderr, f"\r{line[-width:]:{width}}\r")


class ProgressReporter:
    """Draws progress on a terminal. Into a pipe or a log file, it writes a line now and then."""

    def __init__(self, started: float) -> None:
        self.last_logged = started

    def report(self, line: str, seconds_left: float, now: float) -> None:
        if seconds_left >= 1:
            line += ", about {}:{:02} left".format(*divmod(round(seconds_left), 60))
        if sys.stderr.isatty():
            draw_progress(line)
        elif now - self.last_logged >= PROGRESS_INTERVAL_SECONDS:
            self.last_logged = now
            log_message(line)


def log_message(message: str) -> None:
    """Write progress or an error to stderr. In a log file, it stays on one line."""
    draw_progress("")
    if sys.stderr.isatty():
        message = detect_terminal(sys.stderr).wrap_text(message, "", "  ")
    else:
        message = escape_controls(message)
    write_stream(sys.stderr, message + "\n")


def print_wrapped(lines: Iterable[str]) -> None:
    """Print `lines`. Each keeps its indent, and continues two spaces further in."""
    terminal = detect_terminal(sys.stdout)
    for line in lines:
        text = line.lstrip(" ")
        indent = line.removesuffix(text)
        write_stream(sys.stdout, terminal.wrap_text(text, indent, indent + "  ") + "\n")


def print_document(text: str) -> bool:
    """Print Markdown, JSON or CSV as UTF-8, whatever the console's encoding is."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    return write_stream(sys.stdout, text)


# ==== Ollama client ===============================================================================

DEFAULT_PORT = 11434
MAX_RESPONSE_BYTES = 16 * MB
BUSY_STATUSES = (429, 502, 503, 504)  # these say nothing about a model
KEEP_ALIVE = "10m"  # explicit, as a server set to 0 would reload the model for every case
POLL_SECONDS = 0.05


class Timeouts(NamedTuple):
    """The seconds that each untimed step may take."""

    listing: float = 15
    load: float = 600
    unload: float = 30
    busy: float = 60


class ServerError(Exception):
    """Ollama gave no usable response. `status` is None if there was no HTTP response at all."""

    def __init__(self, text: str, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(text)
        self.status = status
        self.timed_out = timed_out


def parse_loopback_address(url: str) -> tuple[str, int]:
    """Return host and port, read as Ollama reads OLLAMA_HOST. Refuse all but this machine."""
    scheme, _, authority = url.strip(" \t\r\n\"'").rpartition("://")
    authority = authority.removesuffix("/")
    if authority.count(":") > 1 and "[" not in authority:  # an IPv6 address without brackets
        authority = f"[{authority}]"
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit("//" + authority)
        host = parts.hostname
        if host is None or host == "localhost":
            host = "127.0.0.1"
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
        if address.is_unspecified:
            address = ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
        is_plain = parts.netloc == authority and "@" not in authority
        if is_plain and scheme.lower() in ("", "http") and address.is_loopback:
            return str(address), parts.port or (80 if scheme else DEFAULT_PORT)
    raise UserError(  # without the address, which may contain a password
        "--base-url or OLLAMA_HOST: cases never leave this machine, so it must be a loopback "
        "address with no credentials or path, such as http://127.0.0.1:11434."
    )


class Deadline:
    """A timeout that does not count the time in which the process was suspended."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.remaining = seconds
        self.was_suspended = False
        self.last_monotonic = time.monotonic()
        self.last_wall = time.time()

    def update(self) -> None:
        """Call this every POLL_SECONDS, so that a long gap can only be a suspension."""
        monotonic = time.monotonic() - self.last_monotonic
        wall = time.time() - self.last_wall  # only this clock is sure to advance during sleep
        self.last_monotonic += monotonic
        self.last_wall += wall
        if max(monotonic, wall) > min(1, self.seconds / 2 + 2 * POLL_SECONDS):
            self.was_suspended = True
        else:
            self.remaining -= monotonic


class DeadlineReader(io.RawIOBase):
    """Polls a socket, so that a slow stream cannot outlast the deadline and Ctrl-C works."""

    def __init__(self, socket: Any, deadline: Deadline) -> None:
        self.socket = socket
        self.deadline = deadline

    def makefile(self, mode: str) -> io.BufferedIOBase:
        """The only method of a socket that HTTPResponse calls."""
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        while self.deadline.remaining > 0:
            self.socket.settimeout(min(self.deadline.remaining, POLL_SECONDS))
            try:
                return self.socket.recv_into(buffer)
            except TimeoutError:
                continue
            finally:
                self.deadline.update()
        raise TimeoutError


def read_leniently[T](kind: type[T], data: JsonObject) -> T:
    """Return the server's `data` as a `kind`. An invalid key counts as absent."""
    return ValidationErrors().read_object("", data, kind)


class ListedModel(NamedTuple):
    """A row of /api/tags or /api/ps."""

    name: String
    digest: String = ""
    size: OptionalSize = None
    size_vram: OptionalSize = None
    expires_at: String = ""
    remote_host: String = ""
    remote_model: String = ""

    @property
    def is_remote(self) -> bool:
        return bool(self.remote_host or self.remote_model) or is_cloud_tag(self.name)

    def matches(self, model: Candidate | ModelRun) -> bool:
        return self.digest == model.digest or normalize_tag(self.name) == normalize_tag(model.tag)

    def is_expiring(self) -> bool:
        with contextlib.suppress(ValueError, TypeError):
            expiry = datetime.datetime.fromisoformat(self.expires_at)
            return expiry <= datetime.datetime.now(datetime.UTC)
        return False


COPYRIGHT_NOTICE = r"(?i)\s*APPENDIX[\s\S]*|(\s*(copyright|all rights reserved).*\n?)+\s*"
LICENSE_END = (
    r"(?is)END OF TERMS AND CONDITIONS(?:\s*APPENDIX.*?limitations under the License\.)?"
    r"|limitations under the License\.|DEALINGS\s+IN\s+THE\s+SOFTWARE\."
)


def extract_license_openings(shown: JsonObject) -> list[str]:
    """Return how each licence in the /api/show response `shown` opens, the inherited one first."""
    layers = shown.get("licenses")
    if not layers or not STRINGS.is_valid(layers):  # older servers join them into one text
        later_layers = re.findall(r'(?m)^LICENSE "*([^"]+)', str(shown.get("modelfile")))[1:]
        layers = [shown["license"], *later_layers] if STRING.is_valid(shown.get("license")) else []
    parts = []
    for text in layers:
        first, *rest = re.split(LICENSE_END, text)
        parts += [first, *(part for part in rest if not re.fullmatch(COPYRIGHT_NOTICE, part))]
    parts += [match[0] for match in re.finditer(RESTRICTION, "\n".join(layers))][:3]
    return list(dict.fromkeys(part.strip()[:300] for part in parts if strip_non_alphanumeric(part)))


class OllamaClient:
    """Uses http.client, which knows no proxy and follows no redirect."""

    def __init__(self, url: str | None, timeouts: Timeouts) -> None:
        self.host, self.port = parse_loopback_address(url or os.getenv("OLLAMA_HOST") or "")
        self.timeouts = timeouts

    def send_request(self, path: str, body: object, deadline: Deadline) -> tuple[int, bytes]:
        """Return status and body. Each request has its own connection: closing it cancels."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=self.timeouts.listing)
        try:
            if body is None:
                connection.request("GET", path)
            else:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", path, json.dumps(body).encode(), headers)
            reader: Any = DeadlineReader(connection.sock, deadline)
            with http.client.HTTPResponse(reader) as response:
                response.begin()
                return response.status, response.read(MAX_RESPONSE_BYTES + 1)
        except TimeoutError:
            raise ServerError(f"no answer within {deadline.seconds:g} s", timed_out=True) from None
        except ConnectionRefusedError:
            raise ServerError(f"nothing listens at {self.host}, port {self.port}") from None
        except OSError, http.client.HTTPException, ValueError:
            raise ServerError("the connection was lost") from None
        finally:
            connection.close()

    def fetch_json(self, path: str, body: object = None, deadline: Deadline | None = None) -> Json:
        """Return the JSON object in a successful response. Raise ServerError for anything else."""
        status, data = self.send_request(path, body, deadline or Deadline(self.timeouts.listing))
        if len(data) > MAX_RESPONSE_BYTES:
            raise ServerError(f"the response is larger than {MAX_RESPONSE_BYTES // MB} MB", status)
        response: Json = None
        with contextlib.suppress(ValueError, RecursionError):
            response = json.loads(data)
        error = is_object(response) and response.get("error")
        if status != 200 or error:
            text = to_text(error or data.decode(errors="replace").strip())
            raise ServerError(f"HTTP {status}: {redact_paths(text)}".rstrip(": "), status)
        if not is_object(response):
            raise ServerError("the response is not a whole JSON object", status)
        return response

    def fetch_version(self) -> str:
        return to_text(self.fetch_json("/api/version").get("version"))

    def list_models(self, path: str = "/api/tags") -> list[ListedModel]:
        models = self.fetch_json(path).get("models", False)
        if models is not None and not OBJECTS.is_valid(models):
            raise ServerError(f"{path} lists no models", 200)
        return [read_leniently(ListedModel, model) for model in models or ()]

    def list_resident(self) -> list[ListedModel] | None:
        """Return the loaded models, or None if the server does not report them."""
        try:
            return self.list_models("/api/ps")
        except ServerError as error:
            if error.status is None:
                raise
            return None

    def show_model(self, tag: str) -> Json:
        return self.fetch_json("/api/show", {"model": tag}, Deadline(self.timeouts.busy))

    def find_model(self, tag: str, installed: Iterable[ListedModel]) -> ListedModel | None:
        """Return the row of `installed` that serves `tag`. Some servers list one per runner."""
        rows = [row for row in installed if normalize_tag(row.name) == normalize_tag(tag)]
        rows.sort(key=lambda row: not row.is_remote)
        if len({row.digest for row in rows}) <= 1 or rows[0].is_remote:
            return next(iter(rows), None)
        manifests = filter(is_object, to_list(self.show_model(tag).get("manifests")))
        selected = [
            str(manifest.get("digest")) for manifest in manifests if manifest.get("selected")
        ]
        for row in rows:
            if row.digest in selected or "sha256:" + row.digest in selected:
                return row
        raise ServerError(f"it lists {tag} with several digests, and not which one serves it", 200)

    def look_up(self, candidate: Candidate) -> tuple[TagLookup, ListedModel]:
        """Return what the tag of `candidate` points to now. A missing model has no digest."""
        model = self.find_model(candidate.tag, self.list_models()) or ListedModel("")
        return TagLookup(candidate.tag, candidate.digest, model.digest, model.is_remote), model

    def inspect_artifact(self, model: ListedModel) -> Artifact:
        try:
            shown = self.show_model(model.name)
            if not model.size:
                raise ServerError("no size is listed")
        except ServerError as error:
            raise UserError(
                f"{model.name}: Ollama cannot describe it ({error}). "
                "Pull it again, or `pin --remove` it."
            ) from None
        info = shown["model_info"] if is_object(shown.get("model_info")) else {}
        keys = {
            "digest": model.digest,
            "download_bytes": model.size,
            "capabilities": shown.get("capabilities"),
            "context_tokens": info.get(f"{info.get('general.architecture')}.context_length"),
            "license": info.get("general.license"),
        }
        if keys["license"] == "other":
            keys["license"] = info.get("general.license.name", "other")
        if openings := extract_license_openings(shown):
            keys["license_text"] = openings[0]
            keys["further_terms"] = openings[1:] or None
        if is_object(thinking := shown.get("thinking")):
            levels = filter(STRING.is_valid, to_list(thinking.get("values")))
            keys["thinking_levels"] = list(levels) or None
        return read_leniently(Artifact, keys)

    def run_model(self, tag: str, endpoint: Endpoint, request: Request, deadline: Deadline) -> Json:
        body = {"model": tag, **request, "keep_alive": KEEP_ALIVE}
        return self.fetch_json(endpoint.path, body, deadline)

    def send_probe(
        self, tag: str, endpoint: Endpoint, request: Request, seconds: float, tokens: int = 1
    ) -> Json:
        """Send `request` untimed, for only `tokens`. An error that the model caused gives {}."""
        try:
            return self.run_model(
                tag, endpoint, endpoint.limit_output(request, tokens), Deadline(seconds)
            )
        except ServerError as error:
            if not classify_model_error(str(error)):
                raise
            return {}

    def fetch_reply(
        self, tag: str, endpoint: Endpoint, request: Request, deadline: Deadline
    ) -> Reply:
        """Return the reply to `request`, without its hash, case and latency."""
        response = self.run_model(tag, endpoint, request, deadline)
        try:
            return read_leniently(Reply, endpoint.parse_response(response) | {"ms": 0})
        except ValueError as error:
            raise ServerError(str(error), 200) from None

    def check_truncation(
        self, tag: str, endpoint: Endpoint, request: Request, reply: Reply
    ) -> Reply:
        """Return `reply` with `padded_prompt_tokens`, if its prompt may have been truncated."""
        if padded := endpoint.pad_request(request, reply.prompt_tokens):
            count = self.send_probe(tag, endpoint, padded, self.timeouts.load).get(
                "prompt_eval_count"
            )
            if AMOUNT.is_valid(count):
                return reply._replace(padded_prompt_tokens=count)
        return reply

    def request_unload(self, tag: str) -> None:
        """Request it without waiting. Only /api/ps shows whether it happened."""
        with contextlib.suppress(ServerError):
            self.fetch_json("/api/chat", {"model": tag, "messages": [], "keep_alive": 0})


# ==== Recording ===================================================================================

MAX_ATTEMPTS = 3  # of a request during which the process was suspended
LONG_RUN_SECONDS = 180
RETIMED_CASES = 5
TIMING_NOISE = 1.3  # the ratio by which a median varies on an idle machine
LOOKUP_INTERVAL_SECONDS = 3  # a first load can make Ollama convert a model, which moves its tag


def detect_machine() -> dict[str, str]:
    """Return the stable facts that determine speed. They include no host name."""
    processor = platform.processor()
    if platform.system() == "Darwin":  # where platform calls every Apple chip "arm"
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        processor = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    with contextlib.suppress(OSError):  # on Linux, platform does not know the processor
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = match[1]
    return {
        "system": platform.system(),
        "architecture": platform.machine(),
        "processor": processor,
        "cpus": f"{os.cpu_count()} CPUs",
    }


class Host(NamedTuple):
    """What the program takes from the machine that it runs on. A test may give its own."""

    clock: Callable[[], float] = time.perf_counter
    detect_machine: Callable[[], dict[str, str]] = detect_machine
    timeouts: Timeouts = Timeouts()

    def measure_ms(self, started: float) -> float:
        """Return the milliseconds since the clock read `started`."""
        return round((self.clock() - started) * 1000, 1)


class Grader:
    """The user's function. Only `record` creates one, so deciding never runs a directory's code."""

    def __init__(self, directory: Path, task: Task, run_log: RunLog) -> None:
        self.directory = directory
        self.task = task
        self.run_log = run_log
        self.name = task.requirements.schema.grader
        self.graded: set[str] = set()  # grade hashes

        file_name, _, function_name = self.name.rpartition(":")
        path = directory / file_name
        # A module of its own, so that it behaves as it does when the application imports it.
        module = sys.modules["_grader"] = type(sys)("_grader")
        module.__file__ = str(path)
        self.known_modules = set(sys.modules)
        sys.path.insert(0, str(path.parent))
        sys.dont_write_bytecode = True  # a cache could hide an edit made within the second
        with self.report_errors("on loading"):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
            self.function = getattr(module, function_name)
        self.import_hashes = hash_grader_imports(directory, run_log.grader_imports.files)
        self.record_imports()

    @contextlib.contextmanager
    def report_errors(self, location: str) -> Iterator[None]:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{self.name}, {location}: it raised {error!r}. "
                "The replies are kept: correct it and run `record` again."
            ) from None

    def record_imports(self) -> None:
        """Log which of the directory's files the grader imported, so `decide` sees an edit."""
        for name in sys.modules.keys() - self.known_modules:
            self.known_modules.add(name)
            path = Path(getattr(sys.modules[name], "__file__", None) or "")
            if {"site-packages", "dist-packages"}.intersection(path.parts) or path.suffix != ".py":
                continue
            if file_name := get_relative_name(self.directory, path):
                self.import_hashes[file_name] = hash_code_file(self.directory, file_name)
        self.run_log.append_observation(GraderImports(dict(sorted(self.import_hashes.items()))))

    def grade_repeats(self, repeats: Iterable[CaseResult]) -> None:
        """Grade each of `repeats` that has an answer, once in each `record`."""
        for result in repeats:
            has_answer = result.reason in (Reason.NOT_GRADED, Reason.CORRECT, Reason.INCORRECT)
            if not result.stored or not has_answer:
                continue
            case = result.case
            grade_hash = self.task.hash_grade(case, result.stored.reply)
            if grade_hash in self.graded:
                continue
            with self.report_errors(f"case {case.id}"):
                passed = self.function(result.stored.reply.text, copy.deepcopy(case.expected))
            if not isinstance(passed, bool):
                raise UserError(
                    f"{self.name}, case {case.id}: it returned {passed!r:.60}, no bool."
                )
            self.record_imports()
            self.graded.add(grade_hash)
            self.run_log.append_observation(Grade(grade_hash, passed))


class ModelLoader:
    """Keeps at most one candidate resident, and reads its memory."""

    def __init__(self, client: OllamaClient, selection: Selection, host: Host) -> None:
        self.client = client
        self.run_log = selection.run_log
        self.uses_memory = selection.rule.uses_memory
        self.candidates = {result.candidate for result in selection.admitted}
        self.host = host
        self.loaded: EvaluationResult | None = None
        self.load_count = 0
        self.others: list[ListedModel] = []  # the models that were resident before the load
        self.resident_name = ""  # shared weights are listed under the name that loaded them first
        self.memory_at_load = 0

    def is_local(self, candidate: Candidate) -> bool:
        """Return whether it is installed here. Even an unload would be sent on to a remote one."""
        lookup = self.run_log.get_lookup(candidate)
        return bool(lookup and lookup.digest) and not is_remote(candidate, lookup)

    def unload_all(self) -> None:
        """Unload the candidates, and wait until they and any expiring model are gone."""
        local = list(filter(self.is_local, self.candidates))
        resident = self.client.list_resident()
        loaded = self.loaded and self.loaded.candidate
        self.loaded = None
        for candidate in sorted(local):
            is_listed = resident is None or any(model.matches(candidate) for model in resident)
            if is_listed or candidate == loaded:
                self.client.request_unload(candidate.tag)

        deadline = time.monotonic() + self.client.timeouts.unload
        while True:
            self.others = self.client.list_resident() or []
            remaining = [model.name for model in self.others if any(map(model.matches, local))]
            if not remaining and not any(map(ListedModel.is_expiring, self.others)):
                return
            if time.monotonic() > deadline:
                if remaining:
                    raise ServerError(f"{join_words(remaining)} stays loaded after an unload")
                return
            time.sleep(0.02)

    def needs_load(self, result: EvaluationResult) -> bool:
        if not self.loaded or self.loaded.load_key != result.load_key:
            return True
        if not self.uses_memory:
            return False
        # One variant must not be charged with the memory that the cases of another took.
        return (self.read_memory(self.run_log.runs[-1]).memory_bytes or 0) > self.memory_at_load

    def start_run(self, result: EvaluationResult, stop_early: bool, memory_pending: bool) -> None:
        """Load the model unless it is loaded, warm it up, read its memory and log the run."""
        must_load = not self.loaded
        self.loaded = result
        self.load_count += must_load
        tag = result.candidate.tag
        template = result.endpoint.template
        now = datetime.datetime.now(datetime.UTC).isoformat()
        run = ModelRun(
            tag, result.candidate.digest, now, self.load_count, stop_early, request=template
        )
        draw_progress(f"{result.configuration} is loading")
        try:
            if must_load:
                started = self.host.clock()
                deadline = Deadline(self.client.timeouts.load)
                self.client.run_model(tag, result.endpoint, result.endpoint.load_request, deadline)
                run = run._replace(load_ms=self.host.measure_ms(started))
            # Two tokens warm up generation too. A whole reply can take a thinking model minutes.
            self.warm_up(result, self.client.timeouts.load, tokens=2)
            if must_load:
                names = {model.name for model in self.client.list_resident() or []}
                names.difference_update(model.name for model in self.others)
                self.resident_name = names.pop() if len(names) == 1 else ""
            run = self.read_memory(run)._replace(memory_pending=memory_pending)
            self.memory_at_load = run.memory_bytes or 0
        finally:
            self.run_log.append_observation(run)

    def warm_up(self, result: EvaluationResult, seconds: float, tokens: int = 1) -> None:
        """Send an untimed request that is no case, and wait up to `seconds` for it."""
        request = result.endpoint.build_request(WARM_UP, 0, ())
        self.client.send_probe(result.candidate.tag, result.endpoint, request, seconds, tokens)

    def read_memory(self, run: ModelRun) -> ModelRun:
        """Return `run` with the memory that the server reports now, and the other models."""
        resident = self.client.list_resident() or []
        ours = [
            model for model in resident if model.matches(run) or model.name == self.resident_name
        ]
        largest = max(ours, key=lambda model: model.size or 0, default=ListedModel(""))
        others = {model.name for model in self.others + resident if model not in ours}
        return run._replace(
            memory_bytes=largest.size,
            gpu_bytes=largest.size_vram,
            others_loaded=sorted(others) or (),
        )

    def record_peak_memory(self) -> None:
        """Log it once, after the development cases: held-out cases must not affect the rule."""
        run = self.run_log.runs[-1]
        if run.memory_pending:
            peak = max(run, self.read_memory(run), key=lambda reading: reading.memory_bytes or 0)
            self.run_log.append_observation(MemoryPeak(peak.memory_bytes, peak.gpu_bytes))


class Recorder:
    """Sends the scheduler's requests one at a time, and logs the replies."""

    def __init__(
        self,
        directory: Path,
        scheduler: RequestScheduler,
        loader: ModelLoader,
        grader: Grader | None,
    ) -> None:
        self.directory = directory
        self.scheduler = scheduler
        self.loader = loader
        self.grader = grader
        self.client = loader.client
        self.run_log = loader.run_log
        self.host = loader.host
        self.progress = ProgressReporter(self.host.clock())
        self.may_suggest_stop_early = not scheduler.flags.stop_early

    def run_all(self) -> None:
        try:
            self.run_scheduled()
            if self.scheduler.rule.uses_latency and self.scheduler.sent:
                self.remeasure_latency_losers()
        finally:
            draw_progress("")
            if loaded := self.loader.loaded:  # interrupted: keep the replies, and mask no error
                with contextlib.suppress(ServerError):
                    self.loader.record_peak_memory()
                    self.confirm_digest(loaded.candidate)
                    if self.loader.is_local(loaded.candidate):
                        self.client.request_unload(loaded.candidate.tag)

    def run_scheduled(self) -> None:
        for configuration in self.scheduler.order_configurations():
            result = self.scheduler.selection.results[configuration]
            if result in self.scheduler.pending_cases:  # or else its tag has moved
                self.run_configuration(result)
        if self.loader.loaded:
            self.loader.unload_all()

    def remeasure_latency_losers(self) -> None:
        """Measure again, once, each configuration that lost only because the machine was busy."""
        selection = Selection(self.scheduler.selection.task, self.run_log)
        results = list(filter(self.is_faster_now, find_latency_losers(selection)))
        if results:
            cases = selection.task.development[: self.scheduler.flags.limit]
            self.scheduler.invalidate_replies(build_remeasurement(results, cases))
            self.run_scheduled()
            self.run_log.append_observation(Remeasurement(running=False))

    def is_faster_now(self, result: EvaluationResult) -> bool:
        """Return whether a few cases that this `record` timed are now faster beyond noise."""
        timed = [
            each
            for each in result.development
            if each.is_resolved
            and each.latency_us < result.criteria.timeout_us
            and self.scheduler.has_sent(result, each.case)
        ]
        if not timed or not self.confirm_digest(result.candidate):
            return False
        timed.sort(key=lambda each: abs(each.latency_us - 1000 * result.observed.median_ms))
        del timed[RETIMED_CASES:]
        self.loader.start_run(result, stop_early=False, memory_pending=False)
        replies = [self.time_request(result, each.case, 0)[0] for each in timed]
        self.loader.unload_all()  # so that no case stays in the prompt cache
        before_ms = sum(each.latency_us for each in timed) / 1000 / len(timed)
        now_ms = sum(reply.ms for reply in replies) / len(timed)
        if any(reply.failure for reply in replies) or before_ms <= TIMING_NOISE * now_ms:
            return False
        log_message(
            f"{result.configuration} lost on latency at {before_ms:.0f} ms, but now takes "
            f"{now_ms:.0f} ms. The machine was busy, so it is measured again."
        )
        return True

    def run_configuration(self, result: EvaluationResult) -> None:
        scheduler = self.scheduler
        # 1. A copy of the model, or a variant with the same request, may have replied already.
        for case in list(scheduler.pending_cases[result].values()):
            if not scheduler.has_requests(result, case):
                self.finish_case(result, case)
        cases = scheduler.list_cases(result, False) + scheduler.list_cases(result, True)
        if not cases or not self.confirm_digest(result.candidate):
            return

        # 2. Load and warm up, untimed. Then run the development cases and the held-out cases.
        started = self.host.clock()
        is_usable = self.start_run(result, cases)
        sent_before = len(scheduler.sent)
        if is_usable:
            is_usable = self.run_cases(result, held_out=False)
            self.loader.record_peak_memory()
            scheduler.add_run(result, self.run_log.runs[-1])
        if is_usable:
            is_usable = self.run_cases(result, held_out=True)
        if count := len(scheduler.sent) - sent_before:
            seconds = self.host.clock() - started
            log_message(
                f"{result.configuration}: {format_count(count, 'request')} in {seconds:.0f} s"
            )

        # 3. The replies count only if the tag still has its digest.
        if not self.confirm_digest(result.candidate) or not is_usable:
            self.loader.unload_all()

    def confirm_digest(self, candidate: Candidate) -> bool:
        """Return whether the tag has its digest. If not, reschedule without its latest replies."""
        lookup, _ = self.client.look_up(candidate)
        self.run_log.append_observation(lookup)
        if reason := explain_unavailable(candidate, lookup):
            log_message(f"{candidate.tag} changed during this recording: {reason}.")
            self.scheduler.reset(Selection(self.scheduler.selection.task, self.run_log))
        return not reason

    def start_run(self, result: EvaluationResult, cases: Sequence[Case]) -> bool:
        """Return whether the model loaded. If not, log a failed request for each of `cases`."""
        if self.loader.needs_load(result):
            self.loader.unload_all()
        try:
            self.loader.start_run(result, self.scheduler.flags.stop_early, not cases[0].held_out)
        except ServerError as error:
            self.client.fetch_version()  # if the server is gone, this ends the recording
            log_message(f"{result.configuration} did not load: {error}")
            responsive = not error.timed_out and error.status not in BUSY_STATUSES
            for case in cases:
                for _, reply_hash in self.scheduler.take_requests(result, case):
                    reply = Reply(reply_hash, case.id, 0, failure=f"at load, {error}")
                    self.run_log.append_observation(reply._replace(responsive=responsive))
                self.finish_case(result, case)
            return False
        return True

    def run_cases(self, result: EvaluationResult, held_out: bool) -> bool:
        """Run the cases of one split. Return whether the model is still usable."""
        started = last_lookup = self.host.clock()
        request_count = 0
        for case in self.scheduler.iterate_cases(result, held_out):
            now = self.host.clock()
            if now - last_lookup > LOOKUP_INTERVAL_SECONDS:  # between requests, so untimed
                last_lookup = now
                lookup, _ = self.client.look_up(result.candidate)
                if explain_unavailable(result.candidate, lookup):
                    return False
            self.report_progress(result, held_out, (now - started) / max(request_count, 1))
            for repeat, reply_hash in self.scheduler.take_requests(result, case):
                request_count += 1
                reply, error = self.time_request(result, case, repeat)
                reply = reply._replace(hash=reply_hash)
                if not error or classify_model_error(reply.failure):
                    self.run_log.append_observation(reply)
                elif not self.recover_from_failure(result, reply, error):
                    return False
            self.finish_case(result, case)
        return True

    def time_request(
        self, result: EvaluationResult, case: Case, repeat: int
    ) -> tuple[Reply, ServerError | None]:
        """Return the reply to one request, and any error. Retry if the process was suspended."""
        request = result.endpoint.build_request(case, repeat, encode_images(self.directory, case))
        tag = result.candidate.tag
        timeout_ms = result.criteria.reply_ceiling_ms
        for _ in range(MAX_ATTEMPTS):
            deadline = Deadline(timeout_ms / 1000)
            started = self.host.clock()
            failure = None
            try:
                reply = self.client.fetch_reply(tag, result.endpoint, request, deadline)
            except ServerError as error:
                failure = error
                expired_ms = timeout_ms if error.timed_out else None
                reply = Reply("", "", 0, failure=str(error), stalled_at_ms=expired_ms)
            reply = reply._replace(case=case.id, ms=self.host.measure_ms(started))
            deadline.update()
            if not deadline.was_suspended:
                break
            self.loader.warm_up(result, self.client.timeouts.load)  # evicts the case from the cache
        else:
            raise ServerError(f"this machine is suspended repeatedly during case {case.id}")
        try:
            return self.client.check_truncation(tag, result.endpoint, request, reply), failure
        except ServerError as error:
            return reply._replace(failure=f"on checking for a cut prompt, {error}"), error

    def recover_from_failure(
        self, result: EvaluationResult, reply: Reply, cause: ServerError
    ) -> bool:
        """Log `reply`, and return whether a probe works. It waits out a runaway or a reload."""
        timeouts = self.client.timeouts
        try:
            self.loader.warm_up(result, timeouts.busy if cause.timed_out else timeouts.load)
        except ServerError as error:
            self.run_log.append_observation(reply)
            if error.status is not None:
                return False
            state = "it is still busy" if error.timed_out else error
            raise ServerError(
                f"{state} after case {reply.case} of {result.configuration}"
            ) from None
        responsive = cause.status not in BUSY_STATUSES
        self.run_log.append_observation(reply._replace(responsive=responsive))
        return True

    def finish_case(self, result: EvaluationResult, case: Case) -> None:
        """Give the scheduler the result of `case`, as it will be once the digest is confirmed."""
        unconfirmed = self.run_log.unconfirmed[normalize_tag(result.candidate.tag)]
        replies = ChainMap(unconfirmed, self.run_log.replies)
        if self.grader:
            self.grader.grade_repeats(result.grade_repeats(case, replies))
        self.scheduler.finish_case(result, result.grade_case(case, replies))

    def report_progress(
        self, result: EvaluationResult, held_out: bool, seconds_each: float
    ) -> None:
        accumulator = self.scheduler.accumulators[result]
        resolved_count = len(accumulator.latencies_us)
        seconds_left = round(seconds_each * self.scheduler.count_remaining(result))
        if seconds_left >= LONG_RUN_SECONDS and resolved_count >= 5 and self.may_suggest_stop_early:
            self.may_suggest_stop_early = False
            log_message("This will take a while. `record --stop-early` reaches the choice sooner.")
        line = f"{result.configuration}: {resolved_count}/{len(result.development)}"
        if answered_count := accumulator.answered[ALL_CASES]:
            line += f", {format_percent(accumulator.correct[ALL_CASES], answered_count)} correct"
        if held_out:
            line += ", now held-out cases"
        self.progress.report(line, seconds_left, self.host.clock())


def inspect_server(client: OllamaClient, task: Task, run_log: RunLog, runtime: Runtime) -> None:
    """Log `runtime`, what each candidate's tag points to, and the facts of its artifact."""
    runtime = alias_unnamed_mac(runtime, run_log.runtimes)
    if not runtime.hardware and runtime.machine == run_log.runtime.machine:
        runtime = runtime._replace(hardware=run_log.runtime.hardware)
    run_log.append_observation(runtime)
    for candidate in task.candidates:
        lookup, model = client.look_up(candidate)
        run_log.append_observation(lookup)
        if not explain_unavailable(candidate, lookup):
            artifact = client.inspect_artifact(model)
            # The digest determines these facts, so a partial response does not replace them.
            is_complete = artifact.capabilities and artifact.context_tokens
            if is_complete or artifact.digest not in run_log.artifacts:
                run_log.append_observation(artifact)


def record_missing(directory: Path, client: OllamaClient, flags: RecordFlags, host: Host) -> None:
    """Request the replies that the run log in `directory` lacks."""
    # 1. Read the task and the run log, and inspect the server. Nothing is written yet.
    task, _ = load_task(directory)
    run_log = parse_run_log(read_entries(directory)[0])
    unwritten: list[Observation] = []
    run_log.write_observation = unwritten.append
    runtime = Runtime(client.fetch_version(), host.detect_machine(), flags.hardware)
    inspect_server(client, task, run_log, runtime)
    selection = Selection(task, run_log)
    selection.require_candidates()
    for names in filter(None, [flags.only, flags.again]):
        if not find_runnable(selection, names):
            raise UserError(f"{join_words(names)}: not installed, or excluded, so it cannot run.")
    for hint in hint_too_few_cases(selection.rule):
        log_message(hint)

    with open_journal(directory) as run_log.write_observation:
        for observation in unwritten:
            run_log.write_observation(observation)

        # 2. Grade the stored replies again, and invalidate those that are to be measured again.
        grader = Grader(directory, task, run_log) if task.grader_hash else None
        if grader:
            for result, case in itertools.product(selection.admitted, task.cases):
                grader.grade_repeats(result.grade_repeats(case, run_log.replies))
        if run_log.remeasurement.running:
            log_message("An earlier `record --again` is unfinished. It continues now.")
        if flags.again is not None:
            named = set(find_runnable(selection, flags.again))
            results = named.intersection(find_runnable(selection, flags.only))
            run_log.append_observation(build_remeasurement(results, flags.select_cases(task)))
        if grader or flags.again is not None:
            selection = Selection(task, run_log)

        # 3. Send the pending requests.
        loader = ModelLoader(client, selection, host)
        try:
            Recorder(directory, RequestScheduler(selection, flags), loader, grader).run_all()
            if flags.again is not None or not (flags.only or flags.limit):
                run_log.append_observation(Remeasurement(running=False))
        except ServerError as error:
            log_message(f"Recording stopped: {error}. Restart Ollama, then run the same command.")


# ==== Prediction ==================================================================================


class Prediction(NamedTuple):
    """The result for one input. `answer` is a label or a dict of fields, or None if abstained."""

    answer: Json = None
    confidence: float | None = None
    abstained: bool = True


class Predictor:
    """The chosen configuration. It builds, sends and parses each request as `record` did."""

    def __init__(self, directory: Path, client: OllamaClient) -> None:
        """Read the decision in `directory`. Raise a UserError if it cannot be used as it is."""
        self.client = client
        decision = read_json(directory / DECISION)
        document = read_json(directory / REQUIREMENTS)
        requirements = parse_requirements(document)
        if not is_object(decision) or "input_columns" not in decision:
            raise UserError(f"{directory / DECISION}: not written by this version. Run `decide`.")
        if not (tag := decision["chosen"]):
            raise UserError(f"{directory / DECISION}: no model is chosen. {decision['summary']}")
        variant = requirements.variants.get(decision["variant"] or "", requirements.base)
        is_chat = decision["endpoint"] == ChatEndpoint.path
        self.endpoint = ChatEndpoint(variant) if is_chat else DecisionEndpoint(variant)
        is_same_file = hash_json(mark_key_order(document)) == decision["inputs"][REQUIREMENTS]
        if not is_same_file or decision["request"] != {"model": tag, **self.endpoint.template}:
            raise UserError(f"{directory / REQUIREMENTS} changed after the decision. Decide again.")
        digests = {entry["tag"]: entry["digest"] for entry in decision["candidates"]}
        self.candidate = Candidate(tag, digests[tag])
        self.input_columns = decision["input_columns"]
        self.timeout_seconds = requirements.criteria.reply_ceiling_ms / 1000
        self.last_lookup = self.last_request = -math.inf
        self.check_digest()
        if get_exit_code(decision):
            log_message(f"The held-out cases did not confirm {tag}: {decision['held_out_status']}.")

    def check_digest(self) -> None:
        """Raise a UserError if the tag has moved. Look it up at most every few seconds."""
        if time.monotonic() - self.last_lookup > LOOKUP_INTERVAL_SECONDS:
            lookup, _ = self.client.look_up(self.candidate)
            if reason := explain_unavailable(self.candidate, lookup):
                raise UserError(f"{self.candidate.tag} cannot be used: {reason}.")
            self.last_lookup = time.monotonic()

    def __call__(self, text: str) -> Prediction:
        """Return the prediction for `text`. Raise ServerError if Ollama fails or times out."""
        return self.predict_case(Case("", clean_cell(text) or ""), ())

    def predict_case(self, case: Case, images: Sequence[str]) -> Prediction:
        """Return the prediction for `case`, whose `images` are in base64."""
        if not case.report and not images:
            return Prediction()
        self.check_digest()
        request = self.endpoint.build_request(case, 0, images)
        arguments = self.candidate.tag, self.endpoint, request
        seconds = self.timeout_seconds
        if time.monotonic() - self.last_request > self.client.timeouts.busy:
            seconds += self.client.timeouts.load  # the model may have to be loaded first
        try:
            reply = self.client.fetch_reply(*arguments, Deadline(seconds))
        except ServerError as error:
            if classify_model_error(str(error)):
                return Prediction()
            raise
        self.last_request = time.monotonic()
        return self.parse_prediction(self.client.check_truncation(*arguments, reply))

    def parse_prediction(self, reply: Reply) -> Prediction:
        variant = self.endpoint.variant
        if classify_incomplete(variant, reply):
            return Prediction()
        abstention = Prediction(confidence=reply.confidence)
        result = CaseResult(Status.PASS, Reason.CORRECT, confidence=reply.confidence)
        result = apply_threshold(result, variant.min_confidence)
        if not result.is_resolved:
            raise UserError(f"{result.reason}. {CONFIDENCE_HINT}")
        if result.abstained:
            return abstention
        if variant.schema.grader and not variant.structured:
            return Prediction(reply.text, reply.confidence, abstained=False)
        try:
            values = variant.parse_reply(reply.text)
        except ValueError:
            return abstention
        answer = values if variant.reply_field.fields else values["answer"]
        if not variant.reply_field.is_valid(answer):
            return abstention
        answer = variant.reply_field.normalize_value(answer)
        if variant.schema.is_label_task and variant.reply_field.fields:
            answer = answer["answer"]
        return Prediction(answer, reply.confidence, abstained=False)


def load_predictor(directory: str | Path = ".", base_url: str | None = None) -> Predictor:
    """Return a function from a text to the Prediction of the model chosen in `directory`.

    Only decision.json and requirements.json are read. `base_url` defaults to OLLAMA_HOST.
    """
    return Predictor(Path(directory), OllamaClient(base_url, Timeouts()))


def read_unlabelled(path: Path, given: JsonObject, stored: JsonObject) -> list[Case]:
    """Return a case for each row of `path`, read as `import` read the `stored` input columns."""
    stored = dict(stored)
    unnamed_joins = stored.pop("bare_joins", False)
    table = read_table(
        read_bytes(path), path.suffix, ImportFlags(**given), stored.get("report", ())
    )
    columns = map_columns(table, merge_flags(table, stored, given), answers=())
    rows = read_inputs(table, columns, build_image_resolver(path.parent, path), unnamed_joins)
    for reason, numbers in group_by(rows.skip_reasons, rows.skip_reasons.get).items():
        log_message(f"{path}, {format_rows(numbers)}: no request sent ({reason}), so it abstains.")
    if rows.cases:
        rows, _ = extract_system_prompt(rows)
    return [rows.cases.get(n, Case(join_cells(row, [columns.id]))) for n, row in table.rows.items()]


# ==== Command line ================================================================================

MAX_PRINTED_ERRORS = 100


class Arguments:
    """The command line. argparse sets only those that were given, and the flags of a mode."""

    mode: str
    dir: Path = Path()
    format: str = "text"
    check: bool = False
    base_url: str | None = None
    names: Sequence[str] = ()
    remove: bool = False
    card_license: str = ""
    held_out: bool = False
    path: Path = Path()
    file: Path | None = None
    kind: str = "labels"

    def get_given(self, names: Collection[str]) -> JsonObject:
        return {name: value for name, value in vars(self).items() if name in names}


def check_decision(directory: Path, text: str) -> None:
    """Raise a UserError unless the saved decision is `text`, and the journal holds nothing."""
    if (directory / JOURNAL).exists() and read_entries(directory)[1]:
        raise UserError(f"{directory / JOURNAL} holds what {RUN_LOG} lacks. Run `record`.")
    path = directory / DECISION
    if read_bytes(path).replace(b"\r\n", b"\n") != text.encode():
        differences = list(list_differences(read_json(path), json.loads(text)))
        raise UserError(
            f"{path} is out of date (saved -> now). Run `decide` without --check.",
            *differences or ["Only its layout differs."],
        )
    log_message(f"{path} is up to date.")


def run_decide(arguments: Arguments, host: Host) -> int:
    """Apply the rule and write decision.json (the default)."""
    selection, _, input_hashes = load_selection(arguments.dir)
    selection.require_candidates()
    summary = summarize_selection(selection)
    decision = build_decision(selection, input_hashes, summary.serialize())
    text = serialize_decision(decision)
    if arguments.check:
        check_decision(arguments.dir, text)
    else:
        write_files(arguments.dir, {DECISION: text})

    exit_code = get_exit_code(decision)
    match arguments.format:
        case "json":
            print_document(text)
        case "markdown":
            print_document(render_markdown(selection, summary))
        case "csv":
            print_document(render_csv(selection))
        case _:
            style = {ExitCode.CHOSEN: GREEN, ExitCode.UNDECIDED: YELLOW}.get(exit_code, RED)
            terminal = detect_terminal(sys.stdout)
            write_stream(sys.stdout, render_text(selection, summary, style, terminal))
    return exit_code


def run_record(arguments: Arguments, host: Host) -> int:
    """Request the replies that the run log lacks, then decide."""
    client = OllamaClient(arguments.base_url, host.timeouts)
    flags = RecordFlags(**arguments.get_given(RecordFlags._fields))
    with lock_directory(arguments.dir, may_create=False):
        record_missing(arguments.dir, client, flags, host)
        return run_decide(arguments, host)  # from the files, so that --check gives the same


def find_entry(entries: Iterable[JsonObject], tag: str) -> JsonObject:
    """Return the candidate in `entries` that has `tag`, or an empty dict."""
    matching = (e for e in entries if normalize_tag(to_text(e.get("tag"))) == normalize_tag(tag))
    return next(matching, {})


def pin_tag(client: OllamaClient, card_license: str, entries: list[JsonObject], tag: str) -> str:
    """Add `tag` to `entries`, or update its digest. Return the line to print."""
    installed = client.list_models()
    model = client.find_model(tag, installed)
    if is_cloud_tag(tag) or (model and model.is_remote):
        raise UserError(f"{tag} runs on another machine, where cases must not go. Leave it out.")
    if model is None:
        hint = suggest_name(tag, [model.name for model in installed])
        raise UserError(f"{tag} is not installed (ollama pull {tag}). {hint}")
    entry = find_entry(entries, tag)
    if not entry:
        entry["tag"] = tag
        entries.append(entry)
    line = f"Pinned {tag} at {model.digest[:12]}."
    if entry.get("digest", model.digest) != model.digest:
        line += " It is another artifact than before: read its licence again."
        entry.pop("license_reviewed", None)
    entry["digest"] = model.digest
    if card_license:
        entry["card_license"] = card_license
    return line


def unpin_tag(entries: list[JsonObject], tag: str) -> str:
    """Remove `tag` from `entries`. Return the line to print."""
    entry = find_entry(entries, tag)
    if not entry:
        hint = suggest_name(tag, [to_text(entry.get("tag")) for entry in entries])
        raise UserError(f"{tag} is not in {CANDIDATES}. {hint}")
    entries.remove(entry)
    return f"Removed {tag}. Its replies stay in the run log."


def print_installed(client: OllamaClient) -> None:
    installed = client.list_models()
    serving = {client.find_model(model.name, installed) for model in installed}
    models = [model for model in serving if model and not model.is_remote]
    for model in sorted(models, key=lambda model: (model.size or 0, model.name)):
        line = f"{format_size(model.size):>9}  {model.digest[:12]}  {model.name}"
        write_stream(sys.stdout, escape_controls(line) + "\n")
    log_message("Choose candidates with `pin TAG...`." if models else "Run `ollama pull` first.")


def run_pin(arguments: Arguments, host: Host) -> int:
    """Make installed models candidates; with no tag, list them."""
    change_entry = unpin_tag
    if not arguments.remove:
        client = OllamaClient(arguments.base_url, host.timeouts)
        if not arguments.names:
            print_installed(client)
            return 0
        change_entry = partial(pin_tag, client, arguments.card_license)
    elif not arguments.names:
        raise UserError("--remove needs the tags to remove, as in `pin --remove TAG`.")
    with lock_directory(arguments.dir, may_create=not arguments.remove):
        errors = ValidationErrors()
        document = read_json(arguments.dir / CANDIDATES, {"candidates": []})
        entries = errors.read_entries(CANDIDATES, document, "candidates")
        lines = []
        for tag in arguments.names:
            with errors.collect():
                lines.append(change_entry(entries, tag))
        errors.raise_if_any()
        write_documents(arguments.dir, {CANDIDATES: document | {"candidates": entries}})
    print_wrapped(lines)
    return 0


def run_show(arguments: Arguments, host: Host) -> int:
    """List a model's errors beside the expected answers."""
    selection = load_selection(arguments.dir).selection
    results = find_results(selection, arguments.names)
    results = [result for result in results if result.resolved_count] or results
    limit = ERRORS_IN_OVERVIEW if len(results) > 1 else None
    terminal = detect_terminal(sys.stdout)
    blocks = [
        render_errors(selection.rule, r, arguments.held_out, limit, terminal) for r in results
    ]
    write_stream(sys.stdout, "\n\n".join(map("\n".join, blocks)) + "\n")
    return 0


def run_compare(arguments: Arguments, host: Host) -> int:
    """Compare this selection with another, case by case."""
    after = load_selection(arguments.dir)
    with prefix_errors(f"In {arguments.path}"):
        before = load_selection(arguments.path)
    for heading, lines in compare_selections(before, after).items():
        if arguments.format == "markdown":
            print_document(f"### {heading}\n\n{render_markdown_list(lines)}\n\n")
        else:
            print_wrapped([heading + ":", *("  " + line for line in lines)])
    return 0


@contextlib.contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Put `location` before each message of a UserError."""
    errors = ValidationErrors()
    with errors.collect(f"{location}: "):
        yield
    errors.raise_if_any()


def suggest_next_step(directory: Path) -> str:
    has_candidates = (directory / CANDIDATES).exists()
    return "Next: `record`." if has_candidates else "Next: `pin TAG...`, then `record`."


def run_init(arguments: Arguments, host: Host) -> int:
    """Write a small starter task."""
    directory = arguments.dir
    files = create_starter(arguments.kind, build_image_resolver(directory, directory))
    with lock_directory(directory, may_create=True):
        if existing := [name for name in files if (directory / name).exists()]:
            raise UserError(f"{directory} has {join_words(existing)}. Name a new one with --dir.")
        write_documents(directory, files)
    print_wrapped([f"Wrote {join_words(files)}.", suggest_next_step(directory)])
    return 0


def run_import(arguments: Arguments, host: Host) -> int:
    """Add labelled cases from CSV, TSV, JSON Lines or JSON."""
    directory = arguments.dir
    path = arguments.path
    data = read_bytes(path)
    images = build_image_resolver(directory, path)
    flags = arguments.get_given(ImportFlags._fields)
    with lock_directory(directory, may_create=True):
        files = {name: read_json(directory / name, {"cases": []}) for name in CASE_FILES}
        files[REQUIREMENTS] = read_json(directory / REQUIREMENTS, {})
        dataset = parse_dataset(files, images.hash)
        with prefix_errors(path):
            changed, summary = Importer(data, path.suffix, flags, dataset, images).import_cases()
        write_documents(directory, changed)
    print_wrapped([*summary, suggest_next_step(directory)])
    return 0


def run_predict(arguments: Arguments, host: Host) -> int:
    """Run the chosen model on a file, or on each line of standard input."""
    predictor = Predictor(arguments.dir, OllamaClient(arguments.base_url, host.timeouts))
    if not arguments.file:
        for line in sys.stdin:
            if not print_document(to_json(predictor(line)._asdict()) + "\n"):
                break
        return 0
    with prefix_errors(arguments.file):
        flags = arguments.get_given(ImportFlags._fields)
        cases = read_unlabelled(arguments.file, flags, predictor.input_columns)
    started = host.clock()
    progress = ProgressReporter(started)
    for number, case in enumerate(cases, 1):
        prediction = predictor.predict_case(case, encode_images(arguments.file.parent, case))
        draw_progress("")
        row_id = {"id": case.id} if case.id else {}
        if not print_document(to_json(row_id | prediction._asdict()) + "\n"):
            break
        now = host.clock()
        progress.report(f"{number}/{len(cases)}", (now - started) * (len(cases) / number - 1), now)
    draw_progress("")
    return 0


MODES = {
    "decide": run_decide,
    "record": run_record,
    "pin": run_pin,
    "import": run_import,
    "init": run_init,
    "show": run_show,
    "compare": run_compare,
    "predict": run_predict,
}
EPILOG = """\
from a file of labelled cases to a decision, in an empty directory:
  %(prog)s import tickets.csv
  %(prog)s pin qwen3:4b-instruct gemma3:4b
  %(prog)s record
  %(prog)s predict new-tickets.csv

Then edit requirements.json (the prompt, the required accuracy, the limits) and
record again: only what is new is requested. Every mode takes --dir and --help.

exit codes: 0 chosen, 1 error, 2 none qualifies, 3 undecided,
4 chosen but not confirmed by the held-out cases, 130 interrupted"""


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Make a usage error exit with 1, so that exit code 2 has one meaning."""
        raise UserError(f"{message}. See `{self.prog} --help`.")


def accept_argument(validator: Validator, parse: ValueParser = parse_number) -> ValueParser:
    """Return an argparse type that applies `parse`, and checks the result with `validator`."""

    def parse_argument(text: str) -> Json:
        if not validator.is_valid(value := parse(text)):
            raise argparse.ArgumentTypeError(f"{text} is not {validator.description}")
        return value

    return parse_argument


def add_input_flags(add: Callable[..., None]) -> None:
    add("--report", metavar="COLUMN", action="append", help="the input text; several are joined")
    add("--images", metavar="COLUMN", help="paths of PNG or JPEG files inside the directory")
    add("--id", metavar="COLUMN", help="the row ids (default: a column id)")
    add("--no-header", action="store_true", help="the first row is data; columns go by number")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: utf-8)")


def add_import_flags(add: Callable[..., None]) -> None:
    add_columns = partial(add, metavar="COLUMN", action="append")
    column_type = accept_pattern(
        "COLUMN=" + join_words(FIELD_TYPES, "or"), f"(?s).*=({'|'.join(FIELD_TYPES)})"
    )
    separator = accept_pattern("COLUMN=MARK, such as tags=;", "(?s).*=.*")
    count = Validator("an integer from 0", lambda v: type(v) is int and v >= 0)
    add("path", metavar="FILE", type=Path, help="one row for each case")
    add_columns("--expected", help="the expected answer; several make fields")
    add_columns("--all-of", help="it holds lists, and all items are required")
    add_columns("--any-of", help="it holds lists, and any one item is correct")
    add_columns(
        "--type", dest="types", type=accept_argument(column_type, str), help=column_type.description
    )
    add_columns(
        "--separator",
        dest="separators",
        type=accept_argument(separator, str),
        help="COLUMN=MARK: the only separator of its lists",
    )
    add("--empty", choices=("keep", "skip"), help="rows whose fields are all empty")
    add("--sample", metavar="N", type=accept_argument(COUNT), help="keep N cases; later, that rate")
    add(
        "--held-out",
        metavar="FRACTION",
        type=accept_argument(FRACTION),
        help="(default: 0.25); 0 or 1 is for this file only",
    )
    add("--update", action="store_true", help="take corrected answers for known rows")
    add("--examples", metavar="N", type=accept_argument(count), help="add N few-shot examples")
    add("--clip", action="store_true", help="accept texts beyond max_report_characters")


@cache
def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        usage="%(prog)s [MODE] [options]",
        description="Choose a local Ollama model from your requirements and labelled cases.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version="select-model " + __version__)
    modes = parser.add_subparsers(title="modes", metavar="MODE", prog=parser.prog, dest="mode")
    for name, run in MODES.items():
        modes.add_parser(name, help=run.__doc__, argument_default=argparse.SUPPRESS)

    def add(mode_names: str, name: str, **keys: Any) -> None:
        for mode in mode_names.split():  # a flag that is not given keeps its default in Arguments
            modes.choices[mode].add_argument(name, **keys)

    add(" ".join(MODES), "--dir", metavar="DIRECTORY", type=Path, help="(default: the current one)")
    add("decide record", "--format", choices=("text", "json", "markdown", "csv"))
    add("compare", "--format", choices=("text", "markdown"))
    add("record pin predict", "--base-url", metavar="URL", help="of Ollama (default: OLLAMA_HOST)")
    add("decide", "--check", action="store_true", help="write nothing; exit 1 if stale")
    add("record", "--stop-early", action="store_true", help="skip what cannot change the choice")
    add("record", "--limit", metavar="N", type=accept_argument(COUNT), help="run the first N cases")
    add("record", "--hardware", metavar="TEXT", help="describe this machine in the run log")
    add("record", "--only", metavar="NAME", nargs="+", help="run these candidates or variants")
    add("record", "--again", metavar="NAME", nargs="*", help="measure these, or all, again")
    add("pin", "names", metavar="TAG", nargs="*", default=(), help="an installed model")
    add("show", "names", metavar="NAME", nargs="*", default=(), help="a tag or a variant")
    add("pin", "--card-license", metavar="ID", help="the licence on the model card")
    add("pin", "--remove", action="store_true", help="remove these candidates")
    add("init", "kind", nargs="?", choices=STARTER_ROWS, default="labels")
    add("show", "--held-out", action="store_true", help="of the held-out split")
    add("compare", "path", metavar="DIRECTORY", type=Path, help="the earlier selection")
    add(
        "predict",
        "file",
        metavar="FILE",
        nargs="?",
        type=Path,
        default=None,
        help="one row for each input",
    )
    add_input_flags(partial(add, "import predict"))
    add_import_flags(partial(add, "import"))
    return parser


def parse_arguments(argv: Sequence[str] | None) -> Arguments:
    """Return the arguments in `argv`. The mode may be omitted, or stand among its flags."""
    words = list(sys.argv[1:] if argv is None else argv)
    for index, word in enumerate(words):
        if word in MODES and words[index - 1] not in ("--dir", "--hardware"):
            words.insert(0, words.pop(index))
            break
    else:
        if {"-h", "--help", "--version"}.isdisjoint(words):
            words.insert(0, "decide")
    return build_parser().parse_args(words, Arguments())


def main(argv: Sequence[str] | None = None, host: Host | None = None) -> int:
    """Run the command line `argv`, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = parse_arguments(argv)
        return MODES[arguments.mode](arguments, host or Host())
    except KeyboardInterrupt:
        log_message("Interrupted. `record` keeps its replies so far, and resumes from them.")
        return ExitCode.INTERRUPTED
    except UserError as error:
        messages = list(error.args)
    except ServerError as error:
        messages = [f"Ollama does not respond as expected: {error}. Start it, or check --base-url."]
    except RecursionError:
        messages = ["An input file holds JSON that is nested too deeply. Flatten it."]
    except OSError as error:
        messages = [f"{error}. Fix that, then run the same command."]
    for message in messages[:MAX_PRINTED_ERRORS]:
        log_message(message)
    if len(messages) > MAX_PRINTED_ERRORS:
        log_message(f"... and {len(messages) - MAX_PRINTED_ERRORS} more.")
    return ExitCode.ERROR


if __name__ == "__main__":
    sys.exit(main())
