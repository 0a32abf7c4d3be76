"""Which engines get a cache in RAM, and of what size."""

import pytest

from llm_server.config.engine_settings import Launch
from llm_server.config.settings import GIB, engine_settings
from llm_server.engines.vllm import parse_vitals
from llm_server.gpus.gpu import Place
from llm_server.launch.engines import engine_ram
from llm_server.launch.engines.families import ModelTraits
from llm_server.launch.engines.guesses import TOOLS, suspects, to_give_up
from llm_server.launch.engines.host_memory import FreeMemory, free_memory
from llm_server.launch.engines.ram_cache import Claim, choose_size, why_unsuited
from llm_server.policy.costs import FIXED_PRICES, Prices, prices_to_publish
from llm_server.policy.launch_status import PACER, RAM_CACHE


def size(wanted="auto", ram=128, shared=1000, others=(), gpu=0):
    settings = engine_settings("main", {"ram_cache": wanted})
    chosen, reason = choose_size(settings, FreeMemory(ram * GIB, shared * GIB), others, gpu * GIB)
    return reason or chosen / GIB


def test_auto_engines_share_half_of_the_free_ram_in_whatever_order_they_start():
    assert size() == 64
    assert size(others=[Claim(None)]) == size(ram=96, others=[Claim(None, 32 * GIB)]) == 32
    assert size(others=[Claim(24 * GIB)]) == size(ram=104, others=[Claim(24 * GIB, 24 * GIB)]) == 40


def test_an_engine_that_is_added_later_gets_only_what_is_left_of_the_half():
    assert size(ram=80, others=[Claim(None, 48 * GIB)]) == 16


def test_it_fits_in_dev_shm_and_says_so_where_that_leaves_too_little():
    assert size(shared=9) == 8
    assert "share of /dev/shm, 8.0 GiB, is less than the GPU's" in size(shared=9, gpu=20)
    assert "less than any GPU's" in size(shared=0)


def test_a_given_size_is_taken_only_if_it_fits():
    assert size(100 * GIB) == 100
    assert "RAM has 128.0 GiB to spare" in size(129 * GIB)
    assert "/dev/shm has 63.0 GiB to spare" in size(100 * GIB, shared=64)


@pytest.mark.parametrize(
    ("arguments", "other", "reason"),
    [
        ([], {}, ""),
        (["--speculative_config={}"], {}, "speculative"),
        (["--speculative-config.method", "ngram"], {}, "speculative"),
        (["--kv-offloading-size", "8"], {}, "itself"),
        (["-dp", "2"], {}, "data-parallel"),
        (["--runner", "pooling"], {}, "no text"),
        ([], {"model": ModelTraits(generates_text=False)}, "no text"),
        ([], {"on_cpu": True}, "CPU build"),
        ([], {"has_pacer": False}, "pacer"),
    ],
)
def test_it_stays_off_where_it_gains_nothing_or_breaks(arguments, other, reason):
    usual = {"model": ModelTraits(), "on_cpu": False, "has_pacer": True}
    found = why_unsuited(Launch("m", arguments), **usual | other)
    assert reason in found and bool(found) == bool(reason)


def test_the_tightest_cgroup_counts_and_its_cached_files_are_free(tmp_path):
    files = {
        "proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:   {100 * 2**20} kB\n",
        "proc/self/cgroup": "0::/a/b\n",
        "dev/shm/file": "",
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        "sys/fs/cgroup/a/memory.max": f"{40 * GIB}\n",
        "sys/fs/cgroup/a/memory.current": f"{30 * GIB}\n",
        "sys/fs/cgroup/a/memory.stat": f"file 9\ninactive_file {5 * GIB}\nactive_file {GIB}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path).ram == 16 * GIB
    (tmp_path / "sys/fs/cgroup/a/memory.max").write_text("max\n")
    assert free_memory(tmp_path).ram == 100 * GIB


@pytest.mark.parametrize(
    ("cause", "has_remedy", "first"),
    [
        ("CUDA error: out of memory", True, RAM_CACHE),
        ("?", False, RAM_CACHE),
        ("tool parser", False, TOOLS),
    ],
)
def test_a_failed_start_gives_it_up_first_unless_another_guess_is_blamed(cause, has_remedy, first):
    assert to_give_up([PACER, TOOLS, RAM_CACHE], cause, has_remedy) == [first]


def test_prices_and_the_size_in_ram_are_read_from_metrics():
    terms = {"read": 1e-5, "pair": 2e-9, "write": 3e-4, "context": 4e-8}
    lines = [f'llm_server_token_seconds{{term="{name}"}} {one}' for name, one in terms.items()]
    lines += ['llm_server_pacer{engine="0"} 1.0']
    lines += ['vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="524288",engine="0"} 1.0']
    vitals = parse_vitals("\n".join(lines))
    assert (vitals.prices, vitals.ram_tokens) == (Prices(**terms), 524_288)
    assert parse_vitals("\n".join(lines[1:])).prices is None


def test_prices_outlast_a_restart_and_ignore_small_changes():
    near = Prices(*(1.05 * one for one in vars(FIXED_PRICES).values()))
    far = Prices(*(1.2 * one for one in vars(FIXED_PRICES).values()))
    assert prices_to_publish(FIXED_PRICES, far) == FIXED_PRICES
    assert prices_to_publish(None, near) == prices_to_publish(FIXED_PRICES, near) == near


@pytest.mark.parametrize(
    ("cause", "was_killed", "is_blamed"),
    [("Offload failed", False, True), ("It ended", True, True), ("CUDA error", False, False)],
)
def test_it_can_fail_a_start_although_it_has_served_before(cause, was_killed, is_blamed):
    assert suspects([RAM_CACHE], [RAM_CACHE], cause, was_killed) == [RAM_CACHE] * is_blamed


def test_the_gpus_cache_is_measured_anew_when_the_engine_gets_other_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_ram, "free_memory", lambda: FreeMemory(60 * GIB, 60 * GIB))
    settings = engine_settings("main", {"launch": {"model": "m"}, "ram_cache": "auto"})
    ram = engine_ram.EngineRam(state := engine_ram.RamState(), settings, str(tmp_path))
    whole, part = Place((0,), 78 * GIB), Place((0,), 30 * GIB)
    assert ram.flags_for_start([], False, whole)
    state.gpu_cache = 60 * GIB
    assert not ram.flags_for_start([], False, whole)
    assert ram.flags_for_start([], False, part)
