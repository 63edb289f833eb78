"""The scan's error and held memory beside mamba-ssm's: python -m benchmarks.scan_accuracy"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from .checks import relative_error
from .entry_points import Kernels
from .scan_problem import Problem, Variant
from .shapes import LAYOUTS, SCAN
from .timing import gpu_name

# The first two run whole on an H100; the narrow ones are cut into segments.
_CASES = {
    "typical": ((8, 1536, 2048), Variant()),
    "long": ((8, 1536, 8192), Variant()),
    "slow decay": ((1, 256, 65536), Variant(dt=(8e-4, 1.2e-3), rate=(0.08, 0.12))),
    "strong decay": ((1, 256, 65536), Variant(dt=(20, 21), rate=(4.5, 6))),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scan_accuracy", description=__doc__)
    parser.add_argument("--library", type=Path, help="as for python -m benchmarks")
    library = parser.parse_args().library
    print(gpu_name())
    kernels = Kernels(library)
    torch.manual_seed(0)
    print("Relative error against float64: ours (ours / mamba-ssm's)")
    for name, (shape, variant) in _CASES.items():
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            problem = Problem(shape, replace(variant, dtype=dtype))
            ours, peer = problem.ours(kernels, LAYOUTS[0]).results, problem.mamba_ssm().results
            cells = []
            for result, exact in zip(ours, problem.exact(), strict=True):
                error = relative_error(ours[result], exact)
                ratio = error / relative_error(peer[result], exact)
                cells.append(f"{result} {error:.1e} ({ratio:.2f})")
            print(f"{name}, {dtype}:", ", ".join(cells), flush=True)
    print("MB held from forward to backward, beyond the inputs: ours, mamba-ssm's")
    for shape in (*SCAN, (1, 1536, 16384), (1, 1536, 163840)):
        problem = Problem(shape, Variant())
        runs = problem.ours(kernels, LAYOUTS[0]), problem.mamba_ssm()
        print("x".join(map(str, shape)), *(f"{run.held_bytes / 1e6:.1f}" for run in runs))


if __name__ == "__main__":
    main()
