"""The Dockerfile, Compose file, Makefile, wheel and manifest, short of a Docker engine."""

import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import kubernetes_validate
import psutil
import pytest
import yaml

from jaxrig.util import paths
from jaxrig.util.errors import UsageError
from support import ROOT, SMALL, clean_environ, free_port


def image_environment():
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    lines = re.findall(r"^ENV (.*)", text, re.MULTILINE)
    return dict(word.split("=", 1) for line in lines for word in shlex.split(line))


@pytest.mark.processes
def test_the_image_bakes_in_what_conf_says_and_records_it(cli):
    image = image_environment()
    baked = {name: value for name, value in image.items() if name.startswith(("XLA_", "NCCL_"))}
    settings = cli("env", "--json", "xla=overlap", "nccl=base").json()["env"]
    assert baked == {name: value for name, value in settings.items() if not name.startswith("JAX_")}
    assert {name: image[f"JAXRIG_BAKED_{name}"] for name in baked} == {n: f"${n}" for n in baked}
    passed = yaml.safe_load((ROOT / "compose.yaml").read_text())["x-environment"]
    for name in passed.keys() & baked.keys():
        assert passed[name] == f"${{{name}:-{baked[name]}}}"


def test_the_docs_list_every_host_variable_that_compose_passes_in():
    passed = yaml.safe_load((ROOT / "compose.yaml").read_text())["x-environment"]
    docs = (ROOT / "docs/container.md").read_text()
    assert [name for name in passed if f"`{name}`" not in docs] == []


def test_under_compose_a_folder_outside_the_mounts_is_refused(tmp_path, monkeypatch):
    passed = yaml.safe_load((ROOT / "compose.yaml").read_text())["x-environment"]
    monkeypatch.setenv("JAXRIG_NEEDS_MOUNTS", str(passed["JAXRIG_NEEDS_MOUNTS"]))
    mounts = [SimpleNamespace(mountpoint=path) for path in ("/", str(tmp_path / "outputs"))]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert paths.writable_dir(tmp_path / "outputs/ft", "checkpoint.dir").is_dir()
    for lost in ("ft", "outputs/../ft", "outputs-2"):
        with pytest.raises(UsageError, match=r"would be lost.*\n.*checkpoint.dir.*outputs/"):
            paths.writable_dir(tmp_path / lost, "checkpoint.dir")


def test_make_hands_overrides_over_as_they_were_typed():
    words = ["xla=none,[o1,cublas]", "++env.NOTE=it's $(x) `y` a#b", "train.steps=5"]
    command = [
        "make",
        "bench",
        *words,
        "ARGS=--json -- 'my job.py'",
        "RUNNER=local",
        "JAXRIG=printf '%s\\n'",
    ]
    out = subprocess.check_output([*command, "SETUP="], cwd=ROOT, env=clean_environ(), text=True)
    assert out.splitlines() == ["bench", *sorted(words), "--json", "--", "my job.py"]


@pytest.mark.parametrize(
    ("capability", "driver", "cuda"),
    [("10.0", "580.65", 13), ("10.3", "570.1", 12), ("9.0", "580.65", 12), ("12.0", "580.65", 12)],
)
def test_make_picks_cuda_13_where_12_is_faulty(tmp_path, capability, driver, cuda):
    answers = f"case $1 in *compute_cap) echo {capability};; *driver_version) echo {driver};; esac"
    for name, script in (("nvidia-smi", answers), ("docker", "true")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environ = clean_environ() | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environ.pop("CUDA", None)
    out = subprocess.check_output(["make", "-n", "export"], cwd=ROOT, env=environ, text=True)
    assert f"CUDA={cuda} docker compose run --rm jax export" in out


def test_the_sbatch_example_names_the_variables_that_pyxis_would_drop(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "IMAGE": "a.sqsh", "XLA_FLAGS": ""}
    out = subprocess.check_output(["bash", ROOT / "deploy/slurm.sbatch", "a=b c"], env=environ)
    assert out.splitlines()[-3:] == [
        b"--container-env=JAXRIG_PLATFORM,XLA_FLAGS",
        b"jaxrig",
        b"a=b c",
    ]


@pytest.mark.slow
def test_the_bundle_installs_with_no_index_and_works_in_any_folder(cli, tmp_path_factory):
    bundle, site = tmp_path_factory.mktemp("bundle"), tmp_path_factory.mktemp("site")
    cli.spawn([sys.executable, ROOT / "deploy/bundle.py", "--output", bundle]).finish().ok()
    assert sum(wheel.stat().st_size for wheel in bundle.iterdir()) < 30e6
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--find-links", bundle]
    install += ["--no-compile", "--target", site]
    cli.spawn([*install, "--no-deps", "jaxrig"]).finish().ok()
    (jaxrig,) = metadata.distributions(path=[str(site)])
    on_the_host = ("jax", "flax", "optax", "orbax", "numpy", "scipy")
    others = [r for r in jaxrig.requires if "extra" not in r and not r.startswith(on_the_host)]
    cli.spawn([*install, *others]).finish().ok()
    for folder, inside in (("app/jaxrig", "jaxrig"), ("conf", "jaxrig/conf")):
        files = [p for p in (ROOT / folder).rglob("*") if p.suffix in (".py", ".yaml", ".html")]
        assert [
            p for p in files if not (site / inside / p.relative_to(ROOT / folder)).exists()
        ] == []
    code = "from jaxrig.config.groups import packaged_dir; print(packaged_dir())"
    assert str(site) in cli.spawn([sys.executable, "-c", code], PYTHONPATH=str(site)).finish().out
    assert "pipelined" in cli("env", "xla=pipelined", PYTHONPATH=str(site)).ok().out


def manifest():
    return list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))


@pytest.mark.processes
def test_the_kubernetes_manifest_meets_the_apis_schema():
    service, job = manifest()
    for document in (service, job):
        kubernetes_validate.validate(document, "1.32", strict=True)
    job["spec"]["completionsMode"] = "Indexed"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, "1.32", strict=True)


@pytest.mark.slow
@pytest.mark.ranks
def test_the_manifests_command_and_environment_train(cli):
    service, job = manifest()
    pod, pods = job["spec"]["template"]["spec"], job["spec"]["completions"]
    (container,) = pod["containers"]
    assert container["command"] == ["jaxrig"]
    assert (pod["subdomain"], job["spec"]["parallelism"]) == (service["metadata"]["name"], pods)
    first_pod = (
        f"{job['metadata']['name']}-0.{pod['subdomain']}:{service['spec']['ports'][0]['port']}"
    )
    assert f"launch.coordinator={first_pod}" in container["args"]
    loopback = f"127.0.0.1:{free_port()}"
    words = [word.replace(first_pod, loopback) for word in container["args"]]
    words += [*SMALL, "gpu=cpu", "launch.processes=1", "train.steps=3", "run_dir=out"]
    environ = {variable["name"]: variable["value"] for variable in container["env"]}
    for running in [cli.start(*words, JOB_COMPLETION_INDEX=str(i), **environ) for i in range(pods)]:
        running.finish().ok()
    assert cli.read("out/summary.json")["processes"] == pods
    assert (cli.folder / "outputs/checkpoints/3").is_dir()
