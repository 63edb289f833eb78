"""Calls the RMSNorm kernel on PyTorch's tensors, through the C library and without Paddle.

First run: python setup_ops.py library
"""

import argparse
import ctypes
from pathlib import Path

import torch
from torch.utils.cpp_extension import load_inline

BINDING = """
#include <paddle_kernels.h>

torch::Tensor rms_norm(torch::Tensor x, torch::Tensor weight, double epsilon, int64_t stream) {
  torch::Tensor y = torch::empty_like(x);
  pk_norm_params params = {};  // A zero field means "off" or "absent".
  params.rows = x.size(0);
  params.width = x.size(1);
  params.epsilon = epsilon;
  params.x = {x.data_ptr<float>(), PK_FLOAT32, {x.stride(0), x.stride(1)}};
  params.y = {y.data_ptr<float>(), PK_FLOAT32, {y.stride(0), y.stride(1)}};
  params.scale = {weight.data_ptr<float>(), PK_FLOAT32, {weight.stride(0)}};

  pk_launch launch = {reinterpret_cast<void*>(stream)};
  int status = KERNEL(&params, &launch);
  if (status == PK_NEEDS_WORKSPACE) {
    torch::Tensor workspace = torch::empty(launch.workspace_bytes, x.options().dtype(torch::kByte));
    launch.workspace = workspace.data_ptr();
    status = KERNEL(&params, &launch);
  }
  TORCH_CHECK(status == PK_OK, "the kernel failed with status ", status);
  return y;
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dist-dir", type=Path, default=Path("dist"))
    folder = parser.parse_args().dist_dir.resolve()
    if not (folder / "libpaddle_kernels.so").exists():
        parser.error(f"{folder} has no libpaddle_kernels.so; run: python setup_ops.py library")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Once it is loaded for the whole process, the binding needs no linker flags.
    ctypes.CDLL(str(folder / "libpaddle_kernels.so"), ctypes.RTLD_GLOBAL)
    binding = load_inline(
        f"paddle_kernels_example_{device}",
        BINDING,
        functions=["rms_norm"],
        extra_cflags=[f"-DKERNEL=pk_norm_forward_{device}"],
        extra_include_paths=[str(folder)],
    )
    x, weight = torch.randn(64, 1000, device=device), torch.randn(1000, device=device)
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else 0
    expected = torch.nn.functional.rms_norm(x.double(), [1000], weight.double(), 1e-6)
    torch.testing.assert_close(binding.rms_norm(x, weight, 1e-6, stream), expected.float())
    print(f"Our RMSNorm agrees with PyTorch's on {device}")


if __name__ == "__main__":
    main()
