"""All of Private Evolution that touches private images. The rest of it gets only noisy answers.

`running` opens a `site`, whose `voters` embed the images. `terms` clips each image's part of an answer, `sums` clips
each patient's, and `voters` passes the sum through a `Mechanism`.
"""
