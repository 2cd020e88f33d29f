"""python -m torch_mscc tune"""
