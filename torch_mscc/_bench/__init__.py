"""python -m torch_mscc bench"""
