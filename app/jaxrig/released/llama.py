"""`jaxrig.llama`."""

MODULES = {"architecture": "jaxrig.llama.config_json", "tensors": "jaxrig.config.parameters"}
NAMES = {"sharding": {"spec_of": "jaxrig.released.layers:spec_of"}}
