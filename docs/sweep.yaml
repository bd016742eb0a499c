# wandb sweep docs/sweep.yaml, then run the `wandb agent` command that it prints.
# Any flag of run-exp can be a parameter.
project: gptlab
method: bayes
run_cap: 30
metric:
  name: val/loss
  goal: minimize
parameters:
  lr:
    distribution: log_uniform_values
    min: 0.0005
    max: 0.02
  ffn:
    values: [gelu, swiglu]
  pos:
    values: [learned, rope]
  tie_embeddings:
    values: [true, false]
  betas:
    values: [[0.9, 0.99], [0.8, 0.95]]
command:
  - ${env}
  - run-exp
  - ${args}
