import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.bench.folders import open_folder
from jaxrig.bench.trials import enter
from jaxrig.config import arms, presets, secrets
from jaxrig.config.overrides import command_line, parse
from jaxrig.job.prepare import prepare
from jaxrig.job.ranks import fingerprint
from jaxrig.job.site import survey
from support import config_of, job_on

MARK = "s3cr3t"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", MARK),
        ("wandb_api_key", MARK),
        ("AWS_SECRET_ACCESS_KEY", MARK),
        ("PGPASSWORD", MARK),
        ("HTTPS_PROXY", f"http://me:a@{MARK}@proxy:3128"),
        ("https_proxy", f"me:{MARK}@proxy:3128"),
        ("QUEUE", f"redis://:{MARK}@host/0"),
        ("DATA", f"https://host/a?v=1&sig={MARK}"),
        ("ANYTHING", f"hf_{MARK * 6}"),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_value(name, value):
    shown = secrets.hide(name, value)
    assert MARK not in shown
    assert secrets.reveal(name, shown) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKENS", "1000000"),
        ("HF_TOKEN_PATH", "/run/token"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("NCCL_IB_PKEY", "0x7fff"),
        ("HTTPS_PROXY", "http://me@proxy:3128/a@b"),
    ],
)
def test_the_rest_is_shown(name, value):
    assert secrets.hide(name, value) == value


@given(st.lists(st.text("ab ,:@/$", min_size=1), min_size=1, max_size=3))
def test_each_value_of_a_swept_secret_comes_back(values):
    word = "++env.SWEPT_TOKEN=choice({})".format(",".join(f"'{MARK}{v}'" for v in values))
    made = arms.for_plan(parse([word]), {})
    assert MARK not in repr(made) + command_line(made[0].overrides)
    real = [secrets.reveal("SWEPT_TOKEN", arm.overrides[0].text) for arm in made]
    assert real == [MARK + value for value in values]


@pytest.mark.parametrize("secret", [f"A_TOKEN={MARK}", f"DATA=https://host/a?sig={MARK}"])
@pytest.mark.parametrize("rest", ["", "++env.LOADER=b", "nccl=no_p2p", "xla=o1", "xla=o1,pgle"])
def test_a_secret_is_in_every_arm_and_makes_none(secret, rest):
    facts = job_on(config_of(), script=True).facts | {"tune_remat": False, "tune_layout": False}
    plain, (hidden,) = parse(rest.split()), parse([f"++env.{secret}"])
    for arms_of in (
        lambda overrides: arms.for_bench(overrides, {}, facts)[0],
        lambda overrides: arms.for_tune(overrides, facts)[0],
        lambda overrides: arms.for_plan(overrides, {}),
    ):
        made = arms_of((hidden, *plain))
        assert [arm.name for arm in made] == [arm.name for arm in arms_of(plain)]
        assert all(hidden in arm.overrides for arm in made)


def test_a_bench_does_not_resume_the_trials_of_another_secret(here, monkeypatch):
    def signature(token, folder):
        monkeypatch.setattr(secrets, "_values", {})  # as in a new process
        overrides = parse([f"++env.A_TOKEN={token}", f"run_dir={folder}"])
        with here.inside():
            site = survey(overrides)
            open_folder(site, "bench", [enter(site, arms.Arm("", overrides), ("a.py",))])
        return here.read(f"{folder}/setup.json")["signature"]

    assert signature("right", "a") == signature("right", "b") != signature("wrong", "c")


def test_a_scripts_arguments_can_be_shown():
    words = ["a.py", "--hf-token", MARK, f"--api_key={MARK}", "--max-tokens", "9999999", "key"]
    shown = ["a.py", "--hf-token", "<hidden>", "--api_key=<hidden>", *words[4:]]
    assert secrets.masked_words(words) == shown


@pytest.mark.processes
def test_secrets_reach_the_ranks_and_nothing_else(here):
    given = {f"{letter}_TOKEN": f"{MARK}{letter}" for letter in "ABCDEF"}
    given["JAX_OWN_URL"] = f"https://me:{MARK}@host"
    preset = "env: {C_TOKEN: s3cr3tC}\noverrides: {env.D_TOKEN: s3cr3tD}"
    here.write("presets/xla/mine.yaml", preset)
    here.write("exp.yaml", "env: {E_TOKEN: s3cr3tE}")
    here.write("check.py", f"import os; assert os.environ.items() >= {given}.items()")
    words = ["xla=mine", "++env.A_TOKEN=s3cr3tA", "++env={F_TOKEN:s3cr3tF}", "launch.processes=1"]
    environ = {"JAXRIG_ARGS": "-cn exp ++env.B_TOKEN=s3cr3tB", "JAX_OWN_URL": given["JAX_OWN_URL"]}
    results = [here.start(*words, "run_dir=out", "--", "check.py", **environ).finish()]
    for options in (["env"], ["env", "--json"], ["env", "--export"], ["--cfg", "job"]):
        results.append(here(*options, *words, **environ))
    texts = [result.ok().out + result.err for result in results]
    texts += [path.read_text() for path in (here.folder / "out").iterdir()]
    with here.inside(**environ):
        overrides = parse(words)
        job = prepare(survey(overrides), overrides)
    texts += [json.dumps(fingerprint(job, "")), command_line(overrides)]
    assert [text for text in texts if MARK in text] == []
    assert "A_TOKEN=<hidden" in results[1].out  # numbered, if this process has seen another
    assert "hidden" not in results[3].out  # which would overwrite the shell's own

    tuned = here.folder / "tuned.yaml"
    presets.write(tuned, **job.environment.for_preset(), overrides={"++env.G_TOKEN": MARK})
    assert "TOKEN" not in tuned.read_text()


@pytest.mark.processes
def test_a_stand_in_from_a_file_takes_the_environments_value(cli):
    cli.write("exp.yaml", "env: {HF_TOKEN: <hidden>, GONE_TOKEN: <hidden>}")
    cli.write("a.py", "import os; print(os.environ['HF_TOKEN'], os.environ.get('GONE_TOKEN'))")
    result = cli("-cn", "exp", "launch.processes=1", "--", "a.py", HF_TOKEN="mine").ok()
    assert "mine None" in result.out
    assert "GONE_TOKEN is a secret, whose value was not kept" in result.err
