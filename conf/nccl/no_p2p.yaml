# Go through host memory instead of peer-to-peer. Rescues hosts where the first collective hangs
# (often PCIe ACS or an IOMMU; see NCCL's troubleshooting guide). Costs bandwidth.
defaults:
  - base
  - _self_
env:
  NCCL_P2P_DISABLE: 1
