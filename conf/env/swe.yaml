# @package _global_
# Rows of R2E-Gym or SWE-bench, each with an image. Set env.path.
defaults: [harbor, _self_]
env:
  type: swe
