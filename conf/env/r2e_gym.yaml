# @package _global_
# R2E-Gym's subset: about 4,600 issues in Python repositories, for training.
defaults: [swe, _self_]
env:
  path: R2E-Gym/R2E-Gym-Subset
  card:
    category: code
    needs: [container, network]
    checked_against: R2E-Gym's runtime/docker.py
