"""Checks and times the GPU kernels: python -m benchmarks FAMILY --json FILE"""
