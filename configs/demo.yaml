# lightning-wgt compare --config demo --out DIR
# A quick comparison on the 5,000 embedded digits, which are too few for a smaller ε.
epsilon: 4
devices: 2
fid_images: 500
attack_seconds: 4
images: 10000
recipes:
  nonprivate: {epochs: 12}
  wgt: {epochs: 12}
  pe_wgt: {epochs: 6}
  dpsgd: {epochs: 12}
  dpsgd_wgt: {epochs: 12}
