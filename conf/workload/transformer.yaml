# The built-in decoder. For your own model, set workload._target_=module.Class; further keys
# (+workload.width=512) become its keyword arguments.
_target_: jaxrig.workload.transformer.Transformer
