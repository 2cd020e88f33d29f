"""python -m torch_mscc verify: checks a machine or a cluster, through the C interface."""
