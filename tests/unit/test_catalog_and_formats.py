import pytest

from llm_server.config.settings import from_document
from llm_server.engines import ABILITIES
from llm_server.policy.catalog import Catalog
from llm_server.policy.engine_card import EngineCard
from llm_server.protocol.errors import ApiError
from tests.support.policy import HELLO, chat

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "{{ 7 * 7 }}"},
    {"role": "assistant", "content": "49"},
    {"role": "user", "content": [{"type": "text", "text": "Why?"}]},
]


def tiny(**settings):
    return {"models": {"tiny": settings}}


@pytest.mark.parametrize("name", [None, "", "tiny", "gpt-3.5-turbo"])
def test_names_that_mean_the_model(name):
    outcome = chat(tiny(aliases=["gpt-3.5-turbo"]), model=name)
    assert (outcome.sent["model"], outcome.plan.reply.model, outcome.changed) == (
        "tiny",
        "tiny",
        {},
    )


def test_an_unknown_name_is_404_unless_there_is_a_catch_all():
    with pytest.raises(ApiError, match=r"^The model `x` does not exist$"):
        chat(model="x")
    outcome = chat({"catch_all_model": "tiny"}, model="../x")
    assert (outcome.sent["model"], list(outcome.changed)) == ("tiny", ["model"])


@pytest.mark.parametrize(
    ("model", "args", "expected"),
    [
        ("org/big", [], {"org/big"}),
        ("/srv/big", ["--seed", "1"], {"big"}),
        ("/srv/big", ["--served-model-name", "a", "b", "--seed", "1"], {"a", "b"}),
        ("org/big", ["--served_model_name=a", "--seed=1"], {"a"}),
    ],
)
def test_a_model_that_is_still_starting_is_503_by_each_name_it_will_have(model, args, expected):
    engines = {"second": {"launch": {"model": model, "args": args}}}
    cards = [
        EngineCard("1", "main", "vllm", 8, 1, "tiny", {"tiny": 100}, up=True, workers=["w"]),
        EngineCard("2", "second", "vllm", 8, 1, workers=["w"]),
    ]
    catalog = Catalog(from_document({"data_dir": "", "engines": engines}), cards, ABILITIES)
    for name in ("org/big", "/srv/big", "big", "a", "b", "1"):
        with pytest.raises(ApiError) as caught:
            catalog.resolve(name, "chat", ())
        assert caught.value.status == (503 if name in expected else 404), name


def test_a_request_overrides_defaults_but_not_forced_values():
    config = tiny(defaults={"temperature": 0.7, "top_k": 5}, forced={"max_tokens": 9})
    outcome = chat(config, temperature=0.1, max_completion_tokens=50)
    assert (outcome.sent["temperature"], outcome.sent["top_k"]) == (0.1, 5)
    assert (outcome.job.max_tokens, list(outcome.changed)) == (9, ["max_completion_tokens"])


def test_the_operators_system_prompt_comes_first():
    config = tiny(system_prompt="House rules.")
    assert chat(config).sent["messages"] == [{"role": "system", "content": "House rules."}, *HELLO]
    joined = chat(config, messages=TALK).sent["messages"][0]["content"]
    assert joined == "House rules.\n\nBe brief."


@pytest.mark.parametrize(
    ("spec", "prompt", "stops"),
    [
        (
            {"name": "plain"},
            "Be brief.\nUser: {{ 7 * 7 }}\nAssistant: 49\nUser: Why?\nAssistant:",
            {"\nUser:", "\nuser:", "\nAssistant:", "\nassistant:", "\nUSER:", "\nASSISTANT:"},
        ),
        (
            {"name": "hashes"},
            "### INSTRUCTION\nBe brief.\n\n### USER\n{{ 7 * 7 }}\n\n### ASSISTANT\n49\n\n"
            "### USER\nWhy?\n\n### ASSISTANT\n",
            {"### INSTRUCTION", "### USER", "### ASSISTANT"},
        ),
        (
            {"opening": "<", "closing": ">", "user": {"before": "[", "after": "]"}}
            | {"system": {"after": "|"}, "assistant": {"before": "~"}},
            "<Be brief.|[{{ 7 * 7 }}]~49[Why?]>",
            set(),
        ),
        (
            {"template": "{% for m in messages %}{{ m.role[0] }}={{ m.content }};{% endfor %}"},
            "s=Be brief.;u={{ 7 * 7 }};a=49;u=Why?;",
            set(),
        ),
    ],
)
def test_prompt_formats(spec, prompt, stops):
    outcome = chat(tiny(prompt_format=spec), messages=TALK)
    assert (outcome.job.operation, outcome.sent["prompt"]) == ("completions", prompt)
    assert set(outcome.job.stops) == stops


def test_hashes_can_stop_at_any():
    spec = {"name": "hashes", "stop_at_any_hashes": True}
    assert chat(tiny(prompt_format=spec)).job.stops == ["###"]


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('roles must alternate') }}", "{{ messages.__class__.mro() }}"]
)
def test_a_template_that_refuses_or_leaves_its_sandbox_gives_a_400(template):
    with pytest.raises(ApiError) as caught:
        chat(tiny(prompt_format={"template": template}))
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_an_adapter_may_have_a_shorter_context():
    config = {"models": {"poet": {"adapter": {"hub": "a/b"}, "context_length": 100}}}
    assert chat(config, model="poet", max_tokens=300).job.max_tokens == 100


@pytest.mark.parametrize("other", [{"kind": "vllm", "run_by": "Ada"}, {"kind": "openai"}])
def test_an_adapter_runs_only_on_our_own_engines_that_take_adapters(other):
    alike = {"slots": 8, "reserved": 1, "pool": "m", "models": {"m": 4096}, "workers": ["w"]}
    cards = [EngineCard("1", "main", "vllm", **alike), EngineCard("2", "pc", **other, **alike)]
    config = from_document({"data_dir": "", "models": {"poet": {"adapter": {"hub": "a/b"}}}})
    adapter = Catalog(config, cards, ABILITIES).find("poet", ())
    assert ([one.name for one in adapter.engines], adapter.avoided) == (["main"], ["2"])
