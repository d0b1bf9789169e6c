"""The Dockerfile, Compose file, Makefile, wheel and manifest, short of a Docker engine."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import kubernetes_validate
import pytest
import yaml

from support import ROOT, SMALL, clean_environ, free_port


def image_environment():
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    lines = re.findall(r"^ENV (.*)", text, re.MULTILINE)
    return dict(word.split("=", 1) for line in lines for word in shlex.split(line))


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


def test_a_wheel_holds_the_configs_and_works_in_any_folder(cli, tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("app", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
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


def test_the_kubernetes_manifest_meets_the_apis_schema():
    service, job = manifest()
    for document in (service, job):
        kubernetes_validate.validate(document, "1.32", strict=True)
    job["spec"]["completionsMode"] = "Indexed"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, "1.32", strict=True)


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
