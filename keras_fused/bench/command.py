"""`python -m keras_fused bench`."""

import argparse
import copy
import os
from pathlib import Path

import keras
from keras.config import backend

from keras_fused import extras, native
from keras_fused.bench import attention, models, pointwise, report, zoo
from keras_fused.bench.measure import Result, positive
from keras_fused.bench.networks import NETWORKS

_OPS = ("swiglu", "rrelu", "shuffle_channel", "clip")
_POLICIES = ("float32", "mixed_bfloat16", "mixed_float16")
_GPU_DEFAULTS = {"policy": "mixed_bfloat16", "jit": True, "batch": 64, "size": 224, "mib": 256}
_CPU_DEFAULTS = {"policy": "float32", "jit": False, "batch": 16, "size": 112, "mib": 16}
_SWITCHES = {
    "fuse": "time a network of stock layers before and after fuse",
    "predict": "time a model's inference",
    "frozen": "freeze the batch norms of a model that is fused",
    "recompute": "fuse a model with recompute=True",
    "mirrored": "run a model under MirroredStrategy without XLA, with --batch rows on each replica",
    "kernels": "on a GPU, time a model's kernels one by one instead, or those of `attention`",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""

    def option(name: str, meaning: str, **kwargs: object) -> None:
        defaults = f"default: {_GPU_DEFAULTS[name]} on a GPU, {_CPU_DEFAULTS[name]} on a CPU"
        parser.add_argument(f"--{name}", help=f"{meaning} ({defaults})", **kwargs)  # type: ignore[arg-type]

    parser.add_argument(
        "cases",
        nargs="*",
        help=f"any of {', '.join([*_OPS, *NETWORKS])} (default: all), or a model to time "
        f"before and after fuse: {', '.join(zoo.MODELS)}, one of keras.applications, "
        "a .keras file, or the module:function that builds one",
    )
    option("policy", "the dtype policy", choices=_POLICIES)
    option(
        "jit",
        "whether to compile, with XLA or `torch.compile`",
        action=argparse.BooleanOptionalAction,
    )
    option("batch", "a model's batch size", type=positive)
    option("size", "the side of a model's images, or the length of its sequences", type=positive)
    option("mib", "the size of an op's input", type=positive)
    for name, meaning in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    meaning = "writes OUTPUT.csv and OUTPUT.png (default: %(default)s)"
    parser.add_argument("--output", default="keras-fused-bench", help=meaning)


def _check(cases: list[str], arguments: argparse.Namespace) -> None:
    """Refuses a case that is unknown, and an option that does not apply."""
    applications = [*zoo.MODELS, *(name for name in dir(keras.applications) if name[0].isupper())]
    known, users = [*_OPS, *NETWORKS], list(filter(models.is_users, cases))
    if unknown := [case for case in cases if case not in known + applications + users]:
        raise ValueError(
            f"The cases are {', '.join([*known, *zoo.MODELS])}, the models of keras.applications, "
            f"a .keras file or a module:function. Received: {', '.join(unknown)}"
        )
    if users and (flags := [f for f in ("frozen", "mirrored", "kernels") if vars(arguments)[f]]):
        raise ValueError(f"--{flags[0]} is not for a model of your own. Received: {users[0]}")
    if arguments.policy and (saved := [case for case in users if case.endswith(".keras")]):
        raise ValueError(f"A saved model has its own policy. Received: --policy with {saved[0]}")
    for flag in ("frozen", "recompute"):
        if (
            vars(arguments)[flag]
            and not arguments.fuse
            and (own := [c for c in cases if c in known])
        ):
            raise ValueError(
                f"--{flag} needs --fuse or a model of stock layers. Received: {own[0]}"
            )
    if (arguments.mirrored or arguments.kernels) and (name := backend()) != "tensorflow":
        raise ValueError(f"--mirrored and --kernels need TensorFlow. Received: {name}")


def run(arguments: argparse.Namespace) -> None:
    """Runs the cases with the compiled kernels, and saves the results after each."""
    cases, as_given = arguments.cases or [*_OPS, *NETWORKS], copy.copy(arguments)
    if cases == ["attention"] and arguments.kernels:
        with native.kernels("native"):
            print(*attention.table(arguments.policy or "mixed_bfloat16"), sep="\n")
        return
    _check(cases, arguments)
    if draws := not arguments.kernels and not all(map(models.is_users, cases)):
        extras.require("bench", "matplotlib")
    if arguments.mirrored or (arguments.jit is None and backend() != "tensorflow"):
        arguments.jit = backend() == "jax"  # as Keras has it
    table, chart = Path(f"{arguments.output}.csv"), Path(f"{arguments.output}.png")
    table.parent.mkdir(parents=True, exist_ok=True)
    gpus = native.load().gpus
    device = gpus[0].name if gpus else f"{os.cpu_count()} CPU cores"
    for name, default in (_GPU_DEFAULTS if gpus else _CPU_DEFAULTS).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)

    if arguments.kernels:
        if not gpus:
            raise ValueError("--kernels needs a GPU")
        from keras_fused.bench import profile

        with native.kernels("native"):
            for case in (case for case in cases if case in NETWORKS):
                print(*profile.table(case, arguments), sep="\n")
        return

    results = []
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case}", flush=True)
        results.append(_compare(case, as_given if models.is_users(case) else arguments))
        report.write_table(results, device, table)
    if draws:
        report.write_chart(results, device, chart)
    print(f"Wrote {table} and {chart}" if draws else f"Wrote {table}")


def _compare(case: str, arguments: argparse.Namespace) -> Result:
    try:
        with native.kernels("native"):
            if models.is_users(case):
                return models.compare_users(case, arguments)
            result = (pointwise if case in _OPS else models).compare(case, arguments)
    except Exception as error:
        if not native.backend().out_of_memory(error):
            raise
        raise RuntimeError(f"{case} ran out of memory. Lower --batch or --mib.") from None
    print(report.describe(result))
    return result
