"""Evaluation of one fuzz case. A warning, or any exception other than `InputError`, is a failure."""

import io
import json
import math
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import polars as pl

import stateworth as sw
from stateworth.cli import main
from stateworth.cli.error_handling import EXIT_INVALID_INPUT, EXIT_SUCCESS


def write_file(name, text):
    """Write `text` to the file `name`, with lone surrogates as invalid UTF-8 bytes, and return `name`."""
    Path(name).write_bytes(text.encode(errors="surrogateescape"))
    return name


def write_input_files(text_by_name):
    """Write the text files, and the model file "model.npz" from the one named "log.csv"."""
    for name, text in text_by_name.items():
        write_file(name, text)
    sw.estimate("log.csv", history=1).save("model.npz")


def ensure_model_file(kind):
    """Return the name of a model file of `kind`, and train that model if the file is missing."""
    name = f"{kind}.npz"
    if not Path(name).exists():
        if kind == "features":
            model = sw.estimate("log.csv", "mc", features="step,state", next_state="")
        elif kind == "linear":
            model = sw.train("mountain-car", "sarsa:tilings=2,tiles=2", steps=100)
        else:
            model = sw.train(kind, episodes=10, evaluation_episodes=2)
        model.save(name)
    return name


def save_and_load(estimate):
    estimate.save("a.npz")
    return sw.load("a.npz")


def replace_byte(name, relative_position, value):
    """Copy the file `name` with one byte replaced, and return the name of the copy."""
    content = bytearray(Path(name).read_bytes())
    content[int(relative_position * len(content))] = value
    Path("a.npz").write_bytes(content)
    return "a.npz"


def iter_json_entries(container):
    """Yield (container, key) for each value in the nested lists and dictionaries of `container`."""
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iter_json_entries(container[key])


def replace_header_value(name, relative_position, value):
    """Copy the model file `name` with one value of its header replaced, and return the name of the copy."""
    with np.load(name) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].tobytes())
    entries = list(iter_json_entries(header))
    container, key = entries[int(relative_position * len(entries))]
    container[key] = value
    np.savez("a.npz", **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    return "a.npz"


def run_command(arguments):
    """Run the command in this process, and raise `InputError` if it rejects `arguments`."""
    # These error handlers are those of the real streams.
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", errors="strict")
    stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", errors="backslashreplace")
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main(arguments)
        except SystemExit as system_exit:
            if system_exit.code == EXIT_INVALID_INPUT:
                raise sw.InputError from None
            assert system_exit.code == EXIT_SUCCESS


def is_accepted(source):
    """Evaluate the Python expression `source`, and return False if it raises `InputError`.

    The working directory must contain the files of `write_input_files`.
    """
    namespace = {
        "sw": sw,
        "np": np,
        "pl": pl,
        "nan": math.nan,
        "inf": math.inf,
        "Path": Path,
        "write_file": write_file,
        "run_command": run_command,
        "ensure_model_file": ensure_model_file,
        "save_and_load": save_and_load,
        "replace_byte": replace_byte,
        "replace_header_value": replace_header_value,
    }
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", r"In \d+ of \d+ rows?, ")  # `predict` counts its null values.
        try:
            eval(source, namespace)
        except sw.InputError:
            return False
    return True
