"""`python -m keras_fused info | check | demo | bench | build`."""

import argparse
import sys
from collections.abc import Sequence

from keras_fused.bench import command as bench
from keras_fused.bench import demo
from keras_fused.check import command as check
from keras_fused.native import build, info


def _info(_: argparse.Namespace) -> None:
    print(info.formatted(info.report()))


def _build(arguments: argparse.Namespace) -> None:
    print(f"Built the kernels in {build.rebuild(arguments.all)}")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command."""
    parser = argparse.ArgumentParser(prog="python -m keras_fused")
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    add("info", _info, "Say which kernels are in use, or why none are and the cure.")
    add("check", check.run, "Compare every family of kernels with the reference, on each device.")
    demo.add_arguments(add("demo", demo.run, "Train a small model beside its stock twin."))
    bench.add_arguments(add("bench", bench.run, "Time ops and models beside stock Keras."))
    building = add("build", _build, "Compile what this TensorFlow, Python or GPU lacks.")
    building.add_argument("--all", action="store_true", help="compile the kernels in any case")
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
