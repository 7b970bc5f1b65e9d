# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_wgt.WGTStrategy
    init_args:
      topology: one_peer_exponential
      decay:
        class_path: lightning_wgt.PowerDecay
        init_args:
          exponent: 0.2
          delay: 1.0
      timeout: 0:30:00
      mixing: auto
      step_sizes: null
      site_weights: equal
      wire_bits: 32
      seed: null
      adam_correction: true
      start_method: null
      process_group_backend: null
      find_unused_parameters: true
      cluster_environment: null
      checkpoint_io: null
  devices: 1
  num_nodes: 1
  precision: null
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: logs
      name: lightning_logs
      version: null
      prefix: ''
      flush_logs_every_n_steps: 100
  callbacks:
  - class_path: lightning_wgt.callbacks.leakage.Leakage
    init_args:
      step: 30
      seconds: 1.0
      max_images: 64
      membership_images: 5000
      reference_models: 0
      held_out: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_wgt.models.Classifier
  init_args:
    architecture: lenet
    num_classes: null
    image_shape: null
    optimizer: adam
    lr: null
    weight_decay: 0.0
    schedule: cosine
    label_smoothing: 0.0
    group_norm: false
data:
  class_path: lightning_wgt.PEDataModule
  init_args:
    source: scans.npz
    epsilon: 4.0
    delta: 1.0e-05
    batch_size: 64
    cache_dir: null
    sites: false
    size: null
    channels: null
    classes: null
    intensity_range: null
    groups: null
    generator:
      class_path: lightning_wgt.evolution.generators.warp.Warp
    embedder: null
    votes: counts
    rounds: 1
    method:
      images: 40
    val_fraction: 0.05
    test_fraction: 0.2
    train_transform: null
    num_workers: 0
    insecure_seed: null
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
