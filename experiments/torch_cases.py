"""The PyTorch cases of `speed.py`, including an optimized port of jaximpute's ST-Impute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import entmax
import torch
import workload
from torch import Tensor, nn
from torch.nn import functional
from workload import DEPTH, DROPOUT_RATE, HEAD_COUNT, HIDDEN_WIDTH, WIDTH, Runner

from jaximpute.autotuning.synthetic_data import (
    REPEAT_COUNT,
    STEP_COUNT,
    VARIABLE_COUNT,
    generate_series,
)

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
HEAD_DIM = WIDTH // HEAD_COUNT
torch.set_float32_matmul_precision("high")


class EncoderLayer(nn.Module):
    """A post-norm transformer layer with sparsemax attention and a masked diagonal."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv_projection = nn.Linear(WIDTH, 3 * WIDTH)
        self.output_projection = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.Linear(WIDTH, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, WIDTH)
        )
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.feed_forward_norm = nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(DROPOUT_RATE)
        self.register_buffer("diagonal_bias", -1e4 * torch.eye(STEP_COUNT))

    def forward(self, x: Tensor) -> Tensor:
        projected = self.qkv_projection(x).view(-1, STEP_COUNT, 3, HEAD_COUNT, HEAD_DIM)
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        scores = (query @ key.mT).float() * HEAD_DIM**-0.5 + self.diagonal_bias
        weights = entmax.sparsemax(scores, dim=-1).to(value.dtype)
        attended = (weights @ value).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.dropout(self.output_projection(attended)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class STImpute(nn.Module):
    """ST-Impute's encoder, with its imputation head and its classification head."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Linear(2 * VARIABLE_COUNT, WIDTH)
        self.imputation_head = nn.Linear(WIDTH, VARIABLE_COUNT)
        self.layers = nn.Sequential(*(EncoderLayer() for _ in range(DEPTH)))
        self.label_head = nn.Linear(STEP_COUNT * VARIABLE_COUNT, 2)
        angles = torch.arange(STEP_COUNT)[:, None] * 1e-4 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, values: Tensor, input_mask: Tensor) -> Tensor:
        features = torch.cat([values * input_mask, input_mask.float()], -1)
        x = self.embedding(features).relu() + self.positions
        return self.imputation_head(self.layers(x)).float()


def capture_cuda_graph(function: Callable[[], Any]) -> Callable[[], None]:
    """Warm up `function` on a side stream, capture it, and return the graph's replay method."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def make_repeated_runner(function: Callable[[], Any], use_cuda_graph: bool = False) -> Runner:
    """Return a runner for `function`, which on a GPU calls it repeatedly before synchronizing."""
    # A graph reads the tensors that `function` closes over, so `function` must stay referenced.
    replay = capture_cuda_graph(function) if use_cuda_graph and HAS_GPU else None
    repeat_count = REPEAT_COUNT if HAS_GPU else 1

    def run() -> int:
        call = replay or function
        for _ in range(repeat_count):
            call()
        if HAS_GPU:
            torch.cuda.synchronize()
        return repeat_count

    return run


def build_sparsemax(name: str, row_count: int, width: int, scale: float) -> Runner:
    """Build a runner for the sparsemax of `name`: "adasplash", "entmax" or "entmax compiled"."""
    scores = torch.from_numpy(workload.draw_scores(row_count, width, scale)).to(DEVICE)
    if name == "adasplash":
        from adasplash import triton_entmax

        return make_repeated_runner(lambda: triton_entmax(scores, alpha=2.0))
    project = torch.compile(entmax.sparsemax) if name == "entmax compiled" else entmax.sparsemax
    return make_repeated_runner(lambda: project(scores, dim=-1))


def build_entmax(row_count: int, width: int, scale: float) -> Runner:
    """Build a runner for the entmax package's exact algorithm at alpha 1.5, compiled."""
    scores = torch.from_numpy(workload.draw_scores(row_count, width, scale)).to(DEVICE)
    project = torch.compile(entmax.entmax15)
    return make_repeated_runner(lambda: project(scores, dim=-1))


def build_long_attention(length: int, alpha: float, is_causal: bool) -> Runner:
    """Build a forward and backward runner in bfloat16 for AdaSplash, in version 2 if it applies."""
    from adasplash import adasplash

    inputs = torch.from_numpy(workload.draw_attention_inputs(length)).to(DEVICE, torch.bfloat16)
    *operands, cotangent = (tensor.transpose(1, 2).contiguous() for tensor in inputs)
    operands = [operand.requires_grad_() for operand in operands]

    def run_both_passes() -> None:
        output = adasplash(*operands, alpha=alpha, is_causal=is_causal)
        torch.autograd.grad(output, operands, cotangent)

    return make_repeated_runner(run_both_passes)


def generate_tensors(series_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the zero-filled values, the observation mask and the labels, on the device."""
    values, labels = (torch.from_numpy(array).to(DEVICE) for array in generate_series(series_count))
    return values.nan_to_num(), ~values.isnan(), labels


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def build_training_step(batch_size: int, is_compiled: bool) -> Runner:
    """Build a runner for the training step.

    On a GPU, `is_compiled` also selects bfloat16 and captures the step in one CUDA graph.
    """
    all_values, all_observed, all_labels = generate_tensors(4096)
    model = STImpute().to(DEVICE)
    is_compiled_on_gpu = is_compiled and HAS_GPU
    optimizer = torch.optim.Adam(
        model.parameters(), 2e-4, fused=True, capturable=is_compiled_on_gpu
    )

    def compute_loss(indices: Tensor) -> Tensor:
        values = all_values[indices]
        observed = all_observed[indices]
        target_mask = observed & (torch.rand_like(values) < 0.5)
        input_mask = observed & ~target_mask
        with torch.autocast(
            DEVICE, torch.bfloat16, enabled=is_compiled_on_gpu, cache_enabled=False
        ):
            fills = model(values, input_mask)
        errors = (fills - values).abs()
        logits = model.label_head(torch.where(input_mask, values, fills).flatten(1))
        imputation_loss = compute_masked_mean(errors, target_mask)
        reconstruction_loss = compute_masked_mean(errors, input_mask)
        label_loss = functional.cross_entropy(logits, all_labels[indices])
        return imputation_loss + reconstruction_loss + label_loss

    loss_fn = torch.compile(compute_loss) if is_compiled else compute_loss

    def run_step() -> None:
        optimizer.zero_grad(set_to_none=True)
        loss_fn(torch.randint(len(all_values), (batch_size,), device=DEVICE)).backward()
        optimizer.step()

    return make_repeated_runner(run_step, use_cuda_graph=is_compiled)


def build_device_imputation(batch_size: int) -> Runner:
    """Build a runner for the compiled forward pass on data that is on the device."""
    values, observed, _ = generate_tensors(batch_size)
    model = torch.compile(STImpute().to(DEVICE).eval())
    chunk_size = batch_size if HAS_GPU else workload.CPU_CHUNK_SIZE

    def run_forward_pass() -> None:
        with (
            torch.no_grad(),
            torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU, cache_enabled=False),
        ):
            for chunk in zip(values.split(chunk_size), observed.split(chunk_size), strict=True):
                model(*chunk)

    return make_repeated_runner(run_forward_pass, use_cuda_graph=True)
