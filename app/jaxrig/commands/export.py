"""`jaxrig export`: a checkpoint as a Hugging Face folder."""

from jaxrig.commands.invocation import Invocation
from jaxrig.config.compose import compose
from jaxrig.config.overrides import single
from jaxrig.llama.export import export
from jaxrig.util.errors import tell


def main(invocation: Invocation) -> int:
    tell(str(export(compose(single(invocation.overrides), "cpu", None))))
    return 0
