source: source
ratio: 0.25
criterion: reap
calibration:
- rows.jsonl
samples: 1024
max-length: 64
seed: 42
eval-samples: 8
no-eval: true
max-shard-size: 100000
batch-tokens: 4096
