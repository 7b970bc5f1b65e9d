"""Ready experiments, one YAML file each. The commands find them by name: `--config pe_wgt`."""
