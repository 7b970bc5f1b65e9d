# lightning-wgt fit --config dpsgd_wgt [--data.source PATH]
# DP-SGD at each of two sites, under WGT.
trainer:
  strategy: wgt
  devices: 2
  max_epochs: 15
  callbacks:
    - class_path: lightning_wgt.callbacks.DPSGD
      init_args:
        epsilon: 4.0
        delta: 1.0e-5
    - class_path: lightning_wgt.callbacks.Leakage
model:
  class_path: lightning_wgt.models.Classifier
  init_args:
    architecture: cnn
    lr: 0.005
data:
  class_path: lightning_wgt.ImageDataModule
  init_args:
    source: "embedded:digits"
    batch_size: 128
    partition: shuffled
