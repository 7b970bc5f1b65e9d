"""A network as files that need none of its code: `model.pt2` for torch, and `model.onnx` for any runtime."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_wgt.data.records import Scale
from lightning_wgt.errors import notify
from lightning_wgt.randomness import seeded

PROGRAM, ONNX = "model.pt2", "model.onnx"
INPUT, OUTPUT = "images", "logits"


class Scaled(nn.Module):
    """Takes images in [0, 1], and gives the network the values and the type that it was trained on."""

    def __init__(self, network: nn.Module, scale: Scale, like: torch.Tensor) -> None:
        super().__init__()
        self.network, self._scale, self._channels, self._dtype = network, scale, like.shape[1], like.dtype

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self._scale != Scale() or images.shape[1] != self._channels:
            images = self._scale.applied(images.expand(-1, self._channels, *images.shape[2:]), images.ndim - 2)
        return self.network((images if self._dtype.is_floating_point else images.round()).to(self._dtype)).float()


def exported(network: nn.Module, image_shape: Sequence[int], *, with_onnx: bool) -> dict[str, bytes]:
    """Each file is tried at two other batch sizes, and is left out unless it gives the network's own logits."""
    files: dict[str, bytes] = {}
    try:
        with seeded(0), _quietly():
            batch = {0: torch.export.Dim.DYNAMIC}
            program = torch.export.export(network.eval(), (torch.zeros(2, *image_shape),), dynamic_shapes=(batch,))
            _drop_what_is_not_the_model_s(program)
            _require_same(network, program.module(), image_shape)
            torch.export.save(program, content := io.BytesIO())
            files[PROGRAM] = content.getvalue()
            if with_onnx:
                onnx = _as_onnx(program)
                _require_same(network, runner_of(onnx), image_shape)
                files[ONNX] = onnx
    except Exception as error:  # Tracing fails with many unrelated types.
        cause = str(error).strip().partition("\n")[0][:200]
        notify(f"This model cannot be exported as {ONNX if files else PROGRAM} ({type(error).__name__}: {cause}).")
    return files


def runner_of(onnx: bytes, device: str = "cpu") -> Callable[[torch.Tensor], torch.Tensor]:
    """An ONNX file holds no code, unlike a file of torch's. Read from bytes, it can name no other file either."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    wanted = ["CUDAExecutionProvider"] * (device == "cuda") + ["CPUExecutionProvider"]
    providers = [name for name in wanted if name in onnxruntime.get_available_providers()]
    session = onnxruntime.InferenceSession(onnx, options, providers)
    return lambda images: torch.from_numpy(session.run([OUTPUT], {INPUT: images.numpy()})[0])


def _drop_what_is_not_the_model_s(program: Any) -> None:
    """A trace holds this machine's paths, and every buffer of the module, also one that only collects outputs."""
    unused = {node.name for node in program.graph.nodes if node.op == "placeholder" and not node.users}
    for spec in program.graph_signature.input_specs:
        if spec.arg.name in unused and torch.is_tensor(program.constants.get(spec.target)):
            program.constants[spec.target] = torch.zeros_like(program.constants[spec.target])
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes:
            node.meta.pop("stack_trace", None)


def _as_onnx(program: Any) -> bytes:
    found: Any = torch.onnx.export(
        program, input_names=[INPUT], output_names=[OUTPUT], dynamic_shapes=({0: "batch"},), verbose=False
    )
    for node in found.model.graph.all_nodes():
        node.metadata_props.clear()
    found.model.graph.metadata_props.clear()
    return found.model_proto.SerializeToString()


@torch.no_grad()
def _require_same(network: nn.Module, other: Callable[[torch.Tensor], Any], image_shape: Sequence[int]) -> None:
    for count in (1, 3):
        images = torch.rand(count, *image_shape)
        wanted, found = network(images.clone()).numpy(), other(images.clone()).numpy()
        if found.shape != wanted.shape or not np.allclose(found, wanted, 0, 2e-3 * max(np.abs(wanted).max(), 1)):
            raise ValueError(f"its logits differ from the module's at a batch size of {count}")


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
