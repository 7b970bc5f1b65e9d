"""Recording one training step as adversaries would see it, without changing it."""

from typing import Any

import lightning as L
import torch

from lightning_wgt.audit.membership import as_targets
from lightning_wgt.audit.step_audit import RecordedStep
from lightning_wgt.audit.transcript import Named, Transcript, Wiretap, as_recorded
from lightning_wgt.data.records import image_and_label
from lightning_wgt.dpsgd.batches import joined
from lightning_wgt.dpsgd.sampling import PoissonLoader
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks import Task
from lightning_wgt.wgt.strategy.strategy import sites_in, tracking_of


class StepRecorder:
    """Records the first step from `step` on that has a record in it and, under WGT, sends something."""

    def __init__(self, trainer: L.Trainer, step: int) -> None:
        self.recorded: RecordedStep | None = None
        self._trainer, self._step = trainer, step
        self._batches: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._start = self._parameters = self._snapshot()
        run = tracking.run if (tracking := tracking_of(trainer)) else None
        self._run = run if run is not None and run.site.topology.agents > 1 else None
        self._wiretap = Wiretap(self._run.site.topology.neighbour_weight if self._run else 1.0)
        self._kept_update: Named = {}
        if self._run is not None:
            self._run.site.listeners.append(self._wiretap)

    def before_batch(self, batch: Any, *, is_multilabel: bool) -> None:
        self._current, self._is_multilabel = self._trainer.global_step, is_multilabel
        if self.recorded is not None or self._current < self._step:
            return
        if not self._batches:
            self._parameters = self._snapshot()
        if not isinstance(self._trainer.train_dataloader, PoissonLoader):
            self._keep(batch)

    def _keep(self, batch: Any) -> None:
        images, labels = split_batch(batch)
        if labels.ndim == 2:  # Soft labels count as the classes that they favour.
            labels = labels.round() if self._is_multilabel else labels.argmax(dim=1)
        self._batches.append((images.detach().cpu().clone(), labels.cpu().clone()))

    def keep_update(self) -> None:
        """For a module that may clear its gradients before the batch ends."""
        if self._batches and self._run is None:
            self._kept_update = self._update()

    def after_batch(self) -> None:
        loader = self._trainer.train_dataloader
        is_wanted = self.recorded is None and self._current >= self._step
        # DPSGD runs the batch hooks within the step, so only now is it known how they augmented the images.
        if is_wanted and isinstance(loader, PoissonLoader) and not loader.current.is_empty:
            self._keep(joined(loader.current.stacks)[0])
        if self.recorded is not None or self._trainer.global_step == self._current:
            return
        batches, self._batches = self._batches, []
        is_heard = self._wiretap.gradient(self._current) or self._wiretap.receivers(self._current)
        if batches and (self._run is None or is_heard):
            images, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
            # DPSGD sets a head's frozen statistics after training has begun. Every rank knows them.
            frozen = {name for name, p in self._trainer.lightning_module.named_parameters() if not p.requires_grad}
            for earlier in (self._start, self._parameters):
                earlier.update({name: value for name, value in self._snapshot().items() if name in frozen})
            self.recorded = RecordedStep(self._current, images, labels, self._parameters)
            self._add_transcripts(self.recorded)
            self.close()
        self._kept_update = {}
        self._wiretap.forget_before(self._current)

    def close(self) -> None:
        if self._run is not None and self._wiretap in self._run.site.listeners:
            self._run.site.listeners.remove(self._wiretap)

    def _add_transcripts(self, recorded: RecordedStep) -> None:
        step, size = recorded.step, len(recorded.images)
        if self._run is None:
            update = self._kept_update or self._update()
            ranks = self._trainer.world_size * (sites.size if (sites := sites_in(self._trainer)) else 1)
            recorded.transcripts.append(Transcript("update", self._parameters, update, [], size * ranks))
            return
        site, agent = self._run.site, self._run.agents[0]
        recorded.decay = agent.last_decay
        if gradient := self._wiretap.gradient(step):
            # The site sends either its gradient, or its momentum and an x that is one step from the last average.
            # The attack gets the gradient without the rounding of that difference. So does one neighbour, which is the
            # worst case: of a large tensor it is sent only a slice.
            adversaries = ["listener", "neighbour"][: site.topology.agents - 1]
            recorded.transcripts += [Transcript(name, self._parameters, gradient, [], size) for name in adversaries]
            return
        one_neighbour = self._wiretap.receivers(step)[:1] if site.topology.agents > 2 else []
        for neighbour in (None, *one_neighbour):
            recorded.transcripts.append(
                self._wiretap.transcript(
                    step,
                    size,
                    agent.momentum,
                    agent.gains(agent.momentum),
                    self._start,
                    secret_weights=site.mixing_seed is not None,
                    neighbour=neighbour,
                )
            )

    def _update(self) -> Named:
        named = self._trainer.lightning_module.named_parameters()
        return {name: as_recorded(p.grad) for name, p in named if p.grad is not None}

    def _snapshot(self) -> Named:
        named = self._trainer.lightning_module.named_parameters()
        return {name: p.detach().to("cpu", copy=True) for name, p in named if not torch.nn.parameter.is_lazy(p)}


def split_batch(batch: Any, task: Task | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = image_and_label(batch)
    if isinstance(images, torch.Tensor) and isinstance(labels, torch.Tensor) and images.ndim in (4, 5):
        labels = as_targets(labels, images, task)
        if len(labels) == len(images):
            return images, labels
    raise UsageError(
        "Leakage needs batches of (images, labels), with the channels before the sides of a picture or a volume."
    )
