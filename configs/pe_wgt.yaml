# lightning-wgt fit --config pe_wgt [--data.source PATH]
# WGT on differentially private synthetic images.
trainer:
  strategy: wgt
  devices: 2
  max_epochs: 3
  callbacks:
    - class_path: lightning_wgt.callbacks.FID
    - class_path: lightning_wgt.callbacks.Leakage
model:
  class_path: lightning_wgt.models.Classifier
  init_args:
    architecture: cnn
    label_smoothing: 0.1
data:
  class_path: lightning_wgt.PEDataModule
  init_args:
    source: "embedded:digits"
    epsilon: 4.0
    delta: 1.0e-5
