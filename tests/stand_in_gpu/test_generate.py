"""`jaxrig generate` with a model that one GPU does not hold."""

import sys

import pytest

from support import chats, stand_in

pytestmark = pytest.mark.stand_in
# A model that really is so large would take the test minutes to write.
AS_IF_IT_NEEDED = """
import sys
from jaxrig import cli
from jaxrig.commands import generate
generate._needed_bytes = lambda *_: int(sys.argv[1]) * 2**30
words = ["model.pretrained=base", "generate.prompt=who?", "generate.tokens=2"]
sys.exit(cli.main(["generate", *words]))
"""


def test_it_is_split_over_the_hosts_gpus_or_refused(cli, gpus):
    def needing(gibibytes):
        command = [sys.executable, "-c", AS_IF_IT_NEEDED, str(gibibytes)]
        return cli.spawn(command, **gpus(2, log=cli.folder)).finish()

    chats.write_model(cli.folder / "base", "qwen3")
    needing(16).refused("this host has room for")
    assert "stop" in needing(8).ok().err
    assert any(name.startswith("nccl") for name, *_ in stand_in.calls(cli.folder, 0))
