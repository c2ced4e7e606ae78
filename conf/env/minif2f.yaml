# @package _global_
# Competition theorems in Lean 4 (miniF2F). It needs `rlexp install mathlib`, or env.project, or env.server.
env:
  type: lean
  card: {category: proof, needs: [sandbox, lean, mathlib], checked_against: third-party loaders only}
  path: cat-searcher/minif2f-lean4
  train_split: validation
  columns: {statement: formal_statement|statement}
  project: mathlib
  timeout: 120
  suggested: {max_tokens: 4096}
