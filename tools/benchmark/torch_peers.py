"""MAML with higher, TorchOpt, `torch.func` and `torch.compile`, and ProtoNet in plain PyTorch."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tools.benchmark.peer import Peer
from tools.benchmark.workloads import OUTER_RATE, Batch, Weights, Workload

Tensors = tuple[Tensor, ...]
Params = dict[str, Tensor]
Backward = Callable[[Tensors], None]  # Leaves a batch's mean meta-gradient in `.grad`.

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Network(nn.Module):
    """The workload's MLP, Conv4 or ResNet-12, holding the given weights."""

    def __init__(self, workload: Workload, weights: Weights, layout: torch.memory_format):
        super().__init__()
        self.pool, self.model, self.layout = workload.pool, workload.model, layout
        self.transductive = workload.transductive
        for name, array in weights.items():
            tensor = torch.tensor(array).permute(torch_axes(array.ndim)).contiguous()
            if tensor.ndim == 4:
                tensor = tensor.contiguous(memory_format=layout)
            self.register_parameter(name, nn.Parameter(tensor))

    def forward(self, x: Tensor, support: Tensor | None = None) -> Tensor:
        """If `x` are queries, pass their support set."""
        if support is None or self.transductive:
            return self.outputs(x, None)
        both = torch.cat([support, x]).to(memory_format=self.layout)
        return self.outputs(both, len(support))[len(support) :]

    def normed_conv(self, name: str, x: Tensor, rows: int | None) -> Tensor:
        kernel, scale, bias = (getattr(self, f"{name}/{k}") for k in ("kernel", "scale", "bias"))
        stride = 2 if self.pool == "stride" else 1
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        if rows is None:
            return functional.batch_norm(x, None, None, scale, bias, training=True)
        variance, mean = torch.var_mean(x[:rows], (0, 2, 3), correction=0, keepdim=True)
        return (x - mean) * (scale[:, None, None] * (variance + 1e-5).rsqrt()) + bias[:, None, None]

    def outputs(self, x: Tensor, rows: int | None) -> Tensor:
        get = functools.partial(getattr, self)
        if self.pool is None:
            for i in range(2):
                x = functional.linear(x, get(f"dense_{i}/kernel"), get(f"dense_{i}/bias")).relu()
        elif self.model == "resnet12":
            for i in range(4):
                shortcut = self.normed_conv(f"block_{i}/shortcut", x, rows)
                for j in range(2):
                    x = functional.leaky_relu(self.normed_conv(f"block_{i}/conv_{j}", x, rows), 0.1)
                x = self.normed_conv(f"block_{i}/conv_2", x, rows) + shortcut
                x = functional.leaky_relu(functional.max_pool2d(x, 2), 0.1)
            x = x.mean((2, 3))
        else:
            for i in range(4):
                x = self.normed_conv(f"block_{i}", x, rows)
                x = (functional.max_pool2d(x, 2) if self.pool == "max" else x).relu()
            x = x.permute(0, 2, 3, 1).flatten(1) if self.pool == "max" else x.mean((2, 3))
        if not hasattr(self, "head/bias"):
            return x
        return functional.linear(x, get("head/kernel"), get("head/bias"))


def torch_axes(rank: int) -> tuple[int, ...]:
    """The permutation from flax's kernel layout to PyTorch's."""
    return {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}[rank]


def loss(outputs: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return functional.mse_loss(outputs, y)
    return functional.cross_entropy(outputs, y)


def with_higher(network: Network, workload: Workload) -> Backward:
    import higher

    inner = torch.optim.SGD(network.parameters(), lr=workload.inner_rate)

    def backward(batch: Tensors) -> None:
        for support_x, support_y, query_x, query_y in zip(*batch, strict=True):
            with higher.innerloop_ctx(network, inner, copy_initial_weights=False) as (copy, sgd):
                for _ in range(workload.inner_steps):
                    sgd.step(loss(copy(support_x), support_y))
                (loss(copy(query_x, support_x), query_y) / workload.tasks).backward()

    return backward


def with_torchopt(network: Network, workload: Workload) -> Backward:
    import torchopt

    inner = torchopt.MetaSGD(network, lr=workload.inner_rate)

    def backward(batch: Tensors) -> None:
        start = torchopt.extract_state_dict(network, by="reference")
        for support_x, support_y, query_x, query_y in zip(*batch, strict=True):
            for _ in range(workload.inner_steps):
                inner.step(loss(network(support_x), support_y))
            (loss(network(query_x, support_x), query_y) / workload.tasks).backward()
            torchopt.recover_state_dict(network, start)

    return backward


def with_func(network: Network, workload: Workload, *, vmap: bool, compiled: bool) -> Backward:
    def loss_at(params: Params, x: Tensor, y: Tensor, support: Tensor | None = None) -> Tensor:
        return loss(torch.func.functional_call(network, params, (x, support)), y)

    def task_loss(params: Params, *task: Tensor) -> Tensor:
        for _ in range(workload.inner_steps):
            gradient = torch.func.grad(loss_at)(params, *task[:2])
            params = {k: params[k] - workload.inner_rate * gradient[k] for k in params}
        return loss_at(params, *task[2:], task[0]) / workload.tasks

    def batch_loss(params: Params, *batch: Tensor) -> Tensor:
        return torch.func.vmap(functools.partial(task_loss, params))(*batch).sum()

    gradient = torch.func.grad(batch_loss if vmap else task_loss)
    if compiled:
        gradient = torch.compile(gradient, fullgraph=True)

    def backward(batch: Tensors) -> None:
        params = {name: p.detach() for name, p in network.named_parameters()}
        for part in [batch] if vmap else zip(*batch, strict=True):
            grads = gradient(params, *part)
            for name, p in network.named_parameters():
                p.grad = grads[name] if p.grad is None else p.grad.add_(grads[name])

    return backward


def protonet(network: Network, workload: Workload, *, compiled: bool) -> Backward:
    def task_loss(support_x: Tensor, _: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        x = torch.cat([support_x, query_x]).to(memory_format=network.layout)
        support, queries = network(x).split([len(support_x), len(query_x)])
        prototypes = support.view(workload.ways, workload.shots, -1).mean(1)
        logits = 2 * queries @ prototypes.T - prototypes.square().sum(1)
        return loss(logits, query_y) / workload.tasks

    forward = torch.compile(task_loss, fullgraph=True) if compiled else task_loss

    def backward(batch: Tensors) -> None:
        for task in zip(*batch, strict=True):
            forward(*task).backward()

    return backward


METHODS: dict[str, Callable[[Network, Workload], Backward]] = {
    "higher": with_higher,
    "TorchOpt": with_torchopt,
    "torch.func": functools.partial(with_func, vmap=True, compiled=False),
    "torch.compile": functools.partial(with_func, vmap=False, compiled=True),
    "torch.compile(vmap)": functools.partial(with_func, vmap=True, compiled=True),
}


def build(method: str, workload: Workload, weights: Weights, *, channels_last: bool) -> Peer:
    torch.backends.cudnn.allow_tf32 = False  # Every contender computes in float32.
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = Network(workload, weights, layout).to(DEVICE)
    if workload.learner == "protonet":
        backward = protonet(network, workload, compiled=method == "torch.compile")
    else:
        backward = METHODS[method](network, workload)
    optimizer = torch.optim.Adam(network.parameters(), lr=OUTER_RATE, fused=True)

    def load(batch: Batch) -> Tensors:
        tensors = [torch.tensor(array, device=DEVICE) for array in batch]
        tensors = [t.permute(0, 1, 4, 2, 3) if t.ndim == 5 else t for t in tensors]
        return tuple(t if channels_last else t.contiguous() for t in tensors)

    def gradient(batch: Tensors) -> Weights:
        optimizer.zero_grad()
        backward(batch)
        return {
            name: p.grad.cpu().numpy().transpose(np.argsort(torch_axes(p.ndim))).copy()
            for name, p in network.named_parameters()
        }

    def step(batch: Tensors) -> None:
        optimizer.zero_grad()
        backward(batch)
        optimizer.step()

    return Peer(load, gradient, step, wait=lambda: next(network.parameters()).sum().item())
