"""A trained model, in files that need nothing of this package."""

import io
from collections.abc import Sequence

import torch
from safetensors.torch import save

from lightning_wgt.errors import notify
from lightning_wgt.models import Classifier

WEIGHTS, PROGRAM = "weights.safetensors", "model.pt2"


def model_files(model: Classifier, image_shape: Sequence[int]) -> dict[str, bytes]:
    files = {WEIGHTS: save({name: tensor.contiguous() for name, tensor in model.state_dict().items()})}
    assert model.network is not None
    example, batch = torch.zeros(2, *image_shape), {0: torch.export.Dim.DYNAMIC}
    try:
        program = torch.export.export(model.network.eval(), (example,), dynamic_shapes=(batch,))
    except Exception as error:  # Tracing fails with many unrelated types.
        notify(f"torch.export cannot trace this model ({type(error).__name__}), so only its weights are saved.")
        return files
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    content = io.BytesIO()
    torch.export.save(program, content)
    return files | {PROGRAM: content.getvalue()}
