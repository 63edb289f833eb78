import argparse
import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from paddle_kernels.builder.process import BuildError

from .report import Row, print_row, print_summary

# The function that yields each family's rows. Families are imported on demand, because PyTorch
# and Paddle must not meet in one process.
FAMILIES = {
    "norm": "norm.rows",
    "norm-variants": "norm.variant_rows",
    "conv": "conv.rows",
    "sweep": "sweep.rows",
    "small": "small.rows",
    "decode": "decode.rows",
    "scan": "scan.rows",
    "scan-variants": "scan.variant_rows",
    "ssd": "ssd.rows",
    "attention": "attention.rows",
    "attention-mma": "attention.mma_rows",
    "attention-masked": "attention.masked_rows",
    "attention-variants": "attention.variant_rows",
    "attention-wide": "attention.wide_rows",
    "attention-forward": "attention_forward.rows",
    "attention-forward-mma": "attention_forward.mma_rows",
    "attention-decode": "attention_forward.decode_rows",
    "attention-packed": "attention_forward.packed_rows",
    "softmax": "softmax.rows",
    "rope": "rope.rows",
    "gated": "gated.rows",
    "loss": "loss.rows",
    "step": "step.rows",
    "weight-only": "weight_only.rows",
    "weight-only-sweep": "weight_only.sweep_rows",
    "moe": "moe.rows",
    "fp8-cast": "fp8.cast_rows",
    "fp8-gemm": "fp8.gemm_rows",
    "fp8-linear": "fp8.linear_rows",
}


@dataclass
class Arguments:
    family: str = ""
    json: Path | None = None
    through_paddle: bool = False
    no_peers: bool = False
    library: Path | None = None


def parse() -> Arguments:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Times the GPU kernels.")
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument(
        "--through-paddle",
        action="store_true",
        help="time the installed Python functions instead; needs Paddle, not PyTorch",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only ours and the floor")
    parser.add_argument(
        "--library",
        type=Path,
        help="a prebuilt kernel library (python -m benchmarks.library) instead of compiling one",
    )
    arguments = parser.parse_args(namespace=Arguments())
    if arguments.through_paddle and arguments.family not in ("norm", "conv", "decode", "scan"):
        parser.error("--through-paddle serves norm, conv, decode and scan")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def main() -> None:
    arguments = parse()
    module, function = FAMILIES[arguments.family].split(".")
    if arguments.family in ("loss", "step"):  # Their matrix products are Paddle's.
        from . import through_paddle

        family = getattr(import_module(f".{module}", __package__), function)
        gpu, measured = through_paddle.gpu_name(), family(not arguments.no_peers)
    elif arguments.through_paddle:
        from . import through_paddle

        gpu, measured = through_paddle.gpu_name(), through_paddle.rows(arguments.family)
    else:
        from .entry_points import Kernels
        from .timing import gpu_name

        gpu, kernels = gpu_name(), Kernels(arguments.library)
        family = getattr(import_module(f".{module}", __package__), function)
        measured = family(kernels, not arguments.no_peers)
    print(gpu)
    rows: list[Row] = []
    for row in measured:
        print_row(row)
        rows.append(row)
    print_summary(rows)
    if arguments.json:
        document = {"gpu": gpu, "rows": [row.as_json() for row in rows]}
        arguments.json.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        raise SystemExit(f"error: {error}") from None
