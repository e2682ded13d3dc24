"""The calls for sums, pools, upsampling, dropout and squeeze-and-excite.

Each function leaves a link's output in `sources`, and returns its backward pass. Where it can, it
only notes what the next kernel is to do, in a `Source` or a `Gathered`.
"""

import dataclasses
from typing import Any

from keras_fused.ir.nodes import Activation, Dropout, Pool, Upsample, Value
from keras_fused.ir.settings import LINEAR
from keras_fused.planner.backflows import AnyGradient, Backflow, Unwound
from keras_fused.planner.biased import through_output
from keras_fused.planner.gathered import Gathered
from keras_fused.planner.gradient import subsample
from keras_fused.planner.links import Link, Unwind
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, Sources, cells, vector_for


def add(sources: Sources, link: Link) -> Unwind:
    """One operand may be anything, and the other must be a slice."""
    program, last = sources.program, link.nodes[-1]
    function = last.function if isinstance(last, Activation) else LINEAR
    first, second = sorted(link.inputs, key=lambda x: sources[x].is_slice)
    other = sources.slice(second)
    output = sources[first].write_sum(program, other, function)
    sources[last.output] = Source(output)

    def unwind(gradient: AnyGradient) -> Unwound:
        if function == LINEAR:
            grad = Gathered.of(gradient).as_slice()
        else:
            grad = Source(through_output(gradient, output, function)[0])
        return Unwound([Backflow.of(Gathered.reading(program, grad).simplified())] * 2, {})

    return unwind


def pool(sources: Sources, link: Link) -> Unwind:
    (node,), program, view = link.nodes, sources.program, sources.view(link.inputs[0])
    assert isinstance(node, Pool)
    like, sizes, outline = view.like, cells(node.window.size), view.outline(program)
    out = like.like(node.window.output_shape(like.shape, like.shape[-1]))
    taps = None if node.average else out.like(dtype="uint8")
    operands = view.operands(program) | sizes | {"mean": node.average, "largest": not node.average}

    def call(out: Value, taps: Value | None) -> None:
        results = {"out": out} | ({"taps": taps} if taps else {})
        program.call("Pool", results, **operands, want_taps=bool(taps))

    call(out, None if program.target.lean else taps)
    sources[node.output] = Source(out)

    def unwind(gradient: AnyGradient) -> Unwound:
        if taps and program.target.lean:
            call(out.like(), taps)
        second = Gathered.of(gradient).as_slice().named("grad2") | sizes | {"taps": taps}
        return Unwound([Backflow.of(Gathered(program, like, second=second, outline=outline))], {})

    return unwind


def pick(sources: Sources, link: Link) -> Unwind:
    (node,), program, x = link.nodes, sources.program, sources.tensor(link.inputs[0])
    assert isinstance(node, Pool)
    outline, strides = x.outline(program), node.window.strides
    sources[node.output] = Source(subsample(program, x.x, strides))

    def unwind(gradient: AnyGradient) -> Unwound:
        second = Gathered.of(gradient).as_slice().named("grad2") | cells(strides) | {"firsts": True}
        return Unwound([Backflow.of(Gathered(program, x.like, second=second, outline=outline))], {})

    return unwind


def upsample(sources: Sources, link: Link) -> Unwind:
    (node,), program, view = link.nodes, sources.program, sources.view(link.inputs[0])
    assert isinstance(node, Upsample)
    sources[node.output] = dataclasses.replace(view, sizes=node.sizes)

    def unwind(gradient: AnyGradient) -> Unwound:
        operands = Gathered.of(gradient).as_slice().operands(program) | cells(node.sizes)
        grad = program.call("Pool", {"out": view.like.like()}, **operands)["out"]
        return Unwound([Backflow.through(program, grad)], {})

    return unwind


def dropout(sources: Sources, link: Link) -> Unwind:
    (node,), program, source = link.nodes, sources.program, sources[link.inputs[0]]
    assert isinstance(node, Dropout)
    if source.sizes or "keep" in source.weighting:
        source = sources.tensor(node.input)
    per_sample = set(node.noise_shape[1:-1]) == {1}
    keep = (_samples(source) if per_sample else source.like).like(dtype="uint8")
    program.call("keep_mask", keep, seed=node.seed, like=source.x, node=node, per_sample=per_sample)
    weighting = {"keep": keep, "boost": 1 / (1 - node.rate)}
    sources[node.output] = dataclasses.replace(source, weighting=source.weighting | weighting)
    return lambda gradient: Unwound([Backflow.of(Gathered.of(gradient).weighted(**weighting))], {})


def _samples(source: Source) -> Value:
    """Returns a new value with a number for each channel of each sample."""
    like = source.like
    return Value((like.shape[0], like.shape[-1]), like.wide)


def _squeeze(program: Program, view: Source) -> Value:
    return program.call("Squeeze", _samples(view), **view.operands(program))


def mean(sources: Sources, link: Link) -> Unwind:
    (output,), program, view = link.outputs, sources.program, sources.view(link.inputs[0])
    like, outline, means = view.like, view.outline(program), _squeeze(program, view)
    shape = (None, *[1] * (len(output.shape) - 2), like.shape[-1])
    sources[output] = Source(program.reshape(program.cast(means, like.dtype), shape))

    def unwind(gradient: AnyGradient) -> Unwound:
        shift = program.cast(program.reshape(gradient.gated(), (None, shape[-1])), like.wide)
        spread = Gathered(program, like, weighting={"shift": shift}, outline=outline)
        return Unwound([Backflow.of(spread)], {})

    return unwind


def excite(sources: Sources, link: Link) -> Unwind:
    """The backend computes the gate from the means, which are small."""
    program, view = sources.program, sources.view(link.inputs[0])
    weights = {f"w{i}": w for i, w in enumerate(w for node in link.nodes for w in node.weights)}
    means = _squeeze(program, view)
    small: dict[str, Any] = {"x": means, "nodes": link.nodes, **weights}
    gate = program.call("excite", means.like(), **small)
    sources[link.outputs[0]] = dataclasses.replace(view, weighting={"factor": gate})

    def unwind(gradient: AnyGradient) -> Unwound:
        grad, sums = Gathered.of(gradient).as_slice(), means.like((5, *means.shape))
        rebuilt = view.like.like() if link.outputs[0] in sources.dropped else None
        results = {"out": sums} | ({"excited": rebuilt} if rebuilt else {})
        operands = view.operands(program) | grad.named("grad")
        program.call("ExciteSums", results, **operands, factor=rebuilt and gate)
        found = {"x": means.like()} | {name: w.like() for name, w in weights.items()}
        program.call("excite_grad", found, sums=sums, **small)
        weighting = {"factor": gate, "shift": found["x"]}
        gathered = Gathered.reading(program, grad).weighted(**weighting)
        if view.table:
            own = {"grad_gamma": vector_for(means), "grad_beta": vector_for(means)}
            program.call("excited_sums", own, sums=sums, table=view.table, **weighting)
            gathered = dataclasses.replace(gathered, sums=(own["grad_gamma"], own["grad_beta"]))
        gradients = {w: found[name] for name, w in weights.items()}
        return Unwound([Backflow.of(gathered)], gradients, rebuilt)

    return unwind
