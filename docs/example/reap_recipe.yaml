source: ibm-granite/granite-3.1-1b-a400m-instruct
revision: 0da7a48b0276d500ce5922fd2b33944091fc6c09
keep: 28
criterion: energy
calibration:
- sample
samples: 1024
max-length: 2048
seed: 42
eval-samples: 64
batch-tokens: 4096
