# @package _global_
# SWE-bench Verified: 500 issues in Python repositories, for evaluation.
defaults: [swe, _self_]
env:
  path: SWE-bench/SWE-bench_Verified
  split: test
  card:
    category: code
    needs: [container, network]
    checked_against: the swebench 5.0.2 package
