"""Cards in the config, `gpus plan` on a laptop, and the times of loans."""

import json
import time
from datetime import datetime

import pytest
import yaml

from llm_server.admin.gpus import Gpus
from llm_server.config.problems import ConfigError
from llm_server.config.source import ConfigSource
from llm_server.diagnostics.gpu_plan import preview
from llm_server.gpus.loans import Loan
from llm_server.protocol.errors import ApiError
from llm_server.store.gpus import GpuStore
from tests.support.gpu_host import GIB, write_model
from tests.support.processes import cli


def write(folder, **config):
    (folder / "c.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "c.yaml"


def engine(share=None, cards=None, *args):
    args = [*args, *(["--gpu-memory-utilization", str(share)] if share else [])]
    env = {"CUDA_VISIBLE_DEVICES": cards} if cards else {}
    return {"launch": {"model": "org/m", "args": args, "env": env}}


@pytest.mark.parametrize("size", ["48GiB", "48 GB", "48g", 48, "49152MiB"])
def test_a_cards_size_is_read_as_people_write_it(tmp_path, size):
    assert ConfigSource(write(tmp_path, gpus=[size])).load().gpus == [48 * GIB]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"url": "http://a", "on_demand": True}, "only an engine with `launch`"),
        ({"launch": {"model": "m", "gpu_memory": "half"}}, "such as 48GiB"),
        ({"launch": {"model": "m", "gpus": [0], "args": ["-tp", "2"]}}, "over 2 cards"),
        ({"launch": engine(0.5)["launch"] | {"gpu_memory": 8}}, "remove one"),
        ({"launch": engine(None, "1")["launch"] | {"gpus": [0]}}, "remove one"),
    ],
)
def test_settings_that_disagree_are_refused(tmp_path, settings, words):
    with pytest.raises(ConfigError, match=words):
        ConfigSource(write(tmp_path, engines={"a": settings})).load()


@pytest.mark.parametrize(
    ("gpus", "engines", "words"),
    [
        ([48, 48], [engine(0.9, "0"), engine(0.5, "0")], "= 67.2 GiB, of 48.0 GiB"),
        ([48, 48], [engine(0.9, "0,1", "-tp", "2"), engine(0.9, "1")], "on card 1: a 43.2 GiB"),
        ([48, 48], [engine(None, "7")], "asks for card 7"),
        (None, [engine(0.9), engine(0.5)], "a 0.9 + b 0.5 = 1.4"),
    ],
)
def test_wrong_sums_are_errors(tmp_path, gpus, engines, words):
    path = write(tmp_path, gpus=gpus, engines=dict(zip("ab", engines, strict=False)))
    assert words in "".join(preview(ConfigSource(path).load(), offline=True).errors)


def test_a_plan_is_made_on_a_laptop_and_config_check_uses_it(tmp_path):
    engines = {name: {"launch": {"model": write_model(tmp_path / name, 15)}} for name in "ab"}
    path = write(tmp_path, gpus=["48GiB"] * 2, engines=engines)
    rows = json.loads(cli("gpus", "plan", "--json", "--config", path).stdout)
    assert [row["gpus"] for row in rows] == [[0], [1]]
    # 48 GiB, less 1.5 that is kept free, 15 of weights and 2 to work in, at 128 KiB a token.
    assert (rows[0]["kv_tokens"], rows[0]["context"], rows[0]["agents"]) == (241_664, 131_072, 2)
    failed = cli(
        "config", "check", "--config", write(tmp_path, gpus=[24], engines=engines), check=False
    )
    assert failed.returncode == 1 and "= 37.0 GiB, of 24.0 GiB" in failed.stderr


@pytest.fixture
def berlin(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield lambda text: datetime.fromisoformat(f"2030-{text}").timestamp()
    monkeypatch.undo()
    time.tzset()


def test_a_daily_loan_keeps_its_clock_times_into_summer(berlin):
    loan = Loan(0, berlin("03-01 20:00"), berlin("03-02 08:00"), daily=True)
    period = loan.next_period(berlin("04-10 07:59"))
    assert (period.start, period.end) == (berlin("04-09 20:00"), berlin("04-10 08:00"))
    assert loan.next_period(berlin("04-10 08:00")).start == berlin("04-10 20:00")


@pytest.mark.parametrize(
    ("now", "given", "start", "end"),
    [
        ("15:00", ("20:00", "08:00"), "01-10 20:00", "01-11 08:00"),
        ("07:00", ("8 pm", "8AM"), "01-10 20:00", "01-11 08:00"),
        ("20:05", ("20:00", "08:00"), "01-10 20:05:30", "01-11 08:00"),
        ("15:00", ("09:00", "12:00"), "01-11 09:00", "01-11 12:00"),
        ("15:00", (None, "24:00"), "01-10 15:00:30", "01-11 00:00"),
        ("15:00", ("2030-01-12 18:00", "2d"), "01-12 18:00", "01-14 18:00"),
        ("07:00", ("20:00", "08:00", True), "01-09 20:00", "01-10 08:00"),
        ("15:00", ("20:00", "08:00", True), "01-10 20:00", "01-11 08:00"),
    ],
)
def test_a_loans_times_are_the_hosts(berlin, office, tmp_path, now, given, start, end):
    store, config = GpuStore(office.store), ConfigSource(write(tmp_path, gpus=[48])).load()
    Gpus(store, config, lambda: berlin(f"01-10 {now}")).lend(0, *given)
    period = store.loans("any")[0].next_period(berlin(f"01-10 {now}"))
    assert (period.start, period.end) == (berlin(start), berlin(end))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((1,), "no card 1, only card 0"),
        ((0, "tonight"), "nor a time of day"),
        ((0, "20:00", None, True), "two times of day"),
        ((0, "2020-01-01"), "in the past"),
    ],
)
def test_a_loan_that_makes_no_sense_is_refused(office, tmp_path, given, words):
    config = ConfigSource(write(tmp_path, gpus=[48])).load()
    with pytest.raises(ApiError, match=words):
        Gpus(GpuStore(office.store), config, time.time).lend(*given)
