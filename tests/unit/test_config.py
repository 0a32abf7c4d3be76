import dataclasses

import pytest

from llm_server.config import settings
from llm_server.config.bundled import bundled_schema
from llm_server.config.problems import ConfigError
from llm_server.config.source import ConfigSource
from tests.support.processes import ROOT

PLAIN = """\
engines:
  main:
    url: http://127.0.0.1:8000
tiers:
  default:
    tokens_per_day: 10000
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        path = tmp_path / "c.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return ConfigSource(path).load()

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace(" ", "\xa0"),
        PLAIN.encode("utf-16"),
        *(PLAIN.replace("10000", number) for number in ("10_000", "10k", '"10000"', "1e4")),
        *(PLAIN.replace("8000", end) for end in ("8000/", "8000/v1/", "8000/v1/chat/completions")),
        PLAIN.replace("http://", ""),
        PLAIN.replace("10000", "${LIMIT}"),
    ],
)
def test_a_file_as_people_save_it(load, text, monkeypatch):
    monkeypatch.setenv("LIMIT", "10000")
    assert load(text) == load(PLAIN)


def test_names_stay_text(load):
    config = load(f"{PLAIN}default_model: no\nmodels:\n  no: {{aliases: [1.10, off]}}")
    assert (config.default_model, config.models["no"].aliases) == ("no", ["1.10", "off"])


@pytest.mark.parametrize(
    ("more", "line", "cause"),
    [
        ("    concurent: 4", 7, "unknown key 'concurent'; did you mean 'concurrent'"),
        ("    tokens_per_day: 5", 7, "set twice; first on line 6"),
        ("    weight: 0", 7, "0 is less than the minimum"),
        ("    queued: 1,000", 7, "'1,000' is not a plain number"),
        ("\tqueued: 1", 7, "indented with a tab"),
        ("queue: {max_wait_seconds: 2m}", 7, "'2m' is not a plain number"),
        ("redis: ${NOT_SET_ANYWHERE}", 7, "NOT_SET_ANYWHERE is not set"),
        ("redis: 'redis://:pa#ss@host/0'", 7, "write # as %23"),
        ("redis: 'redis://:pa/ss@host/0'", 7, "/ as %2F"),
        ("redis: redis://host:66379", 7, "at most 65535"),
        ("redis: redis://host?ssl=true", 7, "start with rediss://"),
        ("models:\n  a: {prompt_format: {template: ~nobody-here/a}}", 8, "cannot read"),
        (f"keys:\n- {{user: ' ', sha256: {'a' * 64}}}", 8, "printable"),
        ("default_tier: defualt", 7, "did you mean 'default'"),
        ("trusted_proxies: [nginx]", 7, "no IP address"),
        ("keys:\n- {user: a, sha256: sk-abc}", 8, "the key's hash, not the key"),
        ("models:\n  a: {aliases: [x]}\n  b: {aliases: [x]}", 9, "'x' means 'a'"),
        ("models:\n  a: {prompt_format: plane}", 8, "plain"),
        ("models:\n  a: {prompt_format: {template: gone.jinja}}", 8, "cannot read"),
        ("models:\n  a: {prompt_format: {template: bad.jinja}}", 8, "bad.jinja:2"),
        ("models:\n  a: {adapter: {path: nowhere}}", 8, "no adapter_config.json"),
        ("models:\n  a:\n    defaults: {temperature: 3}", 9, "maximum of 2"),
        ("models:\n  a: {stop_sets: [hash]}", 8, "did you mean 'hashes'"),
        ("site: [", 8, "not valid YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, tmp_path, more, line, cause):
    (tmp_path / "bad.jinja").write_text("a\n{% for %}")
    with pytest.raises(ConfigError) as caught:
        load(f"{PLAIN}{more}\n")
    assert f"c.yaml:{line}:" in str(caught.value) and cause in str(caught.value)


def test_defaults(load, tmp_path):
    config = load("engines: {a: {url: 'http://h', slots: 8}, b: {url: 'http://i'}}")
    assert [engine.reserved for engine in config.engines.values()] == [1, 2]
    assert (config.data_dir, config.tiers["default"].queued) == (str(tmp_path / "data"), 16)
    assert load(PLAIN).tiers["default"].queued is None


@pytest.mark.parametrize("name", ["llm-server.yaml", "worker.yaml"])
def test_the_examples_load(name, monkeypatch):
    monkeypatch.setenv("REDIS_URL", "redis://127.0.0.1")
    assert ConfigSource(ROOT / "config" / name).load().engines


@pytest.mark.parametrize(
    ("name", "section"),
    [
        ("engines", settings.EngineSettings),
        ("models", settings.ModelSettings),
        ("tiers", settings.Tier),
        ("queue", settings.QueueSettings),
        ("http", settings.HttpSettings),
    ],
)
def test_the_schema_and_the_settings_agree(name, section):
    schema = bundled_schema("config")["properties"][name]
    described = (schema["additionalProperties"] or schema)["properties"]
    assert described.keys() == {field.name for field in dataclasses.fields(section)} - {
        "name",
        "slots_follow_cache",
    }


def test_a_file_that_is_not_unicode_is_refused_with_its_line(load):
    with pytest.raises(ConfigError, match=r"c\.yaml:7: save the file as UTF-8"):
        load(f"{PLAIN}site: {{name: Caf\xe9}}\n".encode("latin-1"))


PEER = "/ip4/10.0.0.7/tcp/31337/p2p/QmedTaZXmULqwspJXz44SsPZyTNKxhnnFvYRajfH7MGhCY"


def swarm(launch, kind="petals"):
    return f"engines:\n  swarm: {{kind: {kind}, launch: {{{launch}}}}}\n"


@pytest.mark.parametrize(
    ("given", "peers"), [("public", ["public"]), (PEER, [PEER]), (f"[{PEER}]", [PEER])]
)
def test_a_swarm_is_named_by_its_peers(load, given, peers):
    engine = load(swarm(f"model: a/b, initial_peers: {given}")).engines["swarm"]
    assert (engine.launch.initial_peers, engine.protocol, engine.slots) == (
        peers,
        "petals_client",
        2,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (swarm("model: a/b"), "can read every prompt"),
        (swarm("model: a/b, initial_peers: []"), "initial_peers"),
        (swarm(f"model: a/b, initial_peers: [public, {PEER}]"), "only `public`"),
        (swarm("model: a/b, initial_peers: ['10.0.0.7:31337']"), "/ip4/"),
        (swarm("model: ./folder, initial_peers: public"), "dht_prefix"),
        (swarm("model: a/b, initial_peers: public", "vllm"), "kind: petals"),
        (swarm("model: a/b", "lorax"), "`command`"),
        (PLAIN.replace("8000", "8000\n    unsupported_fields: [ecko]"), "echo"),
    ],
)
def test_an_engine_of_another_kind_that_cannot_work_is_refused(load, text, cause):
    with pytest.raises(ConfigError, match=cause):
        load(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN.replace("10000", ""), "it has no value"),
        ("engines: {main: {url: x, api_key: ${KEY}}}", 'as in "${KEY}"'),
        (PLAIN.encode() + b"site: {name: caf\xe9}", ":7: save the file as UTF-8"),
    ],
)
def test_what_is_ambiguous_names_its_cause(load, text, cause):
    with pytest.raises(ConfigError) as refusal:
        load(text)
    assert cause in str(refusal.value)


def test_what_is_plain_has_its_plain_meaning(load):
    assert load(f"{PLAIN}batches:\n").batches == settings.BatchSettings()
    for args in ("--max-model-len 4096", "[--max-model-len 4096]", "[--max-model-len, 4096]"):
        config = load(f"engines:\n  main:\n    launch:\n      model: m\n      args: {args}\n")
        assert config.engines["main"].launch.args == ["--max-model-len", "4096"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [("|\n      a:\n      \tb\n", "a:\n\tb\n"), ('"a:\xa0b,\xa0c\td"\n', "a:\xa0b,\xa0c\td")],
)
def test_tabs_and_spaces_inside_a_value_are_kept(load, written, meant):
    config = load(f"{PLAIN}models:\n  m:\n    system_prompt: {written}")
    assert config.models["m"].system_prompt == meant
