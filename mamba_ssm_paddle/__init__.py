"""paddle_kernels under the names that PaddleNLP's Mamba and Jamba import."""
