import pytest

from jaxrig.hardware import cudnn

WIDTHS = (60, 64, 128, 192, 256, 264)


@pytest.mark.parametrize(
    ("capability", "generation", "taken"),
    [
        ((7, 5), "turing", []),
        ((8, 0), "ampere", [64, 128]),
        ((8, 9), "ada", [64, 128]),
        ((9, 0), "hopper", [64, 128, 192, 256]),
        ((10, 0), None, [64, 128, 256]),
        ((12, 0), "blackwell", [64, 128]),
        ((13, 0), "my_own", [64, 128]),
        ((0, 0), "cpu", []),
    ],
)
def test_the_heads_that_each_gpu_takes(capability, generation, taken):
    def widths(capability):
        return [width for width in WIDTHS if not cudnn.obstacle(capability, width, 128, 128)]

    assert widths(capability) == taken
    if generation:
        assert widths(cudnn.assumed_capability(generation)) == taken


def test_an_odd_length_is_named():
    assert cudnn.obstacle((9, 0), 64, 128, 77) == "the odd length 77"
