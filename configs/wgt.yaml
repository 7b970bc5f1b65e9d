# lightning-wgt fit --config wgt [--data.source PATH]
# WGT on real images, with each of two ranks holding half of the classes. It gives no privacy guarantee.
trainer:
  strategy: wgt
  devices: 2
  max_epochs: 10
  callbacks:
    - class_path: lightning_wgt.callbacks.Leakage
model:
  class_path: lightning_wgt.models.Classifier
  init_args:
    architecture: cnn
data:
  class_path: lightning_wgt.ImageDataModule
  init_args:
    source: "embedded:digits"
    partition: sorted
