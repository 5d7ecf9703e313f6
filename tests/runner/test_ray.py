"""Ray on this machine, and on a cluster of two nodes on loopback."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import ray
import tomli_w
import torch
from ray._private.runtime_env import uv_runtime_env_hook
from ray.cluster_utils import Cluster
from small import SMALL

import fedsemi
from fedsemi.core.errors import AuditError
from fedsemi.core.usercode import load_object
from fedsemi.runner import blocks, ray_pool, workers
from fedsemi.runner.progress import Progress
from fedsemi.runner.ray_start import quiet_environment, ray_session
from fedsemi.scenario.schema import Compute

# Large enough for the stored updates and the data to go through the object store.
SETTINGS = {"model.kind": "mlp", "audit.trials": 5000, "audit.rounds": [1, 4], "canary.kind": "natural"}
MODEL = """
from torch import nn

class Net(nn.Linear):
    def forward(self, rows):
        from helpers_of_net import flat
        return super().forward(flat(rows))

def make():
    return Net(64, 10)
"""
PLUGIN = """
import os
import torch

class Trials:
    def __init__(self, fault=None):
        self.fault = fault
    def batch_size(self, device_type):
        return 1
    def run(self, first, count, rng):
        from constants import VALUE
        if self.fault == "error":
            {}["gone"]
        if self.fault == "crash":
            os._exit(1)
        return {"value": torch.tensor([VALUE])}
"""
BLOCKS = [blocks.Block(0, "1", "trials", start, start + 1, 1) for start in range(6)]


def plugin(folder, value=1.0, fault=None):
    (folder / "plugin.py").write_text(PLUGIN)
    (folder / "constants.py").write_text(f"VALUE = {value}")
    return load_object("plugin:Trials", folder, "key")(fault)


def values_from(pool, experiment):
    results = list(pool.run(experiment, BLOCKS))
    assert sorted(block.start for block, _ in results) == [block.start for block in BLOCKS]
    return {arrays["value"].item() for _, arrays in results}


def all_scores(result):
    return [result.scores(row) for row in result.rows]


def actors_in(result):
    return re.findall(
        r"process (\d+) on node (\w+), device \w+, GPU ids \[(.*)\]", (result.folder / "run.log").read_text()
    )


def after_blocks(monkeypatch, count, action):
    save, saved = blocks.BlockStore.save, []

    def counting(self, block, arrays):
        save(self, block, arrays)
        saved.append(block)
        if len(saved) == count:
            action()

    monkeypatch.setattr(blocks.BlockStore, "save", counting)
    return saved


def test_threads_change_no_score(audit):
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(all_scores(audit(SETTINGS | {"audit.trials": 2500})))
        assert torch.get_num_threads() == count
    torch.set_num_threads(threads)
    np.testing.assert_array_equal(*results)


def test_two_actors_give_the_same_scores_stay_on_loopback_and_leave_nothing(audit, tmp_path):
    (tmp_path / "s.toml").write_text(tomli_w.dumps(SMALL))
    overrides = [f"--set={key}={json.dumps(value)}" for key, value in (SETTINGS | {"compute.workers": 2}).items()]
    words = [sys.executable, "-m", "fedsemi", "run", "s.toml", "--out", "out", *overrides]
    if tracer := shutil.which("strace"):
        words = [tracer, "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", "calls", *words]
    # Nothing of the caller's environment may do fedsemi's work for it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "FLWR_"))}
    environment |= {"HOME": str(tmp_path), "FEDSEMI_TEST_MARK": str(tmp_path)}
    done = subprocess.run(words, cwd=tmp_path, env=environment, check=True, capture_output=True, timeout=240)
    assert b"token" not in done.stderr and not (tmp_path / ".ray").exists()

    result = fedsemi.load(tmp_path / "out")
    assert len(actors_in(result)) == 2
    np.testing.assert_array_equal(all_scores(result), all_scores(audit(SETTINGS)))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            assert process.environ().get("FEDSEMI_TEST_MARK") != str(tmp_path), process.cmdline()
    assert not (tmp_path / "ray_bootstrap_config.yaml").exists()
    if tracer:
        calls = (tmp_path / "calls").read_text()
        addresses = {ipaddress.ip_address(text) for text in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)}
        assert addresses and all((getattr(one, "ipv4_mapped", None) or one).is_loopback for one in addresses), addresses


def test_auto_starts_ray_only_where_it_pays(audit, monkeypatch):
    monkeypatch.setattr("fedsemi.core.workspace._LARGEST_BLOCK", 256)
    monkeypatch.setattr(workers.Workers, "_share_saved_by_ray", lambda self, threads: 0.5)
    settings = SETTINGS | {"compute.workers": "auto", "audit.trials": 2500}
    monkeypatch.setattr(workers, "_RAY_START_S", 1e6)
    alone = audit(settings)
    assert not actors_in(alone)
    monkeypatch.setattr(workers, "_RAY_START_S", 0.0)
    monkeypatch.setattr(workers, "_LEAST_MEASURED_S", 0.0)
    monkeypatch.setattr(ray_pool, "placement", lambda *_: (1, 0))
    # As under `uv run`, where Ray would upload the current folder and build its actors another environment.
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "fedsemi"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda _: pytest.fail("Ray took over uv's environment"))
    helped = audit(settings)
    assert len(actors_in(helped)) == 1 and not ray.is_initialized()
    np.testing.assert_array_equal(all_scores(helped), all_scores(alone))


def test_ray_starts_twice_in_one_process():
    for _ in range(2):
        with ray_session(None, cpus=1):
            assert ray.get(ray.put(7)) == 7


def test_a_ray_that_does_not_start_is_explained(audit, monkeypatch):
    monkeypatch.setattr(ray, "init", Mock(side_effect=Exception("The current node timed out during startup.")))
    with pytest.raises(fedsemi.AuditError, match=r"timed out.*compute\.workers = 0"):
        audit({"compute.workers": 1})


class TestOnACluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(tmp_path_factory):
        """Each node has one CPU and one logical GPU."""
        with quiet_environment(str(tmp_path_factory.mktemp("home"))):
            cluster = Cluster(
                initialize_head=True, head_node_args={"num_cpus": 1, "num_gpus": 1, "include_dashboard": False}
            )
            cluster.add_node(num_cpus=1, num_gpus=1)
            yield cluster
            ray.shutdown()
            cluster.shutdown()

    def test_own_code_travels_and_a_killed_actor_loses_nothing(self, cluster, audit, tmp_path, monkeypatch):
        code = tmp_path / "code"
        code.mkdir()
        (code / "net.py").write_text(MODEL)
        (code / "helpers_of_net.py").write_text("def flat(rows):\n    return rows.flatten(1)\n")
        monkeypatch.setattr("fedsemi.core.workspace._LARGEST_BLOCK", 32)
        settings = {"base": str(code), "model.kind": "net:make", "audit.game": "full", "audit.trials": 192}
        settings |= {"training.rounds": 1, "training.clients_per_round": 2}
        expected = audit(settings)

        # No node can see the code where it was written.
        pack = ray_pool.Packer.pack
        monkeypatch.setattr(ray_pool.Packer, "pack", lambda *both: (pack(*both), shutil.rmtree(code))[0])
        log = tmp_path / "out/run.log"
        saved = after_blocks(
            monkeypatch, 1, lambda: os.kill(int(re.findall(r"process (\d+)", log.read_text())[0]), signal.SIGKILL)
        )
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        result = audit(settings | {"compute.workers": "auto"}, tmp_path / "out")
        np.testing.assert_array_equal(result.scores(), expected.scores())
        assert len(saved) == len(set(saved)) == 6 and "actor was lost" in log.read_text()
        assert not ray.is_initialized()

    def test_plugins_arrive_as_last_edited_and_their_faults_come_back(self, cluster, tmp_path, monkeypatch):
        monkeypatch.setattr(ray_pool, "_MOST_LOSSES", 2)
        with closing(ray_pool.RayPool(Compute(workers=1, device="cpu"), cluster.address, 1, Progress(False))) as pool:
            assert [values_from(pool, plugin(tmp_path, value)) for value in (1.0, 2.0)] == [{1.0}, {2.0}]
            assert not list(tmp_path.rglob("__pycache__"))
            with pytest.raises(AuditError, match=r"(?s)plugin.py.*KeyError"):
                values_from(pool, plugin(tmp_path, fault="error"))
            with pytest.raises(AuditError, match="keep dying"):
                values_from(pool, plugin(tmp_path, fault="crash"))

    @pytest.mark.slow
    def test_an_actor_without_room_holds_up_no_block(self, cluster, tmp_path):
        node = cluster.add_node(num_cpus=1)
        with closing(ray_pool.RayPool(Compute(workers=3, device="cpu"), cluster.address, 1, Progress(False))) as pool:
            pool.wait_until_ready(everyone=True)
            assert values_from(pool, plugin(tmp_path)) == {1.0}
            # Between two experiments, so that the actor is idle when it is lost.
            cluster.remove_node(node)
            assert values_from(pool, plugin(tmp_path, 2.0)) == {2.0}

    def test_a_callers_ray_is_used_and_left_and_a_lost_node_loses_nothing(self, cluster, audit, monkeypatch):
        monkeypatch.setattr("fedsemi.core.workspace._LARGEST_BLOCK", 256)
        expected = audit(SETTINGS)
        ray.init(cluster.address, log_to_driver=False)
        ready = ray_pool.RayPool.wait_until_ready
        monkeypatch.setattr(ray_pool.RayPool, "wait_until_ready", lambda pool: ready(pool, everyone=len(saved) == 0))
        saved = after_blocks(monkeypatch, 3, lambda: cluster.remove_node(next(iter(cluster.worker_nodes))))
        result = audit(SETTINGS | {"compute.workers": 2, "compute.device": "auto", "compute.gpus_per_worker": 0.5})
        actors = actors_in(result)[:2]
        assert len({node for _, node, _ in actors}) == 2 and all(gpu for *_, gpu in actors)
        if not torch.cuda.is_available():
            np.testing.assert_array_equal(all_scores(result), all_scores(expected))
        assert len(saved) == len(set(saved)) == 40 and ray.is_initialized()


def test_frozen_weights_enter_the_object_store_once_for_all_experiments(monkeypatch):
    from fedsemi.runner.shipping import Packer

    monkeypatch.setattr(ray, "put", put := Mock())
    layer, packer = torch.nn.Linear(1024, 512).requires_grad_(False), Packer()
    parcels = [packer.pack([layer, turn]) for turn in range(2)]
    assert put.call_count == 1 and all(len(parcel.pickled) < 10_000 for parcel in parcels)


@pytest.mark.slow
def test_actors_score_a_secret_sentence_as_this_process_does(audit, language):
    settings = language | {"canary.text": "my code is 4417", "audit.rounds": [2]}
    assert audit(settings | {"compute.workers": 1}).rows == audit(settings).rows
