"""Runs all of a rank's experts as one grouped product. Megatron's own needs Transformer Engine or grouped_gemm."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from finetune_worker.models.grouped_products import grouped_linear
from finetune_worker.models.selective import product
from finetune_worker.strategies.megatron.activation import GatedActivation


class GroupedLinear(torch.nn.Module):
    """One projection of several experts, whose weights are stacked as transformers stacks them."""

    def __init__(self, config: TransformerConfig, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.config = config
        empty = torch.empty(experts, outputs, inputs, dtype=config.params_dtype, device=torch.cuda.current_device())
        self.weight = torch.nn.Parameter(empty)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(rows, self.weight, ends)


class GroupedExperts(torch.nn.Module):
    """The `experts` of Megatron's MoELayer."""

    def __init__(self, experts: int, config: TransformerConfig, **_options: Any) -> None:
        super().__init__()
        self._activation = GatedActivation(config)
        self.linear_fc1 = GroupedLinear(config, experts, config.hidden_size, 2 * config.moe_ffn_hidden_size)
        self.linear_fc2 = GroupedLinear(config, experts, config.moe_ffn_hidden_size, config.hidden_size)

    def forward(self, rows: Tensor, rows_per_expert: Tensor, routing_weights: Tensor) -> tuple[Tensor, None]:
        ends = rows_per_expert.cumsum(0, dtype=torch.int32)
        activated = self._activation(product(self.linear_fc1, rows, ends))
        # The routing weights apply here, where the rows are narrowest.
        return product(self.linear_fc2, activated * routing_weights[:, None], ends), None
