"""Noticing code in a step that needs several records at once, and so does nothing under DP-SGD. No ε rests on it."""

from typing import Any

from torch.nn import functional

from lightning_wgt.dpsgd.gradients.tracing import Trace


class AdvisingTrace(Trace):
    def __init__(self, *, keeps_batch_axis: bool) -> None:
        super().__init__(keeps_batch_axis=keeps_batch_axis)
        self.advice: set[str] = set()

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if any(map(self.is_from_record, args[:2])) and (lost := self._lost_meaning(func, args, kwargs)):
            self.advice.add(f"DPSGD runs training_step on one record at a time, where {lost}.")
        return result

    def _lost_meaning(self, func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        if func in (functional.cross_entropy, functional.nll_loss):
            cancel = kwargs["weight"] is not None and kwargs["reduction"] == "mean" and not args[1].is_floating_point()
            return "class weights cancel under reduction='mean' (pass DPSGD(balance=True) instead)" * cancel
        if (name := getattr(func, "__name__", "")) == "__getitem__":
            order = args[1][0] if isinstance(args[1], tuple) and args[1][1:] in [(slice(None),), (...,)] else args[1]
            reorders = getattr(order, "shape", None) == (1,) and "int" in str(order.dtype)
        else:
            axes = kwargs.get("dims", args[-1] if name == "flip" or len(args) == 3 else None)
            reorders = name in ("roll", "flip") and axes in (0, (0,), [0])
        if reorders and args[0].shape[:1] == (1,):
            return "mixup and CutMix have no other record to mix with"
        pairs = name in ("matmul", "__matmul__", "mm", "cdist") and all(map(self.is_from_record, args[:2]))
        return "contrastive terms have no other record to compare with" * (pairs and args[0].ndim == 2)
