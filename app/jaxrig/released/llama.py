"""`jaxrig.llama`."""

MODULES = {"architecture": "jaxrig.llama.config_json", "tensors": "jaxrig.config.parameters"}
