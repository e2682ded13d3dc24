"""The calls for sums, pools, upsampling, dropout, scales and squeeze-and-excite.

Each function leaves a link's output in `sources`, and returns its backward pass. Where it can, it
only notes what the next kernel is to do, in a `Source` or a `Gathered`.
"""

import dataclasses
from typing import Any

from keras_fused.ir.nodes import Activation, Dropout, Pool, Rescale, Upsample, Value
from keras_fused.ir.settings import LINEAR
from keras_fused.planner.backflows import AnyGradient, Backflow, Unwound
from keras_fused.planner.biased import through_output
from keras_fused.planner.gathered import Gathered
from keras_fused.planner.gradient import subsample
from keras_fused.planner.links import Link, Unwind
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, Sources, bias_table, cells, vector_for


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


def overlapping_pool(sources: Sources, link: Link) -> Unwind:
    """The kernel picks before it activates, so it takes only an activation that never falls."""
    (node,), program, view = link.nodes, sources.program, sources.view(link.inputs[0])
    assert isinstance(node, Pool)
    if view.columns or not view.function.rises:
        view = sources.tensor(node.input)
    like, window, outline = view.like, node.window.attributes(), view.outline(program)
    out = like.like(node.window.output_shape(like.shape, like.shape[-1]))
    identity, taps = bias_table(program, like), out.like(dtype="uint8")
    operands = {"x": view.x, "norm": view.table or identity, **view.function.rectifier_attributes()}

    def call(out: Value, taps: Value) -> None:
        results = {"out": out, "taps": taps}
        program.call("NormalizePool", results, **operands, **window, want_taps=True)

    call(out, taps.like() if program.target.lean else taps)
    sources[node.output] = Source(out)

    def unwind(gradient: AnyGradient) -> Unwound:
        if program.target.lean:
            call(out.like(), taps)
        picked = {"gated": gradient.gated(), "taps": taps, "x": outline, "norm": identity}
        grad = program.call("NormalizePoolGrad", like.like(), **picked, **window)
        return Unwound([Backflow.through(program, grad)], {})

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
    weighting = {"keep": program.keep_mask(node, source.x, per_sample), "boost": node.boost}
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
    program, view, weights = sources.program, sources.view(link.inputs[0]), _weights(link)
    means = _squeeze(program, view)
    small: dict[str, Any] = {"x": means, "nodes": link.nodes, **weights}
    gate = program.call("excite", means.like(), **small)
    sources[link.outputs[0]] = dataclasses.replace(view, weighting={"factor": gate})

    def unwind(gradient: AnyGradient) -> Unwound:
        grad = Gathered.of(gradient).as_slice()
        rebuilds = link.outputs[0] in sources.dropped
        taken = _excite_sums(program, view, grad, gate if rebuilds else None)
        found = {"x": means.like()} | {name: w.like() for name, w in weights.items()}
        program.call("excite_grad", found, sums=taken["out"], **small)
        backflow = _through_gate(program, view, grad, taken["out"], factor=gate, shift=found["x"])
        return Unwound([backflow], {w: found[n] for n, w in weights.items()}, taken.get("excited"))

    return unwind


def scale(sources: Sources, link: Link) -> Unwind:
    """Its factors make a gate that depends on no means."""
    program, view, weights = sources.program, sources.view(link.inputs[0]), _weights(link)
    size = {"like": view.outline(program), "width": view.like.shape[-1]}
    gate = program.call("spread_factors", _samples(view), **size, **weights)
    sources[link.outputs[0]] = dataclasses.replace(view, weighting={"factor": gate})

    def unwind(gradient: AnyGradient) -> Unwound:
        if all(isinstance(node, Rescale) and node.is_number for node in link.nodes):
            return Unwound([Backflow.of(Gathered.of(gradient).weighted(factor=gate))], {})
        grad = Gathered.of(gradient).as_slice()
        sums = _excite_sums(program, view, grad)["out"]
        found = {name: w.like() for name, w in weights.items()}
        program.call("spread_factors_grad", found, sums=sums, **weights)
        backflow = _through_gate(program, view, grad, sums, factor=gate)
        return Unwound([backflow], {w: found[name] for name, w in weights.items()})

    return unwind


def _weights(link: Link) -> dict[str, Value]:
    return {f"w{i}": w for i, w in enumerate(w for node in link.nodes for w in node.weights)}


def _excite_sums(
    program: Program, view: Source, grad: Source, gate: Value | None = None
) -> dict[str, Value]:
    """Given the gate, it also writes the link's output again."""
    samples = _samples(view)
    results = {"out": samples.like((5, *samples.shape))}
    results |= {"excited": view.like.like()} if gate else {}
    operands = view.operands(program) | grad.named("grad")
    return program.call("ExciteSums", results, **operands, factor=gate)


def _through_gate(
    program: Program, view: Source, grad: Source, sums: Value, **weighting: Value
) -> Backflow:
    """Returns the view's gradient, with the sums that its batch norm needs."""
    gathered = Gathered.reading(program, grad).weighted(**weighting)
    if not view.table:
        return Backflow.of(gathered)
    own = {"grad_gamma": vector_for(sums), "grad_beta": vector_for(sums)}
    program.call("excited_sums", own, sums=sums, table=view.table, **weighting)
    return Backflow.of(dataclasses.replace(gathered, sums=(own["grad_gamma"], own["grad_beta"])))
