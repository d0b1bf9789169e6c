"""`jaxrig.workload`, which held the model and the data too."""

from jaxrig.config.model import ModelConfig

MODULES = {
    "ceilings": "jaxrig.bench.ceilings",
    "cpu_kernels": "jaxrig.llama.cpu_kernels",
    "data": "jaxrig.data.corpus",
    "forward": "jaxrig.llama.forward",
    "model": "jaxrig.llama.layers",
    "sharding": "jaxrig.llama.sharding",
}
NAMES = {
    "model": {
        "Block": "jaxrig.released.layers:Block",
        "Head": "jaxrig.released.layers:Head",
        "NORM_EPSILON": f"{__name__}:NORM_EPSILON",
    },
    "preflight": {
        "CHECKPOINT_FORMAT": "jaxrig.workload.checkpoint_folder:CHECKPOINT_FORMAT",
        "MANIFEST": "jaxrig.workload.checkpoint_folder:MANIFEST",
    },
    "programs": {
        "FOLDER_VARIABLE": "jaxrig.paths:PROGRAMS_VARIABLE",
        "STEP_TEXT": "jaxrig.paths:STEP_TEXT",
    },
    "protocol": {"jit_step": "jaxrig.released.layers:jit_step"},
    "sharding": {"wide": "jaxrig.llama.sharding:split_axes"},
}
NORM_EPSILON = ModelConfig.norm_epsilon
