"""What the plain-product attention gains on this CPU, in seconds per pass of Granite 3.1 1B.

python -m benchmarks.attention [--rows 64] [--length 512]
"""

import argparse
import time
from functools import partial

import torch

from reap_hub.streaming.attention import causal_attention
from reap_hub.streaming.device import Device

NUM_LAYERS, HEADS, KV_HEADS, HEAD_WIDTH = 24, 16, 8, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    device = Device.select("cpu")
    dtype = device.compute_dtype(torch.bfloat16)
    rows = max(1, device.batch_tokens // args.length)
    query, key = (
        torch.randn(rows, args.length, heads, HEAD_WIDTH).to(dtype).transpose(1, 2)
        for heads in (HEADS, KV_HEADS)
    )
    fused = torch.nn.functional.scaled_dot_product_attention
    print(f"{device.name}, in {dtype}. Calibration takes the plain products only in bfloat16.")
    for name, attend in {
        "torch's fused kernel": partial(fused, is_causal=True, enable_gqa=True),
        "plain products": partial(causal_attention, scaling=HEAD_WIDTH**-0.5),
    }.items():
        seconds = []
        for _ in range(10):
            started = time.perf_counter()
            attend(query, key, key)
            seconds.append(time.perf_counter() - started)
        print(f"{name:22}{min(seconds) * NUM_LAYERS * args.rows / rows:6.1f} s")


if __name__ == "__main__":
    main()
