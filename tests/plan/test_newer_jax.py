import jaxlib
import pytest

pytestmark = pytest.mark.compiler


def test_attention_is_flash_or_the_plan_says_what_is_missing(cli):
    words = ("target.gpu=h100", "target.count=1", "model=llama_150m", "model.layers=2")
    (arm,) = cli("plan", "--json", *words).json()["arms"]
    if jaxlib.version.__version_info__ < (0, 12) or arm["attention"] == "cudnn":
        assert (arm["attention"], arm["caveats"]) == ("cudnn", [])
    else:
        assert arm["attention"] == "unfused"
        assert "cuDNN 9.23 and a real libcuda.so.1" in arm["caveats"][0]
