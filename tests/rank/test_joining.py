"""JAX's start-up in a rank, under users' unmodified scripts."""

import pytest

from support import H100, RANKS, flags_of

pytestmark = pytest.mark.ranks

SCHEDULER, TRITON = "xla_gpu_enable_latency_hiding_scheduler", "xla_gpu_enable_triton_gemm"
ALL_GATHER = """
import jax
from jax.experimental import multihost_utils
print("sum", multihost_utils.process_allgather(jax.numpy.array(jax.process_index() + 1)).sum())
"""


@pytest.mark.every_jax
def test_a_script_may_set_jax_variables_initialize_itself_and_start_workers(cli):
    code = """
import os
os.environ["JAX_ENABLE_X64"] = "1"
import multiprocessing, jax
if __name__ == "__main__":
    jax.distributed.initialize()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(jax.numpy.ones(1).dtype, jax.process_count(), pool.map(abs, [-1]))
"""
    out = cli("run_dir=out", "--", cli.write("job.py", code)).ok().out
    assert sorted(out.splitlines()) == [f"[rank {rank}] float64 2 [1]" for rank in (0, 1)]
    assert "float64" in (cli.folder / "out/rank-1.log").read_text()


@pytest.mark.every_jax
def test_a_scripts_flags_are_merged_and_really_reach_xla(cli):
    own = f"--xla_gpu_triton_gemm_any=True --{SCHEDULER}=false --{TRITON}=true --xla_dump_to=dump"
    own += " --xla_gpu_enable_triton_softmax_fusion=true"
    code = f"import os, jax\nos.environ['XLA_FLAGS'] = {own!r}\njax.jit(lambda x: x + 1)(1)"
    words = ("xla=[overlap,low_memory]", f"++xla.flags.{TRITON}=false", "launch.processes=1")
    result = cli("run_dir=out", *words, "--", cli.write("job.py", code)).ok()
    record = cli.read("out/rank-0.flags.json")
    flags = flags_of(record["XLA_FLAGS"])
    assert (flags[SCHEDULER], flags[TRITON], flags["xla_gpu_triton_gemm_any"]) == (
        "false",
        "false",
        "true",
    )
    assert record["origins"][SCHEDULER] == "the script"
    assert record["origins"]["xla_gpu_memory_limit_slop_factor"] == "xla=low_memory"
    for notice in (
        "replaces true from xla=overlap",
        f"++xla.flags.{TRITON} wins",
        "softmax_fusion",
    ):
        assert notice in result.err
    dumped = "".join(path.read_text() for path in (cli.folder / "dump").glob("*debug_options*"))
    assert "xla_gpu_memory_limit_slop_factor" in dumped


@pytest.mark.compiler
def test_a_rank_without_the_planned_gpu_never_computes_on_cpu(cli, host):
    """JAX starts on the CPU without complaint here, so only jaxrig's check can stop it."""
    code = "import os\nos.environ['JAX_PLATFORMS'] = 'cpu'\nimport jax\nprint(jax.devices())"
    result = cli("--", cli.write("job.py", code), **host(H100))
    result.refused("got cpu with 1 of 1 devices, but gpu with 1 of 1 was planned")
    assert result.out == ""


@pytest.mark.slow
def test_a_jax_that_has_moved_is_named(cli):
    code = """
        from jaxrig.hooks import startup
        startup.NEEDED["jax._src.xla_bridge:gone"] = "to do a thing"
        import jax
    """
    result = cli("launch.processes=1", "--", cli.write("job.py", code))
    result.refused("has no jax._src.xla_bridge.gone, which jaxrig needs to do a thing")


@pytest.mark.slow
def test_a_script_with_its_own_device_count_is_warned(cli):
    code = """
        import jax.experimental.mesh_utils
        jax.config.update("jax_num_cpu_devices", 4)
        jax.experimental.mesh_utils.create_device_mesh((2, 2))
    """
    result = cli(RANKS, "--", cli.write("job.py", code))
    assert "each of 2 processes gets" in result.err
    assert ("per_node" in result.err.splitlines()[-1], result.err.count("Traceback")) == (True, 1)


@pytest.mark.slow
def test_a_script_for_one_process_gets_the_hint_and_runs_per_node(cli):
    code = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
x = jax.device_put(np.arange(4), NamedSharding(Mesh(np.array(jax.devices()), "data"), P("data")))
print(np.asarray(x * 2), len(x.devices()))
"""
    failed = cli(RANKS, "--", cli.write("job.py", code))
    assert failed.code == 1
    assert "launch.mode=per_node" in failed.err.splitlines()[-1]
    assert cli("launch.mode=per_node", "--", "job.py").ok().out == "[rank 0] [0 2 4 6] 2\n"


@pytest.mark.slow
def test_two_jobs_ignore_proxies_and_scheduler_variables_and_listen_on_loopback_only(cli):
    code = """
import os
mine = {os.readlink(e.path) for e in os.scandir("/proc/self/fd") if os.path.exists(e.path)}
for table in ("tcp", "tcp6"):
    for row in map(str.split, list(open(f"/proc/net/{table}"))[1:]):
        if row[3] == "0A" and f"socket:[{row[9]}]" in mine:
            print("listens", row[1].split(":")[0][-8:])
"""
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), "http://127.0.0.1:9")
    inherited = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "5"}
    inherited |= {"SLURM_LOCALID": "5", "SLURM_STEP_NODELIST": "localhost"}
    inherited |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    script = cli.write("job.py", ALL_GATHER + code)
    jobs = [cli.start("launch.join_seconds=60", "--", script, **e) for e in (proxies, inherited)]
    out = "".join(job.finish().ok().out for job in jobs)
    assert out.count("sum 3") == 4
    assert {line.split()[-1] for line in out.splitlines() if "listens" in line} == {"0100007F"}
    assert len(list(cli.folder.glob("outputs/run-*"))) == 2


@pytest.mark.slow
def test_ranks_keep_the_cache_only_if_their_keys_agree(cli):
    """CPU ranks are never given the cache, so the script asks for the comparison itself.

    Their own keys may differ in any case, so the ranks that are to agree are given one.
    """
    code = f"""
        import gc, os
        from jaxrig.rank import joining, spec
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "true"
        os.environ["XLA_FLAGS"] += " --{TRITON}=false" if os.environ["RANK"] == "1" else ""
        mine = next(each for each in gc.get_objects() if type(each) is spec.RankSpec)
        import jax
        jax.devices()
        for name, key in (("agreeing", lambda: "one key"), ("differing", joining._cache_key)):
            joining._cache_key, joining._CACHE_KEYS = key, name
            joining.compare_cache_keys(mine)
            print(name, jax.config.jax_enable_compilation_cache)
    """
    out = cli("--", cli.write("job.py", code)).ok().out
    assert (out.count("agreeing True"), out.count("differing False")) == (2, 2)


@pytest.mark.slow
def test_the_compile_cache_serves_a_second_start(cli):
    code = """
import jax
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda name, **_: print(name))
jax.jit(lambda x: x * 3)(1.0)
"""
    script, cache = cli.write("job.py", code), {"JAXRIG_CACHE_DIR": "cache"}
    hits = [
        "cache_hits" in cli("launch.processes=1", "--", script, **cache).ok().out for _ in range(2)
    ]
    assert hits == [False, True]
