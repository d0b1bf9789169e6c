"""Layouts, hosts and checkpoints on the stand-in driver.

A pretrained model needs no program for its first weights, which would double each job's compile.
"""

import re
import signal

import numpy as np
import pytest

from support import ROOT, chats, free_port, losses, models, stand_in, wait_for
from support.tokenizer import write_tokenizer

pytestmark = pytest.mark.stand_in
VOCAB = 512  # enough for the tokenizer


@pytest.fixture
def model(cli):
    table = {"model.embed_tokens.weight": np.ones((VOCAB, 32), np.float32)}
    tensors = models.weights("llama") | table
    pretrained, *_ = models.write_model(cli.folder / "model", "llama", tensors, vocab_size=VOCAB)
    write_tokenizer(cli.folder / "model", settings={"eos_token": "<|endoftext|>"})
    text = cli.write("text.txt", (ROOT / "docs/jobs.md").read_text() * 4)
    return (pretrained, f"data.path={text}", "train.seq_len=32", "run_dir=out")


def called(folder, rank=0):
    return {name for name, *_ in stand_in.calls(folder, rank)}


@pytest.mark.parametrize(
    ("words", "count", "collectives"),
    [
        # jax 0.10 reduces small arrays with a kernel of XLA's own.
        ("parallel=dp precision=fp8", 4, ["ncclAllReduce|cuLaunchKernelEx all_reduce"]),
        pytest.param(
            "parallel=hsdp parallel.fsdp=2 parallel.cp=2 model.loss_chunks=2 train.accumulate=2",
            8,
            ["ncclReduceScatter"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "parallel=fsdp parallel.tp=2 parallel.pp=2",
            8,
            ["ncclAllGather", "ncclSend"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_axis_runs_on_the_gpus_of_one_process(cli, gpus, model, words, count, collectives):
    words = (*words.split(), "launch.mode=per_node", "train.steps=3", "train.eval_every=0")
    cli(*model, *words, "checkpoint.save=false", **gpus(count, log=cli.folder)).ok()
    summary = cli.read("out/summary.json")
    assert (summary["processes"], summary["devices"], summary["last_step"]) == (1, count, 3)
    calls = "\n".join(" ".join(call) for call in stand_in.calls(cli.folder, rank=0))
    for collective in collectives:
        assert re.search(collective, calls)
    assert "cudnnBackendExecute" in calls


@pytest.mark.slow
def test_two_launchers_give_each_of_four_ranks_its_own_gpu(cli, gpus, workload):
    words = (*workload, "train.steps=3", "launch.nodes=2", "run_dir=out")
    words += (f"launch.coordinator=127.0.0.1:{free_port()}",)
    environ = gpus(4, log=cli.folder, affinity=1)
    launchers = [
        cli.start(*words, f"launch.node_rank={node}", CUDA_VISIBLE_DEVICES=visible, **environ)
        for node, visible in enumerate(["0,1", "2,3"])
    ]
    for launcher in launchers:
        assert "[rank" not in launcher.finish().ok().err
    assert cli.read("out/summary.json")["processes"] == 4
    for rank in range(4):
        calls = stand_in.calls(cli.folder, rank)
        assert {call[1] for call in calls if call[0] == "cuDevicePrimaryCtxRetain"} == {str(rank)}
        assert ["ncclCommInitRankConfig", str(rank), "4"] in calls


def test_a_pretrained_model_is_saved_on_sigterm_and_resumes(cli, gpus, model):
    words = (*model, "checkpoint.dir=saved", "checkpoint.every=1000000")
    words += ("train.decay_steps=1000000", "train.warmup_steps=1")  # one program for both runs
    running = cli.start(*words, "train.steps=1000000", **gpus(2))
    running.wait_to_print("step 1/")
    wait_for(lambda: len(losses(cli.folder / "out")) > 2)
    running.process.send_signal(signal.SIGTERM)
    stopped = running.finish()
    step = max(losses(cli.folder / "out"))
    assert (stopped.code, f"step {step} is saved" in stopped.err) == (128 + signal.SIGTERM, True)
    resumed = cli(*words, f"train.steps={step + 2}", **gpus(2)).ok()
    assert f"resuming after step {step}" in resumed.err
    assert "[rank" not in resumed.err
    assert list(losses(cli.folder / "out")) == list(range(1, step + 3))
    assert cli.read("out/summary.json")["last_val_loss"] is not None


def test_lora_on_packed_conversations_runs_on_cudnn(cli, gpus):
    chats.write_model(cli.folder / "base", "qwen3")
    words = ("model.pretrained=base", f"data.path={chats.FILE}", "train.seq_len=256", "lora.rank=4")
    words += ("lora.base=int8", "train.accumulate=2", "train.epochs=6", "checkpoint.dir=saved")
    result = cli(*words, **gpus(2, log=cli.folder)).ok()
    assert "[rank" not in result.err
    assert "val_loss" in result.err
    assert called(cli.folder) >= {"ncclAllGather", "cudnnBackendExecute"}
