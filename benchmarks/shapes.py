"""The benchmark's shapes, all in bf16."""

LAYOUTS = ("channel-first", "channel-last")

# rows x width
NORM = ((65536, 1024), (16384, 4096), (16384, 5120), (8192, 7168), (8192, 8192), (524288, 128))

# batch x channels x length
CONV = ((8, 5120, 2048), (1, 5120, 16384), (64, 1536, 512), (128, 768, 197))
CONV_WIDTH = 4
SCAN = (
    (8, 1536, 2048),
    (8, 5120, 2048),
    (1, 5120, 16384),
    (1, 1536, 65536),
    (64, 1536, 512),
    (128, 768, 197),
)
SCAN_STATES = 16
