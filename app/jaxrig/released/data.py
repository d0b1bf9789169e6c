"""`jaxrig.data`."""

NAMES = {"needs": {"only_one": "jaxrig.folders:only_one"}}
