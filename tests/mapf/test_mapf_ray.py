"""Through real Ray: workers change the speed but not the result, whatever is killed."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
from launching import (
    MAPF,
    ROOT,
    assert_all_end,
    assert_same_run,
    call,
    loopback_only,
    rows,
    running,
    succeed,
    wait_for_rows,
)

import mapf_ppo_ray as mapf
from common import machine
from common.checkpoint import load_checkpoint
from common.errors import UserError
from common.ray_tools import ray_session

SMOKE = "--preset", "smoke", "--num-threads", 1, "--svo-hold", 2, "--shield-share", 0.5
LONG = "--network small --total-timesteps 3840 --num-steps 16 --update-epochs 1 --checkpoint-every 3"
FLAGS = *SMOKE, *LONG.split()


def in_process(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("in_process")
    assert call(MAPF, *flags, "--num-workers", 0, "--run-dir", folder) == 0
    return folder


def assert_listens_on_loopback_alone(pid):
    """The process has a network namespace of its own, so all sockets there are Ray's."""
    sockets = [line.split() for path in Path(f"/proc/{pid}/net").glob("tcp*") for line in path.read_text().splitlines()]
    listening = {fields[1].partition(":")[0][-8:] for fields in sockets if fields[3] == "0A"}
    assert listening and listening <= {"0100007F", "01000000"}  # the ends of 127.0.0.1 and ::1, as the kernel prints


def kill_a_worker_at_work(family):
    """Ray shows the running call in a worker's title."""
    while True:
        for process in family:
            with suppress(psutil.ZombieProcess, psutil.NoSuchProcess):
                if process.cmdline()[:1] == ["ray::RolloutWorker.run_task"]:
                    return process.kill()
        assert family[0].is_running()


def test_killing_a_worker_or_the_script_changes_no_tensor_and_leaves_no_process(tmp_path, tmp_path_factory):
    with running(MAPF, *FLAGS, "--num-workers", 2, "--run-dir", tmp_path, prefix=loopback_only()) as process:
        wait_for_rows(process, tmp_path, 2)
        family = psutil.Process(process.pid).children(recursive=True)
        if loopback_only():
            assert_listens_on_loopback_alone(process.pid)
        kill_a_worker_at_work(family)
        wait_for_rows(process, tmp_path, len(rows(tmp_path)) + 5)
        family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 3
    assert_all_end(family)
    with running(MAPF, "--run-dir", tmp_path, "--resume", "--num-workers", 1, prefix=loopback_only()) as process:
        wait_for_rows(process, tmp_path, 25)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 143
    assert len(family) >= 3
    assert_all_end(family)
    assert len(rows(tmp_path)) < 40
    mapf.train(mapf.Args(run_dir=tmp_path, resume=True, num_workers=0))
    assert_same_run(in_process(FLAGS, tmp_path_factory), tmp_path)


def test_a_lost_terminal_saves_the_run_even_with_a_read_only_home_and_no_stderr(tmp_path):
    (tmp_path / "home").touch()  # a file in a folder's place stops even root
    settings = f"HOME={tmp_path / 'home'}", f"XDG_CACHE_HOME={machine.cache_dir('numba').parents[1]}"
    prefix = [*loopback_only(), "setsid", "env", *settings, "sh", "-c", 'exec "$@" 2>&-', "sh"]
    flags = (
        "--preset smoke --network small --num-threads 1 --num-workers 1 --total-timesteps 1e7 --checkpoint-every 9999"
    )
    folder = tmp_path / "run"
    with running(MAPF, *flags.split(), "--run-dir", folder, prefix=prefix) as process:
        wait_for_rows(process, folder, 2)
        family = psutil.Process(process.pid).children(recursive=True)
        group = [each for each in family if os.getpgid(each.pid) == process.pid]
        for each in group:  # the terminal signals these too, and they must outlast the run
            each.send_signal(signal.SIGHUP)
        wait_for_rows(process, folder, len(rows(folder)) + 20)
        assert group and all(each.status() != psutil.STATUS_ZOMBIE for each in group)
        os.killpg(process.pid, signal.SIGHUP)
        assert process.wait(120) == 129
    assert_all_end(family)
    assert (
        load_checkpoint(folder / "checkpoints" / "latest.safetensors", "mapf").progress["step"]
        == rows(folder)[-1]["step"]
    )


def test_a_copy_of_the_script_joins_a_cluster_and_sends_it_all_the_code(tmp_path, tmp_path_factory):
    shutil.copy(MAPF, tmp_path / "my_idea.py")
    head = tmp_path / "head.py"
    head.write_text(f"""
import os, pathlib, subprocess, sys
sys.path.insert(0, {str(ROOT)!r})
from common.ray_tools import ray_session
sys.path.pop(0)  # so the cluster's workers find only the code that is sent to them
with ray_session(None, 1, 0, []) as ray:
    joining = ["--ray-address", ray.get_runtime_context().gcs_address]
    os.environ["PYTHONPATH"] = {str(ROOT)!r}
    subprocess.run([sys.executable, "my_idea.py", *sys.argv[1:], "--run-dir", "run", *joining], check=True)
    print(*pathlib.Path(ray._private.worker._global_node.get_runtime_env_dir_path()).rglob("*"), sep="\\n")
""")
    received = succeed(head, *SMOKE, prefix=loopback_only(), cwd=tmp_path)  # three tasks, on a cluster with one CPU
    assert_same_run(in_process(SMOKE, tmp_path_factory), tmp_path / "run")
    assert "/extras/mapf/supervisor.py" in received and ".safetensors" not in received


def fake_ray(monkeypatch, imported_before):
    ray = mock.MagicMock(**{"is_initialized.return_value": False})
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = imported_before
    monkeypatch.setitem(sys.modules, "ray", ray)
    return ray


def test_a_local_start_turns_off_every_outside_contact(monkeypatch):
    ray, seen, before = fake_ray(monkeypatch, imported_before=False), {}, dict(os.environ)
    ray.init.side_effect = lambda **options: seen.update(
        os.environ, **options, api=ray._private.services.start_api_server()
    )
    with ray_session(None, 2, 0, []):
        assert seen["api"] == (None, None) and seen["address"] == "local" and seen["resources"] == {"TPU": 0}
    switches = "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    assert [seen[name] for name in switches] == ["0"] * 3 and ray.shutdown.called and dict(os.environ) == before


@pytest.mark.parametrize(("address", "message"), [(None, "imported earlier"), ("local", "drop --ray-address")])
def test_an_unguarded_start_is_refused(address, message, monkeypatch):
    ray = fake_ray(monkeypatch, imported_before=True)
    with pytest.raises(UserError, match=message), ray_session(address, 1, 0, []):
        pass
    assert not ray.init.called
