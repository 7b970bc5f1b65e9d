# lightning-wgt compare --config demo --out DIR
# A quick comparison on the 5,000 embedded digits, which are too few for a smaller ε.
epsilon: 4
devices: 2
fid_images: 500
attack_seconds: 8
