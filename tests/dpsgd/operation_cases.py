"""Arguments for each operation that DP-SGD's fast path lists, by its name there."""

from collections import defaultdict
from dataclasses import dataclass

import torch


@dataclass(eq=False)
class Operand:
    """Stands for a tensor. `draw` gives its values for one record."""

    kind: str
    shape: tuple
    count: int = 2

    @property
    def is_float(self):
        return self.kind in ("real", "share", "positive")

    def draw(self, record):
        """The kinds of record are where rules differ: ties and kinks, a blank, and values that must not spread."""
        if not self.is_float:
            values = torch.randint(self.count, self.shape) * (record != "blank")
            return values.bool() if self.kind == "mask" else values
        values = 3 * torch.randn(self.shape) if self.kind == "real" else torch.rand(self.shape)
        values = {"tied": values.round(), "blank": 0 * values}.get(record, values) + (self.kind == "positive")
        return values * torch.nan if record == "broken" and self.kind == "real" else values


def real(*shape):
    return Operand("real", shape)


def share(*shape):
    return Operand("share", shape)


def positive(*shape):
    return Operand("positive", shape)


def index(count, *shape):
    return Operand("index", shape, count)


def mask(*shape):
    return Operand("mask", shape)


CASES, RANDOM_CASES = defaultdict(list), defaultdict(list)


def case(names, *args, table=CASES, **kwargs):
    for name in names.split():
        table[name].append((args, kwargs))


def layer(names, *args, **kwargs):
    case(" ".join(f"functional.{name}" for name in names.split()), *args, **kwargs)


X, CUBE = real(3, 4), real(2, 3, 4)
case("abs atan ceil cos cosh erf exp expm1 floor neg positive reciprocal relu round sigmoid sign sin sinh square", X)
case("tanh nan_to_num isfinite isinf isnan logical_not", X)
case("acos asin log log10 log1p log2 rsqrt sqrt tan", share(3, 4))
case("nan_to_num", X, nan=1.0, posinf=2.0, neginf=3.0)
BINARY = "add sub mul div true_divide eq ne lt le gt ge __eq__ __rsub__ __rdiv__ remainder"
case(f"{BINARY} atan2 maximum minimum max min logical_and logical_or clamp_min clamp_max", X, real(4))
case(f"{BINARY} pow __pow__ __rpow__ clamp_min clamp_max", X, 2)
case("add sub", X, other=real(), alpha=2)
case("__floordiv__", index(9, 3, 4), 2)
case("div", X, 2, rounding_mode="floor")
case("__pow__", share(3, 4), positive(4))
case("pow", share(3, 4), 0.5)
case("addcmul", X, real(4), real(3, 1), value=2)
case("lerp", X, real(4), share(3, 1))
case("clamp clip", X, min=0, max=1)
case("clamp clip", X, real(4))
case("__invert__ all any", mask(3, 4))
case("all any", mask(3, 4), dim=1, keepdim=True)
case("__and__ __or__ __xor__ __iand__ __ior__", mask(3, 4), mask(4))
case("where", mask(3, 4), mask(3, 4), mask(4))
case("masked_fill", X, mask(4), -2.0)

REDUCING = "sum mean prod std var var_mean std_mean norm vector_norm max min amax amin argmax argmin"
case(REDUCING, X)
case(f"{REDUCING} logsumexp", CUBE, dim=-2, keepdim=True)
case("sum mean std var amax amin logsumexp norm vector_norm", CUBE, dim=(0, 2))
case("sum mean max min", real())
case("reshape view", real(), (1, 1))
case("stack", [real(), real()])
case("sum mean softmax norm functional.softmax functional.log_softmax", X, dim=0, dtype=torch.float64)
case("std var", X, 1, unbiased=False)
case("std var", X, 1, correction=0)
case("norm", X, p=1, dim=1)
case("norm", X, p=torch.inf)
case("vector_norm", X, ord=1)
case("cumsum softmax log_softmax sort argsort", CUBE, 1)
case("sort argsort", X, descending=True)
case("topk", X, k=2, dim=0, largest=False)

case("matmul mm", X, real(4, 2))
case("matmul bmm", CUBE, real(2, 4, 3))
case("matmul", CUBE, real(4))
case("matmul", real(3), CUBE)
case("matmul dot outer", real(4), real(4))
case("addmm", real(3, 2), X, real(4, 2), beta=2, alpha=3)
case("baddbmm", real(2, 3, 3), CUBE, real(2, 4, 3), beta=2, alpha=3)
case("einsum", "bij,kj->bik", CUBE, X)
case("einsum", "...ii,...->i", real(2, 3, 3), real(2))
case("weight_norm", X, real(3, 1), 0)

case("view reshape", CUBE, (4, -1))
case("view_as reshape_as", CUBE, real(6, 4))
case("flatten contiguous squeeze clone detach zero cpu float double half bfloat16 T mT", real(3, 1))
case("long int bool", share(3, 4))
case("flatten", CUBE, start_dim=1, end_dim=2)
case("unflatten", X, 1, (2, -1))
case("squeeze unsqueeze unbind", real(1, 3, 1), 0)
case("expand repeat tile", real(3, 1), (2, 3, 4))
case("expand_as broadcast_tensors", real(3, 1), CUBE)
case("permute", CUBE, (2, 0, 1))
case("transpose swapaxes movedim select", CUBE, 0, -1)
case("t rot90 diagonal", X)
case("tril triu", CUBE, diagonal=1)
case("flip", CUBE, dims=(0, 2))
case("roll", CUBE, shifts=(1, 2), dims=(0, 2))
case("roll repeat_interleave", X, 2)
case("repeat_interleave split chunk", X, 2, dim=1)
case("split", X, [1, 2])
case("unfold narrow", X, 1, 2, 1)
case("cat concat stack", [X, real(3, 4)], dim=1)
for INDEX in (
    (0, slice(1, None)),
    (..., None, slice(None, None, 2)),
    index(2, 5),
    (slice(None), index(3, 2, 2)),
    (index(2, 5), slice(None), index(4, 5)),
    (slice(None), [0, 2], index(4, 1)),
):
    case("__getitem__", CUBE, INDEX)
    case("__setitem__", CUBE, INDEX, 2.0)
case("__setitem__", CUBE, (slice(None), slice(1, 3)), real(4))
case("__setitem__", CUBE, (..., 0), real(2, 3))
case("gather", X, 1, index(4, 3, 6))
case("index_select", X, 1, index(4, 6))
case("scatter", X, 1, index(4, 3, 1), real(3, 1))
case("scatter", X, 1, index(4, 3, 2), value=1.0)
case("scatter", X, dim=1, index=index(4, 3, 2), value=1.0)
case("copy", X, real(4))
case("fill", X, 2.0)
case("to type", X, torch.float64)
case("to", X, device="cpu", dtype=torch.float64, non_blocking=True)
case("to type_as", index(4, 3), X)
case("zeros_like ones_like empty_like as_tensor", X, dtype=torch.float64)
case("full_like", X, fill_value=2.0)
case("new_zeros new_ones new_empty", X, size=(2, 3))
case("new_full", X, (2, 3), 2.0)
case("empty", (2, 3))
case("size dim numel __len__ is_floating_point is_complex", X)
case("shape ndim dtype device layout is_cpu is_cuda is_nested is_sparse requires_grad", X)

layer("linear", CUBE, real(5, 4), bias=real(5))
layer("linear", real(4), real(5, 4))
layer("linear", X, real(4))
for AXES in (1, 2, 3):
    IMAGE, KERNEL = real(2, 4, *(5, 4, 4)[:AXES]), (2,) * AXES
    CONVOLUTIONS = f"conv{AXES}d conv_transpose{AXES}d"
    layer(CONVOLUTIONS, IMAGE, real(4, 4, *KERNEL), real(4), stride=2, padding=1, dilation=2)
    layer(CONVOLUTIONS, IMAGE, real(4, 2, *KERNEL), groups=2)
    layer(CONVOLUTIONS, real(*IMAGE.shape[1:]), real(4, 4, *KERNEL), real(4))
    layer(f"conv{AXES}d", IMAGE, real(4, 1, *(3,) * AXES), real(4), padding="same", groups=4)
    layer(f"conv_transpose{AXES}d", IMAGE, real(4, 3, *KERNEL), stride=2, output_padding=1)
    # Large maps and wide layers each get their weight's gradient in another way.
    LARGE = real(2, 16, *((70,), (9, 10), (5, 5, 6))[AXES - 1])
    layer(CONVOLUTIONS, LARGE, real(16, 16, *(3,) * AXES), real(16), padding=1)
    layer(f"conv{AXES}d", LARGE, real(5, 16, *(1,) * AXES), stride=(2,))
    layer(f"conv{AXES}d", real(1, 16, *(2,) * AXES), real(48, 16, *(3,) * AXES), stride=2, padding=1)
    layer(f"max_pool{AXES}d avg_pool{AXES}d adaptive_avg_pool{AXES}d adaptive_max_pool{AXES}d", IMAGE, 2)
    layer(f"adaptive_avg_pool{AXES}d adaptive_max_pool{AXES}d", IMAGE, 1)
    layer(f"max_pool{AXES}d", IMAGE, kernel_size=2, stride=1, padding=1, dilation=2, ceil_mode=True)
    layer(f"avg_pool{AXES}d", IMAGE, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False)
    layer("batch_norm", IMAGE, real(4), positive(4), real(4), real(4), eps=0.1)
    layer("batch_norm", IMAGE, None, None, real(4), real(4), training=True, momentum=0.5, eps=0.1)
    layer("instance_norm", IMAGE, weight=real(4), bias=real(4), momentum=0.5, eps=0.1)
    layer("group_norm", IMAGE, 2, real(4), real(4), eps=0.1)
    for MODE in ("constant", "reflect", "replicate", "circular"):
        layer("pad", IMAGE, (1, 2) * AXES, mode=MODE)
    for MODE in ("nearest", "nearest-exact", "area", ("linear", "bilinear", "trilinear")[AXES - 1]):
        layer("interpolate", IMAGE, size=3, mode=MODE)
    layer("interpolate", IMAGE, scale_factor=1.5, mode=MODE, align_corners=True, recompute_scale_factor=True)
    layer(f"dropout dropout{AXES}d", IMAGE, p=0.3, training=False)
    layer(f"dropout dropout{AXES}d", real(1, 2, *KERNEL), p=0.3, table=RANDOM_CASES)
    layer(f"dropout dropout{AXES}d", real(1, 2, *KERNEL), p=0.3, inplace=True, table=RANDOM_CASES)

IMAGE = real(2, 4, 4, 6)
layer("instance_norm", IMAGE, real(4), positive(4), real(4), real(4), use_input_stats=False)
layer("batch_norm", IMAGE, real(4), positive(4))
layer("group_norm", IMAGE, 2)
layer("group_norm", IMAGE, 2, real(4))
layer("layer_norm", CUBE, (3, 4), X, real(3, 4), eps=0.1)
layer("layer_norm rms_norm", CUBE, (4,), real(4), eps=0.1)
layer("layer_norm rms_norm", CUBE, (4,), eps=0.1)
layer("normalize", X)
layer("normalize", X, p=1.0, dim=0, eps=0.1)
layer("cosine_similarity", X, real(4), dim=-1, eps=0.1)
layer("embedding", index(6, 2, 5), real(6, 4), norm_type=1.0)
layer("one_hot", index(3, 2, 5), num_classes=3)
layer("one_hot", index(3), 3)
layer("pad", X, (1, -1), value=2.0)
layer("interpolate", IMAGE, 3, mode="bicubic")
layer("interpolate", IMAGE, 3, mode="bicubic", antialias=True)
layer("interpolate", IMAGE, 7, mode="bilinear", antialias=True)
layer("pixel_shuffle pixel_unshuffle", IMAGE, 2)
layer("unfold", IMAGE, 2, dilation=2, padding=1, stride=2)
for MODE, RIM in (("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")):
    layer("grid_sample", IMAGE, share(2, 3, 3, 2), mode=MODE, padding_mode=RIM, align_corners=RIM == "border")
layer("grid_sample", real(1, 2, 3, 3, 3), share(1, 2, 2, 2, 3), align_corners=False)
layer("affine_grid", real(2, 2, 3), (2, 1, 3, 4), align_corners=True)
IN_PLACE = "relu relu6 leaky_relu elu selu silu mish hardtanh hardsigmoid hardswish"
layer(f"{IN_PLACE} gelu softplus logsigmoid glu", real(6, 8))
layer(IN_PLACE, real(6, 8), inplace=True)
layer("leaky_relu", X, negative_slope=0.3)
layer("elu", X, alpha=0.3)
layer("hardtanh", X, min_val=0.0, max_val=2.0)
layer("gelu", X, approximate="tanh")
layer("softplus", X, beta=2)
layer("glu softmax log_softmax", CUBE, dim=0)
layer("softmax log_softmax", CUBE, dim=-1, _stacklevel=5)
layer("prelu", CUBE, real(3))
layer("prelu", CUBE, real(1))

HEADS = [share(1, 2, 3, 4) for _ in range(3)]
layer("scaled_dot_product_attention", *HEADS, is_causal=True, scale=0.3)
layer("scaled_dot_product_attention", *HEADS, attn_mask=real(1, 2, 3, 3))
layer("scaled_dot_product_attention", *HEADS, attn_mask=mask(3, 3))
layer("scaled_dot_product_attention", *(share(2, 3, 4) for _ in range(3)))
layer("scaled_dot_product_attention", *HEADS, dropout_p=0.3, table=RANDOM_CASES)


def attention(tokens, *, extra=(None, None, False), dropout=0.0, **options):
    weights = (share(12, 4), share(12), *extra, dropout, share(4, 4), share(4))
    layer("multi_head_attention_forward", *tokens, 4, 2, *weights, **options)


SAME, OTHERS = [share(3, 2, 4)] * 3, [share(3, 2, 4), share(5, 2, 4), share(5, 2, 4)]
attention(SAME, need_weights=False, training=False, key_padding_mask=mask(2, 3))
attention(SAME, attn_mask=real(3, 3), is_causal=True, average_attn_weights=False)
attention(OTHERS, extra=(share(1, 1, 4), share(1, 1, 4), True), key_padding_mask=mask(2, 5))
attention(OTHERS, use_separate_proj_weight=True, **{f"{part}_proj_weight": share(4, 4) for part in "qkv"})
attention(SAME, dropout=0.3, table=RANDOM_CASES)

for REDUCTION in ("mean", "sum", "none"):
    for LOGITS, LABELS in ((real(1, 3), index(3, 1)), (real(2, 3, 2, 2), index(3, 2, 2, 2)), (real(3), index(3))):
        layer("cross_entropy nll_loss", LOGITS, LABELS, reduction=REDUCTION)
        layer("cross_entropy nll_loss", LOGITS, LABELS, reduction=REDUCTION, ignore_index=0)
        layer("cross_entropy nll_loss", LOGITS, LABELS, share(3), reduction=REDUCTION, ignore_index=1)
        layer("cross_entropy", LOGITS, LABELS, share(3), reduction=REDUCTION, ignore_index=0, label_smoothing=0.1)
    layer("cross_entropy", X, share(3, 4), share(4), reduction=REDUCTION, label_smoothing=0.1)
    layer("binary_cross_entropy binary_cross_entropy_with_logits", share(3, 4), share(3, 4), reduction=REDUCTION)
    layer("mse_loss l1_loss smooth_l1_loss huber_loss", X, real(3, 4), reduction=REDUCTION)
layer("binary_cross_entropy", share(3, 4), share(3, 4), weight=share(4))
layer("binary_cross_entropy_with_logits", X, share(3, 4), weight=share(4), pos_weight=positive(4))
layer("mse_loss l1_loss huber_loss", X, real(3, 4), weight=positive(3, 4))
layer("smooth_l1_loss", X, real(3, 4), beta=2.0)
layer("huber_loss", X, real(3, 4), delta=2.0)
layer("kl_div", X, share(3, 4), reduction="batchmean")
layer("kl_div", X, share(3, 4), reduction="sum", log_target=True)

case("rand randn", (2, 3), table=RANDOM_CASES)
case("randint", 5, (2, 3), table=RANDOM_CASES)
case("randperm", 4, table=RANDOM_CASES)
case("rand_like randn_like bernoulli normal uniform", share(2, 3), table=RANDOM_CASES)
