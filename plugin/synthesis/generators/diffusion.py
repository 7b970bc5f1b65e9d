"""Candidates from a diffusers pipeline."""

import hashlib
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet
from lightning_wgt.errors import UsageError, notify, require_count
from lightning_wgt.files import make_folder
from lightning_wgt.privacy.statements import with_checksum
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.generators.base import Generator, conform, kept_tensor
from lightning_wgt.synthesis.generators.pool import Pool

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_PIXELS_IN_THE_AUTOENCODER = 2**18
_POOL_IMAGES_IN_A_FILE = 16


class Diffusion(Generator):
    """A diffusers pipeline as a generator. Its model must not have been trained on the private images.

    A variation adds noise part of the way and denoises. The steps are DDIM's on the model's own noise schedule, since
    a variation may start at any noise level. They are run here, because img2img pipelines change sizes and fail on grey
    images and short runs.

    It is slow, so give it a `pool`. A pipeline's safety checker is not run, so look at a release before you publish it.

    Args:
        model: A pipeline, its name or its folder. Unconditional, class-conditional (UNet or DiT), or text-to-image
            with a UNet and one text encoder, as in Stable Diffusion 1 and 2. Only safetensors weights are loaded.
        steps: Denoising steps from pure noise. A variation takes the share `scale` of them, and at least one.
        prompt: For a text-to-image model: one template in which `{}` is the class name, or a prompt for each class.
        labels: For a class-conditional model: its label for each class. By default 0, 1, 2 and so on.
        guidance: The weight of classifier-free guidance, for prompts and for a DiT's classes. As in diffusers, 1 or
            less follows the condition without guidance.
        batch_size: Images denoised at a time.
        device: By default the run's device.
        dtype: `"float16"` or `"bfloat16"` converts the model, which halves its memory. By default it stays as loaded.
        pool: Draw this many images once, for each class if the model is conditional, and keep them on disk for later
            runs. First candidates and early variations then come from those, and only late variations run the model.
        pool_dir: Where pools are kept. They are public. By default `lightning_wgt/pools` in torch's cache.
    """

    is_slow = denoises = True
    pool: int | None = None
    dtype: str | None = None

    def __init__(
        self,
        model: Any,
        steps: int = 20,
        *,
        prompt: str | Sequence[str] = "a photo of {}",
        labels: Sequence[int] | None = None,
        guidance: float = 3.0,
        batch_size: int = 32,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        pool: int | None = None,
        pool_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        require_count("steps", steps)
        require_count("batch_size", batch_size)
        self.model = os.fspath(model) if isinstance(model, str | os.PathLike) else model
        self.steps, self.prompt, self.labels, self.guidance = steps, prompt, labels, guidance
        self._batch_size, self._chosen_device = batch_size, device
        # A cache knows a generator by its attributes. These two are set only if given, so older caches still fit.
        if pool is not None:
            require_count("pool", pool, minimum=2)
            self.pool = pool
        if dtype is not None:
            self.dtype = str(dtype).removeprefix("torch.")
            if self.dtype not in _DTYPES:
                raise UsageError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
        self._pool_dir = Path(pool_dir or Path(torch.hub.get_dir()).parent / "lightning_wgt" / "pools")
        self._pools: list[Pool] = []
        self._checksum = ""

    @property
    def pools(self) -> list[Pool]:
        """The pool of each class, or none."""
        return self._pools

    @property
    def public_weights(self) -> str:
        """A folder's path may be private, so only a name on the hub is given."""
        is_named = isinstance(self.model, str) and not Path(self.model).exists()
        return with_checksum(self.model if is_named else "a diffusion model", self._checksum)

    @torch.no_grad()
    def prepare(self, classes: Sequence[str], image_shape: tuple[int, int, int], device: torch.device) -> None:
        from diffusers import DDIMScheduler

        super().prepare(classes, image_shape, device)
        self._device = torch.device(self._chosen_device or device)
        pipeline = _load(self.model) if isinstance(self.model, str) else self.model
        self._network: Any = getattr(pipeline, "unet" if hasattr(pipeline, "unet") else "transformer", None)
        self._vae: Any = getattr(pipeline, "vae", None)
        known = ("UNet2DModel", "UNet2DConditionModel", "DiTTransformer2DModel")
        has_other_parts = hasattr(pipeline, "text_encoder_2") or hasattr(pipeline, "vqvae")
        if type(self._network).__name__ not in known or has_other_parts:
            raise UsageError(
                f"Diffusion cannot run a {type(pipeline).__name__}. See its docstring for the kinds that it can."
            )
        parts = [
            part for part in (self._network, self._vae, getattr(pipeline, "text_encoder", None)) if part is not None
        ]
        self._checksum = self._checksum or _checksum_of(parts)
        for part in parts:
            # Such an autoencoder overflows in float16.
            keeps_its_type = part is self._vae and self.dtype == "float16" and self._vae.config.force_upcast
            torch.nn.Module.to(part, self._device, None if keeps_its_type else _DTYPES.get(self.dtype or "")).eval()
        self._scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
        _notify_of_unused_parts(pipeline)
        config = cast(Any, self._network).config
        sides = [config.sample_size] * 2 if isinstance(config.sample_size, int) else list(config.sample_size)
        self._noise_shape = (config.in_channels, *sides)
        self._model_shape = self._noise_shape
        if self._vae is not None:
            factor = 2 ** (len(self._vae.config.block_out_channels) - 1)
            self._model_shape = (self._vae.config.in_channels, *(side * factor for side in sides))
        self._texts = self._encode_prompts(pipeline) if hasattr(pipeline, "text_encoder") else None
        self._labels = self._checked_labels(config.get("num_class_embeds") or config.get("num_embeds_ada_norm"))
        self._null_label = config.get("num_embeds_ada_norm") if type(self._network).__name__ == known[2] else None
        self._try_a_whole_batch()
        self._pools = self._kept_pools(self.pool) if self.pool else []

    def _try_a_whole_batch(self) -> None:
        """One step on as many images as a run passes at once, so that too little memory shows before any spending."""
        try:
            with seeded(0):
                self._varied(torch.rand(self._batch_size, *self.image_shape), 1 / self.steps, 0)
        except RuntimeError as error:
            raise UsageError(
                f"The diffusion model failed on a batch of {self._batch_size}, before any budget was spent: "
                f"{str(error)[:200]}. If memory ran out, lower batch_size= or pass dtype='float16'."
            ) from error

    def _kept_pools(self, size: int) -> list[Pool]:
        conditions: Sequence[Any] = [None] * len(self.classes) if self._texts is None else self._prompts()
        conditions = self._labels or conditions
        pools: dict[Any, Pool] = {}
        for label, condition in enumerate(conditions):
            if condition in pools:
                continue
            schedule = self._scheduler.alphas_cumprod.tolist(), self._scheduler.config.prediction_type
            key = [self._checksum, schedule, self.steps, self.guidance, self.dtype, condition, list(self.image_shape)]
            make_folder(folder := self._pool_dir / hashlib.sha256(repr(key).encode()).hexdigest()[:16])
            parts = [
                kept_tensor(folder / f"{first}.safetensors", partial(self._pool_part, label, first))
                for first in progress(range(0, size, _POOL_IMAGES_IN_A_FILE), "Drawing a public pool")
            ]
            pools[condition] = Pool(ImageSet(torch.cat(parts)[:size].numpy(), np.zeros(size), ["public"]))
            pools[condition].prepare(self.classes, self.image_shape, self._device)
        return [pools[condition] for condition in conditions]

    def _pool_part(self, label: int, first: int) -> torch.Tensor:
        with seeded(first):
            return (self._drawn(label, _POOL_IMAGES_IN_A_FILE) * 255).round().byte()

    def _prompts(self) -> Sequence[str]:
        if isinstance(self.prompt, str):
            return [self.prompt.replace("{}", name) for name in self.classes]
        return self.prompt

    def _encode_prompts(self, pipeline: Any) -> torch.Tensor:
        """One row for each class, and last the empty prompt."""
        prompts = self._prompts()
        if len(prompts) != len(self.classes):
            raise UsageError(
                f"Diffusion has {len(prompts)} prompts for {len(self.classes)} classes. Give one for each."
            )
        tokens = pipeline.tokenizer([*prompts, ""], padding="max_length", truncation=True, return_tensors="pt")
        return pipeline.text_encoder(tokens.input_ids.to(self._device))[0]

    def _checked_labels(self, available: int | None) -> list[int] | None:
        if not available:
            return None
        labels = list(range(len(self.classes)) if self.labels is None else self.labels)
        if len(labels) != len(self.classes) or not all(0 <= label < available for label in labels):
            raise UsageError(
                f"The model has the labels 0 to {available - 1}. Give one for each class as Diffusion(labels=...)."
            )
        return labels

    def random(self, label: int, n: int) -> torch.Tensor:
        return self._pools[label].random(label, n) if self._pools else self._drawn(label, n)

    def _drawn(self, label: int, n: int) -> torch.Tensor:
        noise = torch.randn(n, *self._noise_shape)
        return torch.cat([self._denoise(batch.to(self._device), 1.0, label) for batch in noise.split(self._batch_size)])

    def vary(self, samples: torch.Tensor, scale: float) -> torch.Tensor:
        return self._varied(samples, scale, self.label)

    @torch.no_grad()
    def _varied(self, samples: torch.Tensor, scale: float, label: int) -> torch.Tensor:
        varied = []
        for batch in samples.split(self._batch_size):
            clean = (2 * conform(batch, self._model_shape) - 1).to(self._device)
            if self._vae is not None:
                latents = [self._vae.encode(part).latent_dist.mode() for part in self._for_the_autoencoder(clean)]
                clean = torch.cat(latents).float() * self._vae.config.scaling_factor
            signal = self._signal_levels(scale)[1][0]
            noisy = signal**0.5 * clean + (1 - signal) ** 0.5 * torch.randn(clean.shape).to(clean)
            varied.append(self._denoise(noisy, scale, label))
        return torch.cat(varied)

    def _for_the_autoencoder(self, batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """It works at full size, and takes most of a gigabyte for one image of 512 pixels a side."""
        at_a_time = max(1, _PIXELS_IN_THE_AUTOENCODER // (self._model_shape[1] * self._model_shape[2]))
        return batch.to(self._vae.dtype).split(at_a_time)

    def _signal_levels(self, scale: float) -> tuple[list[int], list[float]]:
        """The timesteps from `scale` down, and ᾱ at each of them and at the clean end."""
        levels = self._scheduler.alphas_cumprod
        times = torch.linspace(scale * (len(levels) - 1), 0, max(1, round(scale * self.steps)) + 1)[:-1].round().long()
        return times.tolist(), [*levels[times].clamp(1e-8, 1 - 1e-8).tolist(), 1.0]

    @torch.no_grad()
    def _denoise(self, sample: torch.Tensor, scale: float, label: int) -> torch.Tensor:
        """DDIM. The scheduler's own steps are evenly spaced over the whole range, so they cannot start at any scale."""
        times, levels = self._signal_levels(scale)
        for time, now, following in zip(times, levels, levels[1:], strict=False):
            output = self._predict(sample, time, label)
            clean = {
                "epsilon": (sample - (1 - now) ** 0.5 * output) / now**0.5,
                "v_prediction": now**0.5 * sample - (1 - now) ** 0.5 * output,
                "sample": output,
            }[self._scheduler.config.prediction_type]
            clean = clean.clamp(-1, 1) if self._vae is None else clean
            noise = (sample - now**0.5 * clean) / (1 - now) ** 0.5
            sample = following**0.5 * clean + (1 - following) ** 0.5 * noise
        images: Any = [sample]
        if self._vae is not None:
            latents = self._for_the_autoencoder(sample / self._vae.config.scaling_factor)
            images = (self._vae.decode(part).sample for part in latents)
        return torch.cat([conform((part.float().cpu() + 1) / 2, self.image_shape) for part in images])

    def _predict(self, sample: torch.Tensor, time: int, label: int) -> torch.Tensor:
        def call(**condition: torch.Tensor) -> torch.Tensor:
            times = torch.full((len(sample),), time, device=self._device)
            output = self._network(sample.to(self._network.dtype), timestep=times, **condition).sample
            # A model that also predicts its variance has twice the channels.
            return output[:, : sample.shape[1]].float()

        conditions: list[dict[str, torch.Tensor]] = [{}]
        if self._texts is not None:
            rows = (self._texts[row].expand(len(sample), -1, -1) for row in (label, -1))
            conditions = [{"encoder_hidden_states": row.to(self._network.dtype)} for row in rows]
        elif self._labels is not None:
            numbers = [number for number in (self._labels[label], self._null_label) if number is not None]
            conditions = [{"class_labels": torch.full((len(sample),), n, device=self._device)} for n in numbers]
        if len(conditions) == 1 or self.guidance <= 1:
            return call(**conditions[0])
        conditioned, plain = (call(**condition) for condition in conditions)
        return plain + self.guidance * (conditioned - plain)


def _checksum_of(parts: Sequence[torch.nn.Module]) -> str:
    """A pipeline has many files or none, so this is over the bytes of its tensors, in the order of their names."""
    digest = hashlib.sha256()
    for part in parts:
        for _, tensor in sorted(part.state_dict().items()):
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _notify_of_unused_parts(pipeline: Any) -> None:
    if (scheduler := type(pipeline.scheduler).__name__) not in ("DDIMScheduler", "DDPMScheduler"):
        notify(
            f"Diffusion takes DDIM steps on the model's noise schedule, and not those of its {scheduler}, because a "
            "variation must start at any noise level."
        )
    if getattr(pipeline, "safety_checker", None) is not None:
        notify("Diffusion does not run the pipeline's safety checker. Look at the release before you publish it.")


def _load(name: str) -> Any:
    from diffusers import DiffusionPipeline

    try:
        return DiffusionPipeline.from_pretrained(name, use_safetensors=True)
    except Exception as error:  # The hub's client raises many unrelated types.
        raise UsageError(
            f"Cannot load the diffusion model {name!r} ({str(error).splitlines()[0]}). Give the name or the folder of "
            "a diffusers pipeline with safetensors weights. Text-to-image models need pip install transformers."
        ) from error
