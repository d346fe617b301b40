"""Converts the torch module to ONNX by `torch.export`. The exporter that is built on TorchScript is deprecated."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch

from pipeline.connectors.stages.action_packing import choices_and_dimensions
from pipeline.export.graph import Graph, first_line
from pipeline.kernel.errors import UsageError
from pipeline.system.version import __version__

OPSET = 18


def to_onnx(graph: Graph) -> bytes:
    # The tracer would take a batch size of 1, or one that a comparison of shapes finds equal, for a constant.
    dimensions = choices_and_dimensions(graph.source.policy.connectors.action_space)[1]
    example = tuple(map(torch.from_numpy, graph.example(13 if dimensions == 11 else 11).values()))
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
    try:
        with _quietly(), torch.no_grad():
            program = torch.export.export(graph, example, dynamic_shapes=shapes, strict=False)
            converted: Any = torch.onnx.export(
                program,
                input_names=graph.input_names,
                output_names=graph.output_names,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except UsageError:
        raise
    except Exception as error:
        raise refusal(graph, f"torch can't convert it ({first_line(error)})") from error
    return _tidied(converted.model_proto)


def refusal(graph: Graph, problem: str) -> UsageError:
    suspects = " and ".join(graph.suspects())
    advice = (
        f"Look at {suspects}: use common torch operations, treat each row alone, draw no random numbers, and keep "
        "nothing from call to call."
        if suspects
        else "Upgrade torch, onnxscript and onnxruntime, or act with pipeline.load_policy."
    )
    return UsageError(f"The policy was not exported: {problem}. {advice}")


def signature(file: str | os.PathLike[str]) -> list[str]:
    """Describe each input and output of an ONNX file in one line."""
    import onnx

    graph, lines = onnx.load_from_string(Path(file).expanduser().read_bytes()).graph, []
    for side, values in (("input ", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
            lines.append(f"  {side} {value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]")
    return lines


def _tidied(model: Any) -> bytes:
    """Serialise the model with one name for the batch axis, and without the tracer's notes, which hold file paths."""
    graph = model.graph
    del graph.value_info[:], graph.metadata_props[:]
    for each in (*graph.node, *graph.input, *graph.output, *graph.initializer):
        del each.metadata_props[:]
    for value in (*graph.input, *graph.output):
        for axis in value.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "batch"
    model.producer_name, model.producer_version = "rlpipe", __version__
    return bytes(model.SerializeToString())


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which reports on its internals and prints partial graphs. Its result is checked instead."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
