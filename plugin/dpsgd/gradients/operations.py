"""The operations that give each unit the same values and gradients under `torch.vmap` as in a loop over the units.

vmap does not promise that. With `padding_idx`, for one, `embedding` skips the padding row for the first unit only, so
one more record would change the gradient of another. A step that uses anything not listed here runs in the loop.

To list an operation or an option, give it a case in tests/dpsgd/operation_cases.py. The tests fail without one.
"""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch.nn import functional

# Each stands for the function of `torch`, the method, and the method that works in place, as far as they exist.
_ELEMENTWISE = """
    abs acos asin atan ceil cos cosh erf exp expm1 floor log log10 log1p log2 neg positive reciprocal relu round rsqrt
    sigmoid sign sin sinh sqrt square tan tanh nan_to_num isfinite isinf isnan logical_not
    add sub mul div true_divide pow remainder atan2 maximum minimum addcmul lerp clamp clip clamp_min clamp_max
    eq ne lt le gt ge logical_and logical_or where masked_fill
    __eq__ __rsub__ __rdiv__ __pow__ __rpow__ __floordiv__ __invert__ __and__ __or__ __xor__ __iand__ __ior__
"""
_OF_TENSORS = f"""
    {_ELEMENTWISE}
    sum mean prod std var var_mean std_mean norm max min amax amin argmax argmin all any logsumexp cumsum
    softmax log_softmax sort argsort topk
    matmul mm bmm addmm baddbmm dot outer einsum
    view view_as reshape reshape_as flatten unflatten contiguous squeeze unsqueeze expand expand_as broadcast_tensors
    permute transpose swapaxes t movedim flip roll rot90 repeat tile repeat_interleave unfold diagonal tril
    triu cat concat stack split chunk unbind narrow select __getitem__ __setitem__ gather index_select scatter
    clone copy fill zero to type type_as cpu float double half bfloat16 long int bool
    zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty empty as_tensor
    size dim numel __len__ is_floating_point is_complex
    rand randn randint randperm rand_like randn_like bernoulli normal uniform
"""
_OF_FUNCTIONAL = """
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d embedding one_hot
    batch_norm instance_norm group_norm layer_norm rms_norm normalize cosine_similarity
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    pad interpolate pixel_shuffle pixel_unshuffle unfold grid_sample affine_grid
    relu relu6 leaky_relu prelu elu selu gelu silu mish glu softplus logsigmoid hardtanh hardsigmoid hardswish
    softmax log_softmax dropout dropout1d dropout2d dropout3d
    scaled_dot_product_attention multi_head_attention_forward
    cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss
    huber_loss kl_div
"""
_PROPERTIES = "shape ndim dtype device layout is_cpu is_cuda is_nested is_sparse requires_grad T mT"

LISTED: dict[Any, str] = {
    **{
        getattr(owner, name + ending): name
        for name in _OF_TENSORS.split()
        for owner, ending in ((torch, ""), (torch.Tensor, ""), (torch.Tensor, "_"))
        if callable(vars(owner).get(name) if owner is torch else getattr(owner, name + ending, None))
    },
    **{getattr(functional, name): f"functional.{name}" for name in _OF_FUNCTIONAL.split()},
    **{getattr(torch.Tensor, name).__get__: name for name in _PROPERTIES.split()},
    torch.Tensor.detach: "detach",
    torch.linalg.vector_norm: "vector_norm",
    torch._weight_norm: "weight_norm",
}
TAKING_SINGLE_NUMBERS = frozenset(f"""
    {_ELEMENTWISE} {_PROPERTIES} size dim numel is_floating_point is_complex
    sum mean max min stack view reshape flatten squeeze unsqueeze contiguous clone detach to type type_as cpu float
    double half bfloat16 long int bool as_tensor zeros_like ones_like full_like new_zeros new_ones new_full
    functional.relu functional.softplus functional.logsigmoid functional.mse_loss functional.l1_loss
    functional.smooth_l1_loss functional.huber_loss functional.binary_cross_entropy
    functional.binary_cross_entropy_with_logits functional.cross_entropy functional.nll_loss functional.one_hot
""".split())  # fmt: skip
"""Only these may be given a unit's tensor that has no axis. In others, vmap can take the axis of the units for its own,
as `roll` does, or copy where the loop has a view, as indexing does.
"""
DESCRIBING = frozenset(func for func, name in LISTED.items() if name in ("shape", "size", "dim", "ndim", "dtype"))
_OWN_OPERATOR = "lightning_wgt.frozen_features.default"

OPTIONS = frozenset("""
    input other index dim dims keepdim dtype device non_blocking start_dim end_dim min max alpha beta p ord correction
    unbiased descending k largest shifts diagonal size fill_value nan posinf neginf rounding_mode
    weight bias stride padding dilation groups kernel_size output_padding ceil_mode count_include_pad num_classes
    norm_type running_mean running_var training use_input_stats momentum eps mode value scale_factor align_corners
    recompute_scale_factor antialias padding_mode inplace negative_slope approximate min_val max_val _stacklevel
    attn_mask dropout_p is_causal scale key_padding_mask need_weights average_attn_weights use_separate_proj_weight
    q_proj_weight k_proj_weight v_proj_weight query key
    reduction ignore_index label_smoothing pos_weight delta log_target
""".split())  # fmt: skip  # noqa: SIM905
"""Keywords that may have any value. All others, such as `padding_idx`, `max_norm`, `sparse` and `out`, must be off."""

_BASIC_INDEX = int | slice | EllipsisType | None
_CONDITIONS: dict[str, tuple[str, Callable[..., bool]]] = {
    "functional.batch_norm": (
        "statistics that learn",
        lambda _, running_mean, running_var, *, training, **__: running_mean is None or not training,
    ),
    "functional.instance_norm": (
        "statistics that learn",
        lambda _, *, running_mean, use_input_stats, **__: running_mean is None or not use_input_stats,
    ),
    # vmap mixes up the axes of the values.
    "__setitem__": (
        "a tensor both as index and as value",
        lambda _, index, value: not torch.is_tensor(value) or _is_basic(index),
    ),
    **dict.fromkeys(("all", "any"), ("no axes", lambda _, dim=None, *__, **___: dim not in ((), []))),
    **dict.fromkeys(
        ("argmax", "argmin"), ("keepdim alone", lambda _, dim=None, keepdim=False: dim is not None or not keepdim)
    ),
    "view": ("a dtype", lambda _, *shape, **__: not any(isinstance(side, torch.dtype) for side in shape)),
}


def _is_basic(index: Any) -> bool:
    return all(map(_is_basic, index)) if isinstance(index, tuple) else isinstance(index, _BASIC_INDEX)


def unlisted(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """The name of what is not listed in this call, if there is anything."""
    if (name := LISTED.get(func)) is None:
        if isinstance(func, torch._ops.HigherOrderOperator) and isinstance(args[0], type):
            return f"the autograd function {args[0].__name__}"
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        return None if str(func) == _OWN_OPERATOR else name
    for option, value in kwargs.items():
        if option not in OPTIONS and value is not None and value is not False:
            return f"{func.__name__} with {option}"
    if name in _CONDITIONS and not _CONDITIONS[name][1](*args, **kwargs):
        return f"{func.__name__} with {_CONDITIONS[name][0]}"
    return None
