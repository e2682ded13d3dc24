"""Reads the GPU machine code in a library, and fails on faults that the compiler lets pass.

    python tests/machine_code.py LIBRARY [ARCHITECTURE ...]

It needs no GPU, so it guards the cards that no test runs on. Each ARCHITECTURE, such as 80, must
be in the library.
"""

import argparse
import collections
import concurrent.futures
import importlib.metadata
import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import networkx as nx

# Where a kernel can be launched, by a part of its name. Any other can be launched on every GPU.
# This is stated apart from the sources, so that a mistake in their own conditions shows.
LAUNCHED_ON = {
    "Hopper|dense_kernel": range(90, 91),
    "Ampere|depthwise_kernel": range(80, 1000),
    r"attention_\w*kernel<.*, 256, ": range(90, 1000),
    r"attention_\w*kernel<.*Tiling<(__nv_bfloat16|float.*, false>)": range(80, 1000),
}
MATRIX_KERNEL = re.compile(r"\b(gemm|wgrad|dense|convolution|depthwise)_kernel<")
ATTENTION_KERNEL = re.compile(r"\battention_\w*kernel<.*, false>")  # but for the exact one
MATRIX = re.compile(r"HG?MMA")
FLOAT64 = re.compile(r"(DADD|DMUL|DFMA|DSETP|DMNMX|DMMA)\b|(F2F|I2F|F2I|FRND).*\.F64|MUFU.*64H")
FLOAT = re.compile(r"FADD|FMUL|FFMA|HG?MMA|HADD2|HMUL2|HFMA2(?!\.MMA)|DADD|DMUL|DFMA")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/ +(?:(@\S+) +)?([A-Z][\w.]*)([^;]*);")
_ENDS = ("BRA", "EXIT", "RET")  # of a basic block


class Instruction(NamedTuple):
    address: int
    opcode: str
    is_conditional: bool
    target: int | None


def tool(name):
    """Returns a program of NVIDIA's from the `test` extra."""
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    return Path(next(file for file in files if file.name == name).locate())


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def parse(listing):
    found = []
    for address, guard, opcode, operands in _INSTRUCTION.findall(listing):
        target = re.search(r"0x(\w+)\s*$", operands) if opcode.startswith(("BRA", "CALL")) else None
        is_conditional = bool(guard) or "," in operands
        found.append(
            Instruction(int(address, 16), opcode, is_conditional, target and int(target[1], 16))
        )
    return found


def control_flow(code):
    """Returns the graph of basic blocks. The `opcodes` of each include those of what it calls."""
    starts = {0, *(each.target for each in code)}
    starts |= {b.address for a, b in itertools.pairwise(code) if a.opcode.startswith(_ENDS)}
    graph, callers = nx.DiGraph(), collections.defaultdict(list)
    for each, following in itertools.zip_longest(code, code[1:]):
        if each.address in starts:
            graph.add_node(block := each.address, opcodes=set())
        graph.nodes[block]["opcodes"].add(each.opcode)
        if each.target is not None and each.opcode.startswith("CALL"):
            callers[each.target].append(block)
        elif each.target is not None:
            graph.add_edge(block, each.target)
        stops = each.opcode.startswith(_ENDS) and not each.is_conditional
        if following and following.address in starts and not stops:
            graph.add_edge(block, following.address)
    for callee, blocks in callers.items():
        called = opcodes_in(graph, {callee, *nx.descendants(graph, callee)})
        for block in blocks:
            if any(opcode.startswith("RET") for opcode in called):
                graph.nodes[block]["opcodes"] |= called
            else:  # before Hopper, a long loop is left by a call that never returns
                graph.add_edge(block, callee)
    return graph


def opcodes_in(graph, blocks):
    return set().union(*(graph.nodes[block]["opcodes"] for block in blocks))


def float64_loops(graph):
    """Yields the loops with float64 arithmetic that hold no other loop with arithmetic.

    So a loop that only waits on a barrier does not hide the one around it.
    """
    for loop, body in loops_with(FLOAT64, graph):
        if any(loops_with(FLOAT, body)):
            yield from float64_loops(body)
        else:
            yield loop


def loops_with(pattern, graph):
    """Yields each outermost loop that has such an opcode, and its graph without the back edges."""
    for loop in nx.strongly_connected_components(graph):
        first = min(loop)
        is_loop = len(loop) > 1 or graph.has_edge(first, first)
        if is_loop and any(map(pattern.match, opcodes_in(graph, loop))):
            entries = [block for block in loop if not loop.issuperset(graph.pred[block])]
            body = graph.subgraph(loop).copy()
            body.remove_edges_from(list(body.in_edges(entries or [first])))
            yield loop, body


def faults_of(name, architecture, code):
    """Yields what is wrong with one kernel."""
    limits = (where for part, where in LAUNCHED_ON.items() if re.search(part, name))
    if architecture not in next(limits, [architecture]):
        return
    opcodes = {each.opcode for each in code}
    if any(opcode.startswith("BPT") for opcode in opcodes):
        yield "has a trap"
    multiplies = MATRIX_KERNEL.search(name) or ATTENTION_KERNEL.search(name)
    if multiplies and not any(map(MATRIX.match, opcodes)):
        yield "has no matrix instruction"
    is_suspect = any(map(FLOAT64.match, opcodes)) and not re.search(r"[<, ]double[,>]", name)
    if is_suspect and any(float64_loops(control_flow(code))):
        yield "has float64 arithmetic in an inner loop"


def read_cubin(path):
    """Returns the architecture, the number of kernels, and their faults."""
    path_variable = f"{tool('nvdisasm').parent}{os.pathsep}{os.environ['PATH']}"
    listing = run(tool("cuobjdump"), "-sass", path, env=os.environ | {"PATH": path_variable})
    architecture = int(re.search(r"code for sm_(\d+)", listing)[1])
    _, *parts = re.split(r"Function : (\S+)", listing)
    names = run("c++filt", "--no-recurse-limit", input="\n".join(parts[::2])).splitlines()
    faults = [
        f"sm_{architecture}: {name} {fault}"
        for name, body in zip(names, parts[1::2], strict=True)
        for fault in faults_of(name, architecture, parse(body))
    ]
    return architecture, len(names), faults


def read(library):
    """Returns the number of kernels for each architecture, and all their faults."""
    counts, faults = collections.Counter(), []
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ProcessPoolExecutor() as pool:
        run(tool("cuobjdump"), "-xelf", "all", Path(library).resolve(), cwd=folder)
        for architecture, count, found in pool.map(read_cubin, sorted(Path(folder).iterdir())):
            counts[architecture] += count
            faults += found
    return counts, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("architectures", nargs="*", type=int)
    options = parser.parse_args()
    counts, faults = read(options.library)
    faults += [f"sm_{each}: there is no code" for each in options.architectures if not counts[each]]
    for fault in faults:
        print(re.sub(r"void |kf::|on_cuda::|\(anonymous namespace\)::", "", fault))
    kernels = ", ".join(f"{count} for sm_{each}" for each, count in sorted(counts.items()))
    print(f"Read kernels: {kernels}. Faults: {len(faults)}.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
