# The option that suits the job's shape.
defaults:
  - base@rules.base
  - single_host@rules.single_host
  - multi_host@rules.multi_host
  - _self_
rules:
  base:
    when: { platform: gpu, hosts: one, nvlink: false }
    why: one host, not known to be joined by NVLink
  single_host:
    when: { platform: gpu, hosts: one, nvlink: true }
    why: one host joined by NVLink
  multi_host:
    when: { platform: gpu, hosts: many }
    why: several hosts
