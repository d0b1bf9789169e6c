"""`jaxrig.cluster`."""

NAMES = {
    "rendezvous": {
        "free_port": "jaxrig.cluster.addresses:free_port",
        "listen": "jaxrig.cluster.addresses:listen",
    },
}
