"""The benchmark's shapes."""

from itertools import product

LAYOUTS = ("channel-first", "channel-last")

# rows x width
NORM = ((65536, 1024), (16384, 4096), (16384, 5120), (8192, 7168), (8192, 8192), (524288, 128))
NORM_VARIANTS = (16384, 4096)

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

# batch x length x heads x head size, and whether causal
ATTENTION = (
    ((4, 4096, 16, 128), True),
    ((2, 8192, 16, 128), True),
    ((2, 8192, 16, 128), False),
    ((4, 4096, 32, 64), True),
)
WIDE_ATTENTION = ((1, 4096, 16, 192), (2, 4096, 8, 256))
PACKED_ATTENTION = ((2, 8192, 16, 128), (2, 8192, 32, 64))
DOCUMENT_LENGTHS = (256, 2048)

# batch x queries x keys x heads x key heads x head size, and whether causal
ATTENTION_FORWARD = (
    ((4, 4096, 4096, 16, 16, 128), True),
    ((2, 8192, 8192, 16, 16, 128), True),
    ((2, 8192, 8192, 16, 16, 128), False),
    ((4, 4096, 4096, 32, 32, 64), True),
    ((2, 8192, 8192, 32, 8, 128), True),
    ((2, 4096, 4096, 8, 8, 256), True),
    ((16, 512, 512, 16, 16, 128), True),
)
ATTENTION_DECODE = tuple(
    (b, 1, keys, 32, 8, 128) for b, keys in ((1, 32768), (16, 8192), (64, 2048))
)

# batch x heads x queries x keys
SOFTMAX = tuple((8, 16, length, length) for length in (512, 2048, 4096))
# length x batch x heads x head size
ROPE = ((4096, 4, 32, 128), (2048, 8, 32, 64))

# rows x width
GATED = ((8192, 14336), (16384, 8192))
CROSS_ENTROPY = (8192, 128256)
# tokens x hidden x vocabulary
LOSS = ((8192, 4096, 128256), (16384, 1536, 151936), (8192, 2304, 256000))

# batch x length x heads x head size x groups x states
SSD = ((8, 2048, 80, 64, 1, 128), (1, 16384, 80, 64, 1, 128), (2, 8192, 128, 64, 8, 128))

# inputs x outputs
WEIGHT_ONLY = ((4096, 4096), (4096, 28672), (14336, 4096))
WEIGHT_ONLY_TOKENS = (1, 16, 64, 256, 4096)
QWEN_WEIGHTS = ((3584, 18944), (18944, 3584), (896, 4864), (4864, 896))
WEIGHT_SWEEP_TOKENS = (1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 1024, 2048)

# experts used x experts x hidden x intermediate
MOE = ((2, 8, 4096, 14336), (6, 64, 2048, 1408), (8, 128, 2048, 768))
MOE_TOKENS = (16, 8192)

# tokens x inputs x outputs
FP8 = ((8192, 4096, 4096), (8192, 4096, 28672), (8192, 14336, 4096), (4096, 7168, 2048))

STEP_TOKENS = (1, 8192)
STEP_LLAMA = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}

# Every shape of a sweep has about the same number of elements.
_ELEMENTS = 1 << 26
_WIDTHS = (64, 128, 256, 512, 1000, 2048, 4097, 8192, 12800, 16384, 32768, 65536, 131072)
NORM_SWEEP = tuple((_ELEMENTS // width, width) for width in _WIDTHS)
_LENGTHS = (49, 64, 197, 256, 1023, 2048, 4099, 16384, 65536)
CONV_SWEEP = tuple((_ELEMENTS // 1024 // length, 1024, length) for length in _LENGTHS)

# batch x channels x length
SMALL = tuple(product((1, 4), (768, 1536, 5120, 8192), (16, 128, 512, 2048, 4096)))

# rows x width, or batch x channels
DECODE = ((1, 4096), (8, 4096), (64, 4096), (1, 1536), (64, 8192))
