import os

# PaddleNLP's Mamba and Jamba run their own code if this import fails.
if os.environ.get("PADDLE_KERNELS_MAMBA") == "0":
    raise ImportError("mamba_ssm_paddle.ops is turned off by PADDLE_KERNELS_MAMBA=0")
