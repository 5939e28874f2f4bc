"""Counts what a program does, with its loops multiplied out."""

import collections
import functools
import math
import re
from collections import Counter
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%[\w.\-]+ = .*? ([a-z][a-z\-]*)\((.*)")
_COLLECTIVE = r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?"
_KERNELS = ("fusion", "custom-call", "copy", "dot", "convolution")


def arithmetic(lowered: jax.stages.Lowered, function: str) -> Counter[str]:
    """The `flops` of products and convolutions in one call, and its `grouped_convolutions`.

    A loop of unknown length counts once, and a conditional as its dearest branch.
    """
    module: Any = lowered.compiler_ir()
    functions = {op.sym_name.value: op for op in module.body if _is(op, "func.func")}

    @functools.cache
    def of_function(name: str) -> Counter[str]:
        return of_region(functions[name].body)

    def of_region(region: ir.Region) -> Counter[str]:
        return sum((of_operation(op) for block in region for op in block), Counter())

    def of_operation(op: Any) -> Counter[str]:
        if _is(op, "func.call"):
            return of_function(op.callee.value)
        if _is(op, "stablehlo.dot_general"):
            axes = stablehlo.DotDimensionNumbers(op.dot_dimension_numbers)
            terms = math.prod(op.lhs.type.shape[i] for i in axes.lhs_contracting_dimensions)
            return Counter(flops=2 * terms * math.prod(op.result.type.shape))
        if _is(op, "stablehlo.convolution"):
            return _of_convolution(op)
        inner = max(map(of_region, op.regions), key=lambda c: c["flops"], default=Counter())
        return _times(inner, _trips(op)) if _is(op, "stablehlo.while") else inner

    return of_function(function)


def launches(compiled: jax.stages.Compiled) -> Counter[str]:
    """The kernel `launches` and `collectives` of a program, counted as `arithmetic` counts."""
    computations: dict[str, list] = collections.defaultdict(list)
    for line in (compiled.as_text() or "").splitlines():
        if header := _HEADER.match(line):
            name = "ENTRY" if header[1] else header[2]
        elif instruction := _INSTRUCTION.match(line):
            computations[name].append(instruction.groups())

    def of_computation(name: str) -> Counter[str]:
        return sum((of_instruction(*each) for each in computations[name]), Counter())

    def of_instruction(kind: str, text: str) -> Counter[str]:
        if kind in _KERNELS:
            return Counter(launches=1)
        if re.fullmatch(_COLLECTIVE, kind):
            return Counter(launches=1, collectives=1)
        if kind not in ("while", "call", "conditional", "async-start"):
            return Counter()
        called = [n for n in re.findall(r"%([\w.\-]+)", text) if n in computations]
        inner = max(map(of_computation, called), key=Counter.total, default=Counter())
        trips = re.search(r'known_trip_count":\{"n":"(\d+)"', text)
        return _times(inner, int(trips[1]) if trips else 1)

    return of_computation("ENTRY")


def _of_convolution(op: Any) -> Counter[str]:
    axis = stablehlo.ConvDimensionNumbers(op.dimension_numbers).kernel_output_feature_dimension
    terms = math.prod(op.rhs.type.shape) // op.rhs.type.shape[axis]
    # A dilated input is mostly zeros, which are not multiplied.
    flops = 2 * terms * math.prod(op.result.type.shape) // math.prod(op.lhs_dilation or ())
    groups = op.feature_group_count.value * op.batch_group_count.value
    return Counter(flops=flops, grouped_convolutions=int(groups > 1))


def _trips(loop: Any) -> int:
    """A scan counts up from zero to a constant."""
    *_, result = loop.cond.blocks[0]
    test = result.operands[0].owner
    if _is(test, "stablehlo.compare") and _is(end := test.operands[1].owner, "stablehlo.constant"):
        value = end.attributes["value"]
        return value[0] if isinstance(value, ir.DenseIntElementsAttr) else 1
    return 1


def _is(op: Any, name: str) -> bool:
    return not isinstance(op, ir.Block) and op.operation.name == name


def _times(counts: Counter[str], factor: int) -> Counter[str]:
    return Counter({name: count * factor for name, count in counts.items()})
