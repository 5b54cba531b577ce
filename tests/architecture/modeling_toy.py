"""A model that transformers does not have: a router, a list of experts and a shared one."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class ToyConfig(PreTrainedConfig):
    model_type = "toy_moe"

    def __init__(self, num_experts=16, num_experts_per_tok=3, **options):
        self.num_experts, self.num_experts_per_tok = num_experts, num_experts_per_tok
        self.vocab_size, self.hidden_size, self.num_hidden_layers = 300, 32, 2
        super().__init__(**options)


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 24), nn.Linear(24, width)

    def forward(self, hidden):
        return self.down(self.up(hidden).relu())


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.top_k = config.num_experts_per_tok
        self.router = nn.Linear(config.hidden_size, config.num_experts)
        self.experts = nn.ModuleList(Mlp(config.hidden_size) for _ in range(config.num_experts))
        self.shared = Mlp(config.hidden_size)

    def gates(self, rows):
        scores = self.router(rows).sigmoid()
        best, ids = scores.topk(self.top_k)
        return torch.zeros_like(scores).scatter(1, ids, 2.5 * best / best.sum(1, keepdim=True))

    def forward(self, hidden):
        rows = hidden.flatten(0, 1)
        gates, output = self.gates(rows), self.shared(rows)
        for gate, expert in zip(gates.T, self.experts, strict=True):
            output[gate > 0] += gate[gate > 0, None] * expert(rows[gate > 0])
        return output.view_as(hidden)


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm, self.moe = nn.LayerNorm(config.hidden_size), Mixture(config)

    def forward(self, hidden):
        steps = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)
        hidden = hidden + hidden.cumsum(1) / steps[:, None]
        return (hidden + self.moe(self.norm(hidden)),)


class Backbone(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            (hidden,) = layer(hidden)
        return (hidden,)


class ToyForCausalLM(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = Backbone(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, **_):
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids)[0]) / 2)
