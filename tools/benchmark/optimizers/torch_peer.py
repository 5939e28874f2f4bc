"""PyTorch with the inner step eager or compiled, for one unroll at a time or all at once."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tools.benchmark.optimizers import textbook
from tools.benchmark.peer import Peer
from tools.benchmark.workloads import OUTER_RATE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def cell(layer, x, h, c):
    kernel, width = layer["kernel"], x.shape[-1]
    gates = torch.addmm(torch.addmm(layer["bias"], x, kernel[:width]), h, kernel[width:])
    i, f, g, o = gates.chunk(4, -1)
    c = torch.sigmoid(f + 1) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def load(tree):
    return tree_map(lambda x: torch.tensor(x, device=DEVICE), tree)


def build(workload, weights, compiled, vectorised):
    update = functools.partial(textbook.UPDATES[workload.network], torch, cell)
    slope = torch.func.grad_and_value(functools.partial(textbook.loss, torch))
    is_pes, count = workload.unrolls > 1, workload.tasks if vectorised else 1

    def inner(weights, live, t, x, y):
        params, state = update(weights, *live, t)
        gradient, loss = slope({name: p.detach() for name, p in params.items()}, x, y)
        if not is_pes:  # The loss's derivative is known, so autograd need not find it again.
            loss = loss + sum((gradient[k] * (p - p.detach())).sum() for k, p in params.items())
        return loss, (state, gradient, params)

    one = inner
    if is_pes and vectorised:
        inner = torch.func.vmap(inner, (0, 0, None, None, None))
    if vectorised:
        inner = torch.func.vmap(inner, (0 if is_pes else None, 0, None, 0, 0))
    inner = torch.compile(inner, dynamic=False, fullgraph=True) if compiled else inner
    times = load(list(map(float, range(textbook.WINDOW))))

    def window(step, weights, live, x, y):
        total = 0
        for i, t in enumerate(times):
            loss, live = step(weights, live, t, x[..., i, :, :], y[..., i, :, :])
            total = total + loss
        return total / len(times), tree_map(torch.detach, live)

    def fresh():
        params = textbook.first_params()
        return load((textbook.blank_state(workload.network), params, params))

    weights = tree_map(torch.nn.Parameter, load(weights))
    optimizer = torch.optim.Adam(tree_leaves(weights), OUTER_RATE)
    lives = [fresh() for _ in range(workload.tasks * workload.unrolls)]
    if vectorised:
        shape = (count, 2) if is_pes else (count,)
        lives = [tree_map(lambda *x: torch.stack(x).reshape(*shape, *x[0].shape), *lives)]
    totals = tree_map(lambda w: w.new_zeros(workload.tasks, *w.shape), weights)

    def backprop(x, y):
        for i, live in enumerate(lives):
            batch = (x, y) if vectorised else (x[i], y[i])
            loss, lives[i] = window(inner, weights, live, *batch)
            (loss.sum() / workload.tasks).backward()

    @torch.no_grad()
    def pes(x, y):
        noise = tree_map(lambda total: textbook.SIGMA * torch.randn_like(total), totals)
        both = tree_map(lambda w, e: torch.stack([w + e, w - e], 1), weights, noise)
        losses = []
        for i, live in enumerate(lives):
            own = both if vectorised else tree_map(lambda w: w[divmod(i, 2)], both)  # noqa: B023
            batch = (x, y) if vectorised else (x[i // 2], y[i // 2])
            loss, lives[i] = window(inner, own, live, *batch)
            losses.append(loss)
        plus, minus = torch.stack(losses).reshape(-1, 2).T
        factors = (plus - minus) / (2 * textbook.SIGMA**2 * workload.tasks)
        for w, total, e in zip(*map(tree_leaves, (weights, totals, noise)), strict=True):
            w.grad = torch.tensordot(factors, total.add_(e), 1)

    def step(batch):
        optimizer.zero_grad()
        (pes if is_pes else backprop)(*batch)
        optimizer.step()

    def first_window(batch):
        last = window(one, weights, fresh(), *(x[0] for x in batch))[1][2]
        return {k: last[k].cpu().numpy() - x for k, x in textbook.first_params().items()}

    return Peer(load, first_window, step, lambda: tree_leaves(weights)[0].sum().item())
