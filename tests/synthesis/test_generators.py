"""Generators and embedders, with small randomly initialised models of the real classes."""

import json

import diffusers
import pytest
import torch
import transformers
from support import bars, weights_of

from lightning_wgt import Diffusion, Gaussian, Glyphs, Notice, Pool, UsageError, Warp, synthesize
from lightning_wgt.synthesis.generators import diffusion
from lightning_wgt.synthesis.spaces.embedders import build_embedder

CPU = torch.device("cpu")
BLOCKS = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}


def unconditional(**options):
    unet = diffusers.UNet2DModel(
        8, down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2, **BLOCKS, **options
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def autoencoder():
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **BLOCKS
    )


def class_conditional_transformer():
    transformer = diffusers.DiTTransformer2DModel(
        2, 4, in_channels=4, out_channels=8, num_layers=1, sample_size=4, num_embeds_ada_norm=3
    )
    return diffusers.DiTPipeline(transformer, autoencoder(), diffusers.DDIMScheduler())


def text_to_image(folder):
    letters = [*"abcdefghijklmnopqrstuvwxyz01"]
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    (folder / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    config = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    unet = diffusers.UNet2DConditionModel(
        4, down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"], up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        cross_attention_dim=8, attention_head_dim=2, **BLOCKS,
    )  # fmt: skip
    return diffusers.StableDiffusionPipeline(
        autoencoder(),
        transformers.CLIPTextModel(config),
        transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=24),
        unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        None,
        None,
        requires_safety_checker=False,
    )


def prepared(generator, shape=(1, 28, 28)):
    generator.prepare(["0", "1"], shape, CPU)
    return generator


@pytest.mark.parametrize(
    "make", [Warp, Glyphs, Gaussian, lambda: Pool(bars((60, 60, 60))), lambda: Diffusion(unconditional(), 4)]
)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 10, 14)])
def test_variations_keep_the_shape_and_grow_with_the_scale(make, shape):
    generator = prepared(make(), shape)
    samples = generator.random(1, 24)
    small, large = (generator.render(generator.vary(samples, scale)) for scale in (0.01, 1.0))
    images = generator.render(samples)
    for batch in (images, small, large):
        assert batch.shape == (24, *shape)
        assert 0 <= batch.min() < batch.max() <= 1
    assert 0 < (small - images).norm() < (large - images).norm()


def test_denoising_is_that_of_diffusers_own_ddim():
    pipeline = unconditional()
    generator, noise = prepared(Diffusion(pipeline, 10), (3, 8, 8)), torch.randn(2, 3, 8, 8)
    scheduler, sample = diffusers.DDIMScheduler(timestep_spacing="trailing"), noise
    scheduler.set_timesteps(10)
    with torch.no_grad():
        for time in scheduler.timesteps:
            sample = scheduler.step(
                pipeline.unet(sample, time).sample, time, sample, use_clipped_model_output=True
            ).prev_sample
    assert (generator._denoise(noise, 1.0, 0) - (sample + 1) / 2).abs().mean() < 0.01


@pytest.mark.parametrize("kind", ["unet", "transformer", "text"])
def test_conditional_pipelines_follow_the_class(tmp_path, kind):
    makers = {
        "unet": lambda: unconditional(num_class_embeds=2),
        "transformer": class_conditional_transformer,
        "text": lambda: text_to_image(tmp_path),
    }
    generator, drawn = prepared(Diffusion(makers[kind](), 3)), []
    for label in (0, 1, 1):
        torch.manual_seed(0)
        generator.label = label
        drawn.append(torch.cat([generator.random(label, 2), generator.vary(torch.zeros(2, 1, 28, 28), 0.7)]))
    assert drawn[1].equal(drawn[2])
    assert ((drawn[0] - drawn[1]).flatten(1).norm(dim=1) > 0).all()


@pytest.mark.parametrize("votes", ["counts", "guided"])
def test_grey_28_pixel_images_from_a_colour_model_in_a_folder(tmp_path, votes):
    unconditional().save_pretrained(tmp_path / "model")
    release = synthesize(bars(side=28), 5.0, generator=Diffusion(tmp_path / "model", steps=1), votes=votes, rounds=2)
    assert release[0][0].shape == (1, 28, 28)
    release.save(tmp_path / "release")
    assert str(tmp_path) not in (tmp_path / "release/release.json").read_text()


def test_diffusion_refuses_what_it_cannot_run(tmp_path):
    unconditional().save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(UsageError, match="safetensors"):
        prepared(Diffusion(tmp_path / "pickled"))
    with pytest.raises(UsageError, match="labels 0 to 0"):
        prepared(Diffusion(unconditional(num_class_embeds=1)))


@pytest.mark.parametrize("kind", ["transformer", "text"])
@pytest.mark.parametrize("guidance", [0, 1, 4])
def test_guidance_gives_what_the_pipeline_itself_gives(tmp_path, kind, guidance):
    pipeline = text_to_image(tmp_path) if kind == "text" else class_conditional_transformer()
    if kind == "transformer":  # This pipeline takes 1,000 for the null class, whatever its model has.
        config = {**pipeline.transformer.config, "num_embeds_ada_norm": 1000}
        pipeline.transformer = diffusers.DiTTransformer2DModel.from_config(config)
    pipeline.scheduler = diffusers.DDIMScheduler(
        timestep_spacing="trailing", clip_sample=False, steps_offset=1, beta_end=0.002
    )
    generator = prepared(Diffusion(pipeline, 1, prompt="{}", guidance=guidance), (3, 8, 8))
    asked = {"prompt": "1"} if kind == "text" else {"class_labels": [1]}
    torch.manual_seed(0)
    (expected,) = pipeline(**asked, guidance_scale=guidance, num_inference_steps=1, output_type="np").images
    torch.manual_seed(0)
    torch.testing.assert_close(generator.random(1, 1)[0].permute(1, 2, 0), torch.tensor(expected), atol=1e-4, rtol=0)


def test_a_scheduler_or_safety_checker_that_goes_unused_is_noticed(tmp_path):
    pipeline = text_to_image(tmp_path)
    pipeline.scheduler, pipeline.safety_checker = diffusers.EulerDiscreteScheduler(), torch.nn.Identity()
    with pytest.warns(Notice, match="EulerDiscreteScheduler"), pytest.warns(Notice, match="safety checker"):
        prepared(Diffusion(pipeline, 1))


def test_a_latent_model_runs_in_half_precision_and_decodes_a_few_images_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(diffusion, "_PIXELS_IN_THE_AUTOENCODER", 3 * 8 * 8)
    pipeline, seen = text_to_image(tmp_path), set()
    for part in (pipeline.vae.encoder, pipeline.vae.decoder):
        part.register_forward_pre_hook(lambda _, inputs: seen.add((len(inputs[0]), inputs[0].dtype)))
    images = prepared(Diffusion(pipeline, 2, dtype="bfloat16", batch_size=7)).random(0, 7)
    assert seen == {(3, torch.bfloat16), (1, torch.bfloat16)}
    assert (images.dtype, bool(images.std() > 0)) == (torch.float32, True)


def test_too_little_memory_for_a_whole_batch_shows_before_any_spending(tmp_path):
    def run_out(_, inputs):
        if len(inputs[0]) > 8:
            raise torch.OutOfMemoryError("out of memory")

    pipeline = unconditional()
    pipeline.unet.register_forward_pre_hook(run_out)
    with pytest.raises(UsageError, match="lower batch_size"):
        synthesize(bars(), 1.0, generator=Diffusion(pipeline), cache_dir=tmp_path / "cache")
    assert not (tmp_path / "cache/ledger.jsonl").exists()


def counting(pipeline):
    passed = []
    pipeline.unet.register_forward_pre_hook(lambda _, inputs: passed.append(len(inputs[0])))
    return passed


def test_a_pool_is_drawn_once_for_each_model_and_condition(tmp_path):
    def pools(pipeline, size):
        generator = prepared(Diffusion(pipeline, 2, batch_size=4, pool=size, pool_dir=tmp_path))
        return torch.stack([pool._images.take(range(size)) for pool in generator.pools])

    pipeline, trial = unconditional(num_class_embeds=2), 4
    passed = counting(pipeline)
    first = pools(pipeline, 16)
    assert (sum(passed), first[0].equal(first[1])) == (trial + 2 * 16 * 2, False)
    passed.clear()
    assert (pools(pipeline, 16).equal(first), sum(passed)) == (True, trial)
    next(tmp_path.glob("*/0.safetensors")).write_bytes(b"cut short")
    assert pools(pipeline, 20)[:, :16].equal(first)
    assert not pools(unconditional(num_class_embeds=2), 16).equal(first)


def test_with_a_pool_only_the_last_round_runs_the_model(tmp_path):
    generator, scales = Diffusion(unconditional(), 2, pool=16, pool_dir=tmp_path), []
    vary = generator.vary
    generator.vary = lambda samples, scale: scales.append(scale) or vary(samples, scale)
    synthesize(bars(), 5.0, generator=generator, votes="counts", rounds=8, population=4, scales=[0.1, 0.2, 0.3])
    assert scales.count(0.3) == 2, "once for each class"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unet", "transformer", "text"])
def test_with_networks_a_model_supplies_the_start_and_one_late_variation(tmp_path, kind):
    makers = {
        "unet": unconditional,
        "transformer": class_conditional_transformer,
        "text": lambda: text_to_image(tmp_path),
    }
    generator, varied = Diffusion(makers[kind](), 2, pool=4, pool_dir=tmp_path / "pools"), []
    vary = generator.vary
    generator.vary = lambda samples, scale: varied.append((len(samples), scale)) or vary(samples, scale)
    network = f"test_resnet={weights_of('test_resnet', tmp_path)}"
    release = synthesize(bars((200, 200)), 8.0, pretrained=network, generator=generator, population=3, steps=4)
    assert varied.count((3, 0.05)) == 2
    assert "a diffusion model (SHA-256 " in release.statement


def test_a_user_s_own_generator_and_embedder():
    class Stripes:
        def random(self, label, n):
            return torch.rand(n, 1, 12, 1).expand(-1, -1, -1, 12)

        def vary(self, samples, scale):
            return (samples + scale * torch.randn(len(samples), 1, 12, 1) / 3).clamp(0, 1)

    release = synthesize(
        bars((300, 300)), 10.0, generator=Stripes(), embedder=lambda x: x.mean(dim=3), votes="counts", insecure_seed=0
    )
    for label, row in ((0, 1), (1, 5)):
        assert int(release.take((release.labels == label).nonzero()[0]).mean(dim=(0, 1, 3)).argmax()) in (row, row + 1)


def test_a_hugging_face_vision_model_in_a_folder_embeds(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, image_size=32
    )
    transformers.ViTModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    assert build_embedder(str(tmp_path), (1, 12, 12), CPU)(torch.rand(3, 1, 12, 12)).shape == (3, 8)
