"""Candidates from a diffusers pipeline."""

import os
from collections.abc import Sequence
from typing import Any, cast

import torch

from lightning_wgt.errors import UsageError, require_count
from lightning_wgt.evolution.generators.base import Generator, conform


class Diffusion(Generator):
    """A variation adds noise part of the way and denoises. The model must not have been trained on the private images.

    The denoising loop is run here, because img2img pipelines change sizes and fail on grey images and short runs.

    Args:
        model: A pipeline, its name or its folder. Unconditional, class-conditional (UNet or DiT), or text-to-image
            with a UNet and one text encoder, as in Stable Diffusion 1 and 2. Only safetensors weights are loaded.
        steps: Denoising steps from pure noise. A variation takes the share `scale` of them, and at least one.
        prompt: For a text-to-image model: one template in which `{}` is the class name, or a prompt for each class.
        labels: For a class-conditional model: its label for each class. By default 0, 1, 2 and so on.
        guidance: The weight of classifier-free guidance for prompts.
        batch_size: Images denoised at a time.
        device: By default the run's device.
    """

    is_slow = True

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
    ) -> None:
        require_count("steps", steps)
        require_count("batch_size", batch_size)
        self.model = os.fspath(model) if isinstance(model, str | os.PathLike) else model
        self.steps, self.prompt, self.labels, self.guidance = steps, prompt, labels, guidance
        self._batch_size, self._chosen_device = batch_size, device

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
        for part in (self._network, self._vae, getattr(pipeline, "text_encoder", None)):
            if part is not None:
                part.to(self._device).eval()
        self._scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
        config = cast(Any, self._network).config
        sides = [config.sample_size] * 2 if isinstance(config.sample_size, int) else list(config.sample_size)
        self._noise_shape = (config.in_channels, *sides)
        self._model_shape = self._noise_shape
        if self._vae is not None:
            factor = 2 ** (len(self._vae.config.block_out_channels) - 1)
            self._model_shape = (self._vae.config.in_channels, *(side * factor for side in sides))
        self._texts = self._encode_prompts(pipeline) if hasattr(pipeline, "text_encoder") else None
        self._labels = self._checked_labels(config.get("num_class_embeds") or config.get("num_embeds_ada_norm"))

    def _encode_prompts(self, pipeline: Any) -> torch.Tensor:
        """One row for each class, and last the empty prompt."""
        prompts = (
            [self.prompt.replace("{}", name) for name in self.classes] if isinstance(self.prompt, str) else self.prompt
        )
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
        noise = torch.randn(n, *self._noise_shape)
        return torch.cat([self._denoise(batch.to(self._device), 1.0, label) for batch in noise.split(self._batch_size)])

    @torch.no_grad()
    def vary(self, samples: torch.Tensor, scale: float) -> torch.Tensor:
        varied = []
        for batch in samples.split(self._batch_size):
            clean = (2 * conform(batch, self._model_shape) - 1).to(self._device)
            if self._vae is not None:
                latent = self._vae.encode(clean.to(self._vae.dtype)).latent_dist.mode()
                clean = latent.float() * self._vae.config.scaling_factor
            signal = self._signal_levels(scale)[1][0]
            noisy = signal**0.5 * clean + (1 - signal) ** 0.5 * torch.randn(clean.shape).to(clean)
            varied.append(self._denoise(noisy, scale, self.label))
        return torch.cat(varied)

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
        if self._vae is not None:
            sample = self._vae.decode((sample / self._vae.config.scaling_factor).to(self._vae.dtype)).sample
        return conform((sample.float().cpu() + 1) / 2, self.image_shape)

    def _predict(self, sample: torch.Tensor, time: int, label: int) -> torch.Tensor:
        def call(**condition: torch.Tensor) -> torch.Tensor:
            times = torch.full((len(sample),), time, device=self._device)
            output = self._network(sample.to(self._network.dtype), timestep=times, **condition).sample
            # A model that also predicts its variance has twice the channels.
            return output[:, : sample.shape[1]].float()

        if self._texts is not None:
            prompted, plain = (
                call(encoder_hidden_states=self._texts[row].expand(len(sample), -1, -1)) for row in (label, -1)
            )
            return plain + self.guidance * (prompted - plain)
        if self._labels is not None:
            return call(class_labels=torch.full((len(sample),), self._labels[label], device=self._device))
        return call()


def _load(name: str) -> Any:
    from diffusers import DiffusionPipeline

    try:
        return DiffusionPipeline.from_pretrained(name, use_safetensors=True)
    except Exception as error:  # The hub's client raises many unrelated types.
        raise UsageError(
            f"Cannot load the diffusion model {name!r} ({str(error).splitlines()[0]}). Give the name or the folder of "
            "a diffusers pipeline with safetensors weights. Text-to-image models need lightning-wgt[transformers]."
        ) from error
