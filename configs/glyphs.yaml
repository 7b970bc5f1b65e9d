# lightning-wgt synthesize --config glyphs --data SOURCE --out DIR
# The published algorithm, for classes that are named by the sign that they show.
epsilon: 1
votes: counts
generator: glyphs
