"""Write a random Qwen3-MoE checkpoint of a given shape, with calibration text for it.

python -m benchmarks.shapes NAME OUT_DIR
"""

import argparse
import json
import random
import string
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Shape:
    width: int
    experts: int
    expert_width: int
    top_k: int
    layers: int = 2
    heads: int = 16
    vocabulary: int = 32_000
    fp8: bool = False


SHAPES = {
    "qwen3-30b": Shape(2048, 128, 768, 8, heads=32, vocabulary=151_936),
    "qwen3-30b-fp8": Shape(2048, 128, 768, 8, heads=32, vocabulary=151_936, fp8=True),
    "512-small": Shape(1024, 512, 256, 10),
    "8-large": Shape(2048, 8, 8192, 2),
    "tiny": Shape(128, 16, 32, 2, heads=4, vocabulary=512),
    "small": Shape(1024, 32, 512, 8),
    "vocabulary": Shape(1024, 32, 512, 8, vocabulary=250_000),
    "deepseek-wide": Shape(7168, 48, 2048, 8, layers=3, heads=64),
    "deepseek-wide-fp8": Shape(7168, 96, 2048, 8, layers=3, heads=64, fp8=True),
}
HEAD_WIDTH, KV_HEADS = 128, 4


def layer_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, inner = shape.width, shape.expert_width
    shapes = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_norm": (HEAD_WIDTH,),
        "self_attn.k_norm": (HEAD_WIDTH,),
        "self_attn.q_proj": (shape.heads * HEAD_WIDTH, width),
        "self_attn.k_proj": (KV_HEADS * HEAD_WIDTH, width),
        "self_attn.v_proj": (KV_HEADS * HEAD_WIDTH, width),
        "self_attn.o_proj": (width, shape.heads * HEAD_WIDTH),
        "mlp.gate": (shape.experts, width),
    }
    for expert in range(shape.experts):
        for name, size in (
            ("gate", (inner, width)),
            ("up", (inner, width)),
            ("down", (width, inner)),
        ):
            shapes[f"mlp.experts.{expert}.{name}_proj"] = size
    return shapes


def product_flops(shape: Shape, tokens: int, length: int) -> float:
    """Of the layers: linear maps and causal attention."""
    attention = 2 * shape.width * HEAD_WIDTH * (shape.heads + KV_HEADS)
    experts = shape.width * (3 * shape.top_k * shape.expert_width + shape.experts)
    return 2 * tokens * shape.layers * (attention + experts + length * shape.heads * HEAD_WIDTH)


def write_text(path: Path, rows: int, length: int, seed: int = 0) -> Path:
    """Each character is one token."""
    generator = random.Random(seed)
    texts = ("".join(generator.choices(string.printable[:94], k=length)) for _ in range(rows))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_model(shape: Shape, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    from tests.zoo import byte_tokenizer

    torch.manual_seed(0)
    noise, generator = torch.randn(1 << 24), random.Random(0)

    def tensors(name: str, size: tuple[int, ...]) -> dict[str, torch.Tensor]:
        if len(size) == 1:
            return {f"{name}.weight": torch.ones(size, dtype=torch.bfloat16)}
        # Drawing billions of numbers would take longer than the benchmark.
        count, start = size[0] * size[1], generator.randrange(1 << 20)
        values = (
            noise[start:].repeat(count // (15 << 20) + 1) if count > 15 << 20 else noise[start:]
        )
        # Large embeddings keep tokens apart, so that routing stays spread out.
        scale = 8 if "embed" in name else size[1] ** -0.5
        if shape.fp8 and name.endswith("_proj"):
            scales = torch.full((size[0] // 128, size[1] // 128), scale)
            weight = values[:count].view(size).to(torch.float8_e4m3fn)
            return {f"{name}.weight": weight, f"{name}.weight_scale_inv": scales}
        return {f"{name}.weight": (values[:count].view(size) * scale).bfloat16()}

    table = (shape.vocabulary, shape.width)
    shards = [{"model.embed_tokens": table, "lm_head": table, "model.norm": (shape.width,)}]
    for layer in range(shape.layers):
        shards.append(
            {f"model.layers.{layer}.{n}": size for n, size in layer_shapes(shape).items()}
        )
    folder.mkdir(parents=True)
    weight_map = {}
    for number, sizes in enumerate(shards):
        content = {n: t for name, size in sizes.items() for n, t in tensors(name, size).items()}
        save_file(content, folder / f"model-{number}.safetensors", metadata={"format": "pt"})
        weight_map |= dict.fromkeys(content, f"model-{number}.safetensors")
        del content
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "hidden_size": shape.width,
        "num_experts": shape.experts,
        "moe_intermediate_size": shape.expert_width,
        "num_experts_per_tok": shape.top_k,
        "norm_topk_prob": True,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_WIDTH,
        "vocab_size": shape.vocabulary,
    }
    if shape.fp8:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    byte_tokenizer().save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    shape = SHAPES[args.name]
    write_model(Shape(**vars(shape) | {"layers": args.layers or shape.layers}), args.out)


if __name__ == "__main__":
    main()
