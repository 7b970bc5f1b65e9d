# lightning-wgt fit --config dpsgd [--data.source PATH]
# The DP-SGD baseline.
trainer:
  devices: 1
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
    batch_size: 256
