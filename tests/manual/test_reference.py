"""The manual's lists agree with the code. Each has every name that the code has, and no other.

Of the fields of log events other than `request`, only those that the code passes by keyword are compared.
"""

import ast
import json
import re

import yaml

from middleware.formats.schema import Format
from middleware.formats.syntax import Syntax
from proxy.cli.check import describe
from proxy.config import sources
from proxy.config.aliases import Alias, Sampling
from proxy.config.callers import NamedCaller
from proxy.config.settings import BackendAddress, ModelRule, Settings
from proxy.telemetry import metrics
from proxy.telemetry.record import RequestRecord
from tests.manual.pages import ROOT, Page, names_in
from tests.support.harness import checked, proxy_process, until
from tests.support.scripted import Engine

TABLES = {
    "backends": BackendAddress,
    "callers": NamedCaller,
    "models": ModelRule,
    "aliases": Alias,
    "formats": Format,
    "tool_syntaxes": Syntax,
}
SOURCES = [
    path.read_text() for name in ("backends", "middleware", "proxy", "state") for path in (ROOT / name).rglob("*.py")
]
LOG_FIELDS = list(RequestRecord("r", "GET", None).log_fields())
TROUBLESHOOTING = Page("docs/guides/troubleshooting.md")


def listed(page, heading=None, column=0):
    return sorted(name for row in Page(f"docs/{page}.md").rows(heading) for name in names_in(row[column]))


def calls():
    """Yields every call in the source, with the text of what it calls."""
    for source in SOURCES:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call):
                yield ast.unparse(node.func), node


def config_keys():
    nested = [f"{table}.{key}" for table, model in TABLES.items() for key in model.model_fields]
    plain = [key for key in Settings.model_fields if key not in TABLES]
    # A format and a tool syntax get their names from their headings.
    return sorted({*plain, *nested} - {"formats.name", "tool_syntaxes.name"})


def test_one_table_has_every_key_of_the_config_file():
    assert listed("settings", "Every key") == config_keys()
    (sampling,) = (row for row in Page("docs/settings.md").rows("Every key") if "thinking_sampling" in row[0])
    assert names_in(sampling[2]) == list(Sampling.model_fields)


def test_the_table_has_the_true_defaults():
    written = {row[0].strip("`"): row[1].strip("`") for row in Page("docs/settings.md").rows("Every key")}
    for name, field in sources.OPTIONS.items():
        assert written[name] == ("" if field.default in (None, (), "") else str(field.default).lower()), name


def test_every_field_of_the_request_line_is_listed():
    assert listed("logs", "The request line") == sorted(LOG_FIELDS)


def test_every_other_log_event_is_listed_with_its_fields():
    logged = {}
    for function, call in calls():
        if re.fullmatch(r"(.*\.)?log\.(info|warning|error)", function) and isinstance(call.args[0], ast.Constant):
            logged.setdefault(call.args[0].value, set()).update(filter(None, (each.arg for each in call.keywords)))
    logged.pop("request", None)
    rows = Page("docs/logs.md").rows("Other events") + Page("docs/tracing.md").rows("Faults")
    for event, fields in logged.items():
        assert fields <= {field for row in rows if event in names_in(row[0]) for field in names_in(row[2])}, event
    events = listed("logs", "Other events")
    assert len(logged) > 15 and logged.keys() <= set(events)
    assert [event for event in events if not any(f'"{event}"' in source for source in SOURCES)] == []


def test_every_metric_is_listed_with_its_labels():
    real = {
        each._name.removeprefix("thinkproxy_") + "_total" * isinstance(each, metrics.Counter): list(each._labelnames)
        for each in vars(metrics).values()
        if isinstance(each, metrics.Counter | metrics.Gauge | metrics.Histogram)
    }
    assert {row[0].strip("`"): names_in(row[1]) for row in Page("docs/metrics.md").rows("Metrics")} == real


def test_every_alert_is_listed():
    rules = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"][0]["rules"]
    assert listed("metrics", "Alerts") == sorted(rule["alert"] for rule in rules)


def test_every_error_code_is_listed():
    """An error is made with its status and then its code."""
    written = {
        name for row in Page("docs/errors.md").rows() for cell in row[:2] for name in re.findall(r"^`(\w+)`$", cell)
    }
    raised = set()
    for _, call in calls():
        match call.args:
            case [ast.Constant(int(status)), ast.Constant(str(code)), *_] if 400 <= status < 600:
                raised.add(code)
    assert len(raised) > 40 and raised - written == set()
    assert [code for code in written if not any(f'"{code}"' in source for source in SOURCES)] == []


def test_the_glossary_defines_each_word_once_and_its_names_are_the_codes():
    words = [row[0] for row in Page("docs/glossary.md").rows()]
    assert len(words) == len(set(words))
    known = {*LOG_FIELDS, *(key.rpartition(".")[2] for key in config_keys()), *listed("logs", "Other events", 2)}
    assert set(listed("glossary", column=2)) - known == set()


async def test_the_sample_log_line_has_the_fields_of_a_real_one():
    (sample,) = (json.loads(block.code) for block in TROUBLESHOOTING.blocks if block.language == "json")
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url) as client:
        await client.chat(max_tokens=12, temperature=None, headers={"X-Request-Id": sample["request_id"]})
        await until(lambda: client.lines[-1]["event"] == "request")
    varying = dict.fromkeys(("timestamp", "backend", "prompt_tokens", "first_token_ms", "duration_ms"))
    assert client.lines[-1] | varying == sample | varying


async def test_the_sample_of_check_is_what_it_prints():
    (sample,) = (block.code for block in TROUBLESHOOTING.blocks if "marker ids" in block.code)
    async with Engine("vllm") as engine:
        printed = describe(await checked(engine)).replace(engine.url, "http://127.0.0.1:8000")
    # The sample is from the real engine, whose model answers wrongly after a cut.
    assert printed.splitlines() == sample.replace("The answer is 3.", "The answer is 5.").splitlines()
    labels = set(re.findall(r"^    (\w+(?: \w+)?)  ", printed, re.M))
    assert labels <= set(listed("formats", "`thinkproxy check`"))
