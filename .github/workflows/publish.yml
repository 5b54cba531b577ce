name: Publish

on:
  workflow_dispatch:
    inputs:
      target:
        description: The Hub repo, as owner/name
        type: string
        required: true
      pull-request:
        description: The number of the pull request
        type: string
        required: true
      commit:
        description: The commit that was reviewed
        type: string
        required: true
      public:
        description: Make the repo public. Needed if it is public already
        type: boolean
        default: false
      skip-gate:
        description: Publish a model that failed the quality gate
        type: boolean
        default: false
  workflow_call:
    inputs:
      target:
        description: The Hub repo, as owner/name
        type: string
        required: true
      pull-request:
        description: The number of the pull request
        type: string
        required: true
      commit:
        description: The commit that was reviewed
        type: string
        required: true
      public:
        description: Make the repo public. Needed if it is public already
        type: boolean
        default: false
      skip-gate:
        description: Publish a model that failed the quality gate
        type: boolean
        default: false
    secrets:
      HF_TOKEN:
        description: A fine-grained Hugging Face token that may write to the target
        required: true

permissions: {}

jobs:
  publish:
    name: Publish the reviewed commit
    runs-on: ubuntu-latest
    timeout-minutes: 120
    concurrency:
      group: reap-hub-${{ inputs.target }}
      cancel-in-progress: false
    permissions:
      contents: read
    defaults:
      run:
        shell: bash
    steps:
      - name: Check out reap-hub, at the commit of this workflow
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: .reap-hub
          persist-credentials: false

      - name: Install reap-hub
        id: install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --constraint .reap-hub/constraints.txt ./.reap-hub
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Publish
        id: publish
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          TARGET: ${{ inputs.target }}
          PULL_REQUEST: ${{ inputs.pull-request }}
          COMMIT: ${{ inputs.commit }}
          PUBLIC: ${{ inputs.public }}
          SKIP_GATE: ${{ inputs.skip-gate }}
        run: |
          options=("--pr=$PULL_REQUEST" "--commit=$COMMIT")
          if [[ "$PUBLIC" == true ]]; then options+=(--public); fi
          if [[ "$SKIP_GATE" == true ]]; then options+=(--skip-gate); fi
          reap-hub publish "${options[@]}" -- "$TARGET" | tee --append "$GITHUB_STEP_SUMMARY"
