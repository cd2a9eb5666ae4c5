output: ???
steps: 30
nodes: 2
trainer:
  lr: 0.001
  save_every: 4
rollout:
  prompts: 8
  samples: 4
  # Stands for a larger model's time to generate.
  latency: 0.2
