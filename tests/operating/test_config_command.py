"""`thinkproxy config`, what `check` says of the config and Redis, `--help`, and the advice for wrong settings."""

import itertools
import json
import re
from fnmatch import fnmatchcase

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from proxy.cli.check import describe
from proxy.cli.commands import main
from proxy.config import review, sources
from proxy.config.globs import covers, overlap
from proxy.config.shown import redis_url
from tests.support.harness import checked
from tests.support.scripted import Engine, thinker
from tests.support.scripted.constraints import tool_call

MODELS = """
backend = "http://127.0.0.1:1"
answer_reserve = 7

[[models]]
match = "qwen-*"
budget = 500
max_budget = 100
effort_budgets = { low = 10, high = 200 }

[[models]]
match = "*-27b"
answer_reserve = 0

[[aliases]]
name = "claude-*"
model = "qwen-27b"
defaults = { temperature = 0.5 }

[[callers]]
name = "search"
key = "k"
max_budget = 9
"""


@pytest.fixture
def config(tmp_path):
    def run(text, *arguments, env=None):
        (path := tmp_path / "c.toml").write_text(text)
        return CliRunner().invoke(main, ["config", "--config", str(path), *arguments], env=env)

    return run


def test_every_entry_is_shown_with_what_applies(config):
    result = config(MODELS, "--json")
    report = json.loads(result.output)
    rows = [(each["name"], each["entry"], each["budget"], each["answer_reserve"]) for each in report["models"]]
    assert rows == [("qwen-*", "models[1]", 100, 7), ("*-27b", "models[2]", None, 0), ("*", None, None, 7)]
    assert report["models"][0]["effort_budgets"] == {"low": 10, "high": 100}
    assert (result.exit_code, report["settings"]) == (0, {"answer_reserve": 7})
    assert [re.search(r"has (.*),", each["what"])[1] for each in report["warnings"]] == [
        "budget = 500",
        "effort_budgets.high = 200",
    ]
    assert re.search(r"Model qwen-\*\n +entry +models\[1\]\n +budget +100\n", config(MODELS).output)


def test_names_are_looked_up_as_requests_would_be(config):
    report = json.loads(config(MODELS, "--json", "qwen-27b", "claude-x", "other", "search").output)
    (qwen, other), (alias,) = report["models"], report["aliases"]
    assert (qwen["entry"], qwen["unused_entries"], other["entry"]) == ("models[1]", ["models[2]"], None)
    assert (alias["name"], alias["model"], alias["defaults"]) == ("claude-x", "qwen-27b", {"temperature": 0.5})
    assert alias["policy"]["max_budget"] == 100
    assert report["callers"] == [
        {"name": "search", "key": ["***"], "max_budget": 9, "max_streams": None, "models": None}
    ]


@pytest.mark.parametrize("output", [[], ["--json"]])
def test_secrets_are_hidden(config, tmp_path, output):
    (keys := tmp_path / "keys").write_text("SECRET-file\n")
    text = f"""
        api_key = "SECRET-1"
        backend_key = "SECRET-2"
        seal_key = "{"SECRET" * 6}"
        redis = "redis://user:SECRET@cache:6379/2"
        backends = [{{ url = "http://a", key = "SECRET-3" }}, {{ url = "http://b" }}]
        callers = [{{ name = "search", key_env = "TEAM", key_sha256 = "{"ab" * 32}", max_budget = 9 }}]
    """
    result = config(text, "--api-key-file", str(keys), *output, env={"TEAM": "SECRET-4"})
    assert "search" in result.output and "abab" not in result.output
    assert result.exit_code == 0 and "SECRET" not in result.output and "redis://***@cache:6379/2" in result.output


@pytest.mark.parametrize(
    "url",
    [
        "redis://h?password=SECRET",
        "redis://h?password=a@SECRET",
        "redis://:1?SECRET@h",
        "redis://:1/SECRET@h",
        "redis://:a@SECRET@h",
        "unix:///run/redis?password=SECRET",
        "redis+sentinel://:SECRET@a,b/main?sentinel_password=SECRET",
    ],
)
def test_a_redis_password_is_hidden_wherever_it_is(url):
    assert "SECRET" not in redis_url(url)


@pytest.mark.parametrize(
    "text",
    [
        'models = [{ match = "*", budget = 500 }, { match = "tiny-think", max_budget = 10 }]',
        'models = [{ match = "a*" }, { match = "b" }, { match = "a[12]-*" }]',
        'aliases = [{ name = "c-*", model = "m" }, { name = "c-3*", model = "m" }]',
    ],
)
def test_a_shadowed_entry_is_a_problem(config, text):
    result = config(text)
    assert result.exit_code == 1 and result.output.count("shadows it") == 1


def test_an_exact_alias_after_a_glob_is_not_shadowed(config):
    assert config('aliases = [{ name = "c-*", model = "m" }, { name = "c-3", model = "m" }]').exit_code == 0


GLOBS = st.lists(st.sampled_from(["a", "b", "*", "?", "[ab]", "[!a]", "[]]", "[", "]"]), max_size=4).map("".join)
NAMES = ["".join(name) for length in range(5) for name in itertools.product("ab[]", repeat=length)]


@given(GLOBS, GLOBS)
def test_a_glob_that_is_called_shadowed_has_no_name_of_its_own(wide, narrow):
    assert covers(narrow, narrow) and covers("*", narrow)
    if covers(wide, narrow):
        assert all(fnmatchcase(name, wide) for name in NAMES if fnmatchcase(name, narrow))


@given(GLOBS, GLOBS)
def test_globs_that_share_a_name_overlap(one, other):
    if any(fnmatchcase(name, one) and fnmatchcase(name, other) for name in NAMES):
        assert overlap(one, other)


def test_globs_that_share_no_name_do_not_overlap():
    assert overlap("*-haiku", "claude-*") and not overlap("gpt-*", "claude-*") and not overlap("*a", "*[bc]")


def test_an_alias_that_does_less_than_it_says_gets_a_warning(config):
    more = '[[aliases]]\nname = "a"\nmodel = "qwen-1"\ndefaults = { thinking_budget = 101 }\n'
    result = config(f'{MODELS}{more}[[aliases]]\nname = "b"\nmodel = "a"')
    assert result.exit_code == 0 and "thinking_budget = 101, but a max_budget of 100" in result.output
    assert '"b" names the alias "a"' in result.output


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("budget = 100", "budget: no such setting; it is set for each model, under [[models]]"),
        ("max_budgte = 100", "did you mean max_budget, under [[models]]?"),
        ("thinking_budget = 100", "it is `budget`, under [[models]]"),
        ('backends = ["http://a"]', "backends[1]: must be a table with a `url`; did you mean backend?"),
        ('backend = [{ url = "http://a" }]', "did you mean [[backends]]?"),
        ('[models]\nmatch = "*"', "models: must be tables, each headed [[models]]"),
        ('[[models]]\nmatch = "*"\nbudgte = 1', "models[1].budgte: no such setting; did you mean budget?"),
        ('[[models]]\nmatch = "*"\nport = 1', "move it above the first table"),
        ('[[models]]\nmatch = "*"\nenable_thinking = false', "under [[aliases]]"),
        ('[[models]]\nmatch = "*"\nformat = "qwen"', "did you mean qwen3 or "),
        ('[[api_key]]\nname = "search"', "goes under [[callers]]"),
    ],
)
def test_a_wrong_setting_gets_the_right_advice(config, text, advice):
    result = config(text)
    assert result.exit_code == 2 and advice in result.output


def test_a_budget_given_as_a_flag_or_a_variable_is_sent_to_the_file(config):
    for result in (config("", "--budget", "5"), config("", env={"THINKPROXY_MAX_BUDGET": "5"})):
        assert result.exit_code == 2 and "under [[models]]" in result.output


def test_a_wrong_key_is_reported_by_its_line(config, tmp_path):
    (keys := tmp_path / "keys").write_text("# keys\none\n\ntwo\nSECRET # search\n")
    output = config('api_key = "first"', "--api-key-file", str(keys)).output
    assert f"{keys}: line 5: must be" in output and "a line of its own" in output and "SECRET" not in output


def test_help_has_every_flag_in_a_group():
    text = CliRunner().invoke(main, ["serve", "--help"]).output
    groups = dict(re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.MULTILINE))
    assert re.findall(r"--\w+", groups.pop("Options")) == ["--config", "--help"] and len(groups) == 8
    assert all(sources.flag(name) in "".join(groups.values()) for name in sources.OPTIONS)
    assert "--redis URL" in groups["Stored state"] and "[[models]]" in text and "[default: ]" not in text
    assert all(flag in text for flag in ("--wrap-up TEXT", "--retry-budget NUMBER", "--state-ttl SECONDS"))


def test_no_summary_of_a_command_is_cut():
    assert "..." not in CliRunner().invoke(main, ["--help"], terminal_width=78).output.partition("Commands:")[2]


async def test_check_shows_the_policy_and_the_entries_that_do_nothing():
    models = [{"match": "tiny-*", "budget": 50, "max_budget": 40}, {"match": "Tiny-Think"}, {"match": "*"}]
    aliases = [{"name": "tiny-think", "model": "gone"}, {"name": "fast", "model": "tiny-think"}]
    callers = [{"name": "search", "key": "k", "models": ["tiny-*", "fa*", "qwen-*"]}]
    async with Engine("vllm") as engine:
        report = await checked(engine, models=models, aliases=aliases, callers=callers)
    (model,) = report["backends"][0]["models"]
    assert (report["ok"], model["problems"], model["policy"]["budget"]) == (False, [], 40)
    assert [each["what"] for each in report["config"]["problems"]] == [
        'models[2] ("Tiny-Think") matches no model.',
        'The alias "tiny-think" names the model "gone", which no backend lists.',
        'The caller "search" has "qwen-*" in its `models`, which matches no model or alias.',
    ]
    _, hidden, outranked = (each["what"] for each in report["config"]["warnings"] if "in turn" not in each["what"])
    assert '"tiny-think" go to "gone"' in hidden and 'models[3] ("*") applies to no served model' in outranked
    assert "budget 40, max_budget 40" in describe(report)


async def test_check_calls_no_entry_unmatched_while_a_backend_is_down():
    async with Engine("vllm") as engine:
        pass
    report = await checked(engine, models=[{"match": "tiny-think"}])
    assert not report["ok"] and report["config"]["problems"] == []


async def test_check_tries_redis(redis, tmp_path):
    async with Engine("vllm") as engine:
        assert (await checked(engine, redis=redis.url, redis_timeout=5))["ok"]
        refused = await checked(engine, redis=redis.url.replace("://", "://nobody:SECRET@"), redis_timeout=5)
        dead = await checked(engine, redis=f"unix://{tmp_path}/none")
    assert not refused["ok"] and "the password" in describe(refused) and "SECRET" not in json.dumps(refused)
    assert not dead["ok"] and "Redis cannot be used (ConnectionError)" in describe(dead)


@pytest.mark.parametrize(("model", "caller", "count"), [(4, None, 1), (None, 4, 1), (None, None, 0)])
def test_a_cap_that_an_unsplit_model_escapes_is_reported(model, caller, count):
    models = [{"match": "raw", "format": "none", "max_budget": model}]
    settings = sources.load({"models": models, "callers": [{"name": "a", "key": "k", "max_budget": caller}]}, {})
    assert ["no `max_budget` holds" in found["what"] for found in review.warnings(settings)] == [True] * count


async def test_check_does_not_pass_over_a_tool_call_that_never_ends():
    async with Engine("vllm") as engine:
        usual, endless = engine.model.reply, thinker("Hm.", tool_call("get_weather", {"city": "a " * 2000}))
        engine.model.reply = lambda prompt, body: (endless if "weather in" in prompt else usual)(prompt, body)
        printed = describe(await checked(engine))
    assert "more characters])" in printed and "tool call had not ended" in printed
    assert printed.endswith("No problems, but read the limits or warnings above.")
