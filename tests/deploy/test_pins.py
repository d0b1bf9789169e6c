"""The image holds a user's packages to requirements/runtime.txt."""

import re

from packaging.requirements import Requirement

from support import ROOT

# Of the Transformers in requirements/peer.txt, from its metadata.
TRANSFORMERS = "transformers==5.27.1"
ITS_NEEDS = ["huggingface-hub>=2.4.0,<3.0", "safetensors>=0.8.0", "tokenizers>=0.23.1,<0.24.0"]


def test_the_pins_leave_room_for_a_current_transformers():
    assert TRANSFORMERS in (ROOT / "requirements/peer.txt").read_text().split()
    pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "requirements/runtime.txt").read_text()))
    for need in map(Requirement, ITS_NEEDS):
        assert pins[need.name] in need.specifier, need
