# Two nodes as two containers, each with its own address, on CPU:
#   docker compose -f deploy/compose.two-nodes.yaml up --abort-on-container-failure
# On real hosts, run one `jax` service on each instead (docs/clusters.md).
name: jaxrig-two-nodes

services:
  node0:
    extends: { file: ../compose.yaml, service: cpu }
    profiles: !reset []
    image: ${JAXRIG_IMAGE:-jaxrig}:node0
    hostname: node0
    command: [launch.nodes=2, launch.node_rank=0, "launch.coordinator=node0:29500"]

  node1:
    extends: { file: ../compose.yaml, service: cpu }
    profiles: !reset []
    image: ${JAXRIG_IMAGE:-jaxrig}:node1
    hostname: node1
    command: [launch.nodes=2, launch.node_rank=1, "launch.coordinator=node0:29500"]

networks:
  default:
    internal: true # the coordinator has no authentication
