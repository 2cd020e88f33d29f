"""Measures torch_mscc against all its speed targets: python -m benchmarks --help"""
