"""The real Dockerfile and Compose files: `make test-docker`. BASE_IMAGE names another base."""

import json
import os
import shutil
import subprocess
import time

import pytest

from support import QUICK_COMPILES, ROOT, SMALL, clean_environ, losses, wait_for

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1500)]
OWNER = (4321, 4322) if os.getuid() == 0 else (os.getuid(), os.getgid())
QUICK = f"++env.{QUICK_COMPILES}=1"
TWO_NODES = ("-f", "deploy/compose.two-nodes.yaml")


class Checkout:
    """A copy of the repository that belongs to an ordinary user."""

    def __init__(self, folder):
        self.folder = folder
        self.environ = clean_environ() | {
            "JAXRIG_IMAGE": "jaxrig-test",
            "COMPOSE_PROJECT_NAME": "jaxrig-test",
        }

    def run(self, *command, check=True, **environ):
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self.environ | environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, (done.stdout + done.stderr)[-4000:]
        return done

    def compose(self, *words, **options):
        return self.run("docker", "compose", *words, **options)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docker") / "checkout"
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    shutil.rmtree(folder / "outputs")  # so Docker creates it, as root
    for path in (folder, *folder.rglob("*")):
        os.chown(path, *OWNER)
    checkout = Checkout(folder)
    checkout.compose("build", "cpu")
    yield checkout
    checkout.compose("--profile", "cpu", "down", "--timeout", "0", "--remove-orphans")


def test_compose_up_trains_and_the_host_user_owns_the_results(checkout):
    checkout.compose("up", "--exit-code-from", "cpu", "cpu", JAXRIG_ARGS="train.steps=50")
    (path,) = checkout.folder.glob("outputs/run-*/summary.json")
    summary = json.loads(path.read_text())
    assert (summary["platform"], summary["processes"], summary["last_step"]) == ("cpu", 2, 50)
    assert summary["last_loss"] < summary["first_loss"] * 2 / 3
    assert (path.stat().st_uid, path.stat().st_gid) == OWNER


def test_plain_python_gets_the_baked_values_and_xla_none_drops_them(checkout):
    code = "import os; print(os.environ['XLA_FLAGS'], os.environ.get('NCCL_DEBUG'), sep='|')"
    plain = checkout.compose("run", "--rm", "--entrypoint", "python", "cpu", "-c", code)
    assert plain.stdout.endswith("--xla_gpu_enable_latency_hiding_scheduler=true|WARN\n")
    (checkout.folder / "scripts/show.py").write_text(code)
    words = ("run", "--rm", "cpu", "xla=none", "launch.processes=1", "--", "scripts/show.py")
    assert checkout.compose(*words).stdout.endswith("[rank 0] |None\n")
    own = "--xla_gpu_enable_triton_gemm=false"
    assert checkout.compose(*words, XLA_FLAGS=own).stdout.endswith(f"[rank 0] {own}|None\n")


def test_the_image_is_not_root_and_undoes_the_bases_cuda_settings(checkout):
    shell = "id -u; echo $LD_LIBRARY_PATH; echo $NVIDIA_REQUIRE_CUDA"
    out = checkout.run(
        "docker", "run", "--rm", "--entrypoint", "sh", "jaxrig-test:cpu", "-c", shell
    )
    user, library_path, requirement = out.stdout.split()
    assert (user, requirement, "/usr/local/cuda" in library_path) == ("1000", "cuda>=12.0", False)


def test_no_compatibility_driver_is_left_in_the_image(checkout):
    def found_in(image):
        shell = "find / -xdev -name 'libcuda.so*'; grep -rl cuda /etc/ld.so.conf.d; true"
        command = ("docker", "run", "--rm", "--user", "0", "--entrypoint", "sh", image, "-c", shell)
        return checkout.run(*command).stdout

    services = json.loads(checkout.compose("config", "--format", "json").stdout)["services"]
    base = found_in(services["jax"]["build"]["args"]["BASE_IMAGE"])
    assert "compat/libcuda.so" in base
    assert "nvidia.conf" in base
    assert found_in("jaxrig-test:cpu") == ""


def test_a_rank_has_the_users_groups_and_secrets_and_a_cache_that_lasts(checkout):
    (checkout.folder / "scripts/who.py").write_text(
        "import os; print(sorted(set(os.getgroups())), *map(os.getenv, ('HF_TOKEN', 'HF_HOME')))"
    )
    (checkout.folder / "groups.yaml").write_text("services: {cpu: {group_add: ['44']}}")
    files = ("-f", "compose.yaml", "-f", "groups.yaml")
    words = ("run", "--rm", "cpu", "launch.processes=1", "--", "scripts/who.py")
    out = checkout.compose(*files, *words, JAXRIG_GROUPS="0 70001", HF_TOKEN="t").stdout
    groups = sorted({44, OWNER[1], 70001})
    assert out.endswith(f"[rank 0] {groups} t /workspace/.cache/huggingface\n")


def test_the_gpu_service_is_the_default_and_never_falls_back(checkout):
    (name, service), *others = json.loads(checkout.compose("config", "--format", "json").stdout)[
        "services"
    ].items()
    assert (name, others) == ("jax", [])
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert service["environment"].get("CUDA_VISIBLE_DEVICES") is None
    platform = f"JAXRIG_PLATFORM={service['environment']['JAXRIG_PLATFORM']}"
    done = checkout.run("docker", "run", "--rm", "-e", platform, "jaxrig-test:cpu", check=False)
    assert (done.returncode, "no NVIDIA driver" in done.stderr) == (2, True)


def test_a_code_change_rebuilds_no_dependency_layer(checkout):
    def layers():
        listing = checkout.run(
            "docker", "inspect", "--format", "{{json .RootFS.Layers}}", "jaxrig-test:cpu"
        )
        return json.loads(listing.stdout)

    before = layers()
    with (checkout.folder / "app/jaxrig/__init__.py").open("a") as file:
        file.write("# changed\n")
    checkout.compose("build", "cpu")
    changed = [index for index, layer in enumerate(layers()) if layer != before[index]]
    assert changed
    assert min(changed) >= len(before) - 3  # the code, the entrypoint and their installation


def test_make_bench_runs_in_the_container_with_a_preset_and_the_example(checkout):
    (checkout.folder / "presets/xla").mkdir()
    (checkout.folder / "presets/xla/mine.yaml").write_text("env: {NOTE: mine}")
    words = ("xla=mine", "bench.trials=2", "launch.processes=1", "run_dir=outputs/bench")
    example = "workload._target_=examples.linen_mlp.Regression"
    checkout.run("make", "bench", "RUNNER=cpu", example, *words)
    result = json.loads((checkout.folder / "outputs/bench/bench.json").read_text())
    assert [arm["env"].get("NOTE") for arm in result["arms"] if arm["step_seconds"]] == [
        None,
        "mine",
    ]


def test_compose_stop_saves_a_checkpoint(checkout):
    words = [*SMALL, QUICK, "train.steps=1000000", "checkpoint.every=1000000"]
    words += ["checkpoint.dir=outputs/stopped", "run_dir=outputs/stop"]
    checkout.compose("up", "--detach", "cpu", JAXRIG_ARGS=" ".join(words))
    wait_for(lambda: losses(checkout.folder / "outputs/stop"))
    checkout.compose("stop", "cpu")
    assert (
        checkout.folder / f"outputs/stopped/{max(losses(checkout.folder / 'outputs/stop'))}"
    ).is_dir()


def test_two_containers_train_survive_the_loss_of_one_and_resume(checkout):
    checkout.compose("--profile", "cpu", "down", "--timeout", "0")
    job = [*SMALL, QUICK, "parallel=fsdp", "checkpoint.every=50", "launch.host_seconds=5"]
    two = " ".join(
        [*job, "launch.processes=1", "checkpoint.dir=outputs/saved", "run_dir=outputs/two"]
    )
    run_dir = checkout.folder / "outputs/two"

    def saved():
        return max(
            (int(p.name) for p in checkout.folder.glob("outputs/saved/*") if p.name.isdigit()),
            default=0,
        )

    network = "jaxrig-test_default"
    for fault in (("kill",), ("network", "disconnect", network)):
        before = saved()
        checkout.compose(
            *TWO_NODES,
            "up",
            "--detach",
            "--force-recreate",
            "--timeout",
            "0",
            JAXRIG_ARGS=f"{two} train.steps=1000000",
        )
        wait_for(lambda before=before: saved() > before)
        checkout.run("docker", *fault, "jaxrig-test-node1-1")
        start = time.monotonic()
        assert checkout.run("docker", "wait", "jaxrig-test-node0-1").stdout.strip() == "1"
        assert time.monotonic() - start < 5 + 5  # launch.host_seconds, and the stated margin
        log = checkout.run("docker", "logs", "jaxrig-test-node0-1").stderr
        assert "lost node 1 (node1)" in log
        assert not before or f"resuming after step {before} " in log
    steps = f"train.steps={saved() + 5}"
    checkout.compose(
        *TWO_NODES, "up", "--force-recreate", "--timeout", "0", JAXRIG_ARGS=f"{two} {steps}"
    )
    checkout.compose(*TWO_NODES, "down")
    checkout.compose("run", "--rm", "cpu", *job, steps, "run_dir=outputs/one")
    assert losses(run_dir) == losses(checkout.folder / "outputs/one")
