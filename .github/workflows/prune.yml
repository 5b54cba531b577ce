name: Prune

on:
  workflow_dispatch:
    inputs:
      source:
        description: The model to prune, as owner/name. May be left to the recipe
        type: string
      target:
        description: The Hub repo that gets the pull request, as owner/name
        type: string
        required: true
      recipe:
        description: The path of a recipe file in the calling repository
        type: string
      options:
        description: Options of reap-hub push, such as --ratio 0.25
        type: string
      trust-remote-code:
        description: Run the source's Python code, on a machine that holds the write token
        type: boolean
        default: false
  workflow_call:
    inputs:
      source:
        description: The model to prune, as owner/name. May be left to the recipe
        type: string
      target:
        description: The Hub repo that gets the pull request, as owner/name
        type: string
        required: true
      recipe:
        description: The path of a recipe file in the calling repository
        type: string
      options:
        description: Options of reap-hub push, such as --ratio 0.25
        type: string
      trust-remote-code:
        description: Run the source's Python code, on a machine that holds the write token
        type: boolean
        default: false
    secrets:
      HF_TOKEN:
        description: A fine-grained Hugging Face token that may write to the target
        required: true
    outputs:
      url:
        description: The link to the pull request
        value: ${{ jobs.prune.outputs.url }}
      pull-request:
        description: The number of the pull request
        value: ${{ jobs.prune.outputs.pull-request }}
      commit:
        description: The commit to review
        value: ${{ jobs.prune.outputs.commit }}
      passed:
        description: Whether the model passed the quality gate, or null if it was not evaluated
        value: ${{ jobs.prune.outputs.passed }}

permissions: {}

jobs:
  prune:
    name: Prune and open a pull request
    # A caller's event counts here, so no push or pull request can reach the GPU runner.
    if: github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 7200
    concurrency:
      group: reap-hub-${{ inputs.target }}
      cancel-in-progress: false
    permissions:
      contents: read
    defaults:
      run:
        shell: bash
    outputs:
      url: ${{ steps.result.outputs.url }}
      pull-request: ${{ steps.result.outputs.pull-request }}
      commit: ${{ steps.result.outputs.commit }}
      passed: ${{ steps.result.outputs.passed }}
    env:
      SOURCE: ${{ inputs.source }}
      TARGET: ${{ inputs.target }}
    steps:
      - name: Check out the calling repository
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false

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

      - name: Check the GPU
        id: gpu
        shell: python
        run: |
          import sys

          import torch

          if not torch.cuda.is_available():
              sys.exit("error: PyTorch sees no GPU. Check this runner's driver with nvidia-smi.")
          torch.ones(1, device="cuda").sum().item()
          print(torch.cuda.get_device_name())

      - name: Read the options
        id: options
        shell: python
        env:
          RECIPE: ${{ inputs.recipe }}
          OPTIONS: ${{ inputs.options }}
          TRUST_REMOTE_CODE: ${{ inputs.trust-remote-code }}
        # Split as a shell would, but with nothing expanded or run.
        run: |
          import os
          import shlex
          import sys
          from pathlib import Path

          from reap_hub.errors import ReapHubError
          from reap_hub.recipe import Recipe

          recipe = os.environ["RECIPE"]
          try:
              words = shlex.split(os.environ["OPTIONS"])
              recipe_trusts = bool(recipe) and Recipe.load(Path(recipe)).trust_remote_code
          except (ValueError, ReapHubError) as error:
              sys.exit(f"error: Cannot read the options: {error}")
          flags = {word.partition("=")[0] for word in words}
          if taken := sorted(flags & {"--config", "--outputs", "--work-dir", "--"}):
              sys.exit(f"error: The workflow sets {taken[0]} itself. Leave it out of the options.")
          if os.environ["TRUST_REMOTE_CODE"] == "true":
              words.append("--trust-remote-code")
          elif recipe_trusts or "--trust-remote-code" in flags:
              sys.exit("error: Remote code can read the token. To allow it, set trust-remote-code.")
          if recipe:
              words.append(f"--config={recipe}")
          Path(os.environ["RUNNER_TEMP"], "options").write_text("".join(f"{w}\0" for w in words))

      - name: Print the plan
        id: plan
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          mapfile -d '' options < "$RUNNER_TEMP/options"
          reap-hub plan "${options[@]}" -- ${SOURCE:+"$SOURCE"}

      - name: Prune and open the pull request
        id: push
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          WORK_DIR: ${{ vars.REAP_HUB_WORK_DIR }}
        # The work folder outlives the checkout, so a job that is run again resumes.
        # With exec, cancelling the job reaches reap-hub.
        run: |
          mapfile -d '' options < "$RUNNER_TEMP/options"
          exec reap-hub push --review --outputs "$RUNNER_TEMP/outputs" \
            --work-dir "${WORK_DIR:-$HOME/.cache/reap-hub}" \
            "${options[@]}" -- ${SOURCE:+"$SOURCE"} "$TARGET"

      - name: Show the card and set the outputs
        id: result
        # A model that failed the quality gate fails the job, and still has a card to review.
        if: ${{ !cancelled() && steps.push.outcome != 'skipped' }}
        shell: python
        run: |
          import json
          import os
          import sys
          from pathlib import Path

          from huggingface_hub.repocard import REGEX_YAML_BLOCK

          folder = Path(os.environ["RUNNER_TEMP"], "outputs")
          if not (folder / "result.json").exists():
              sys.exit()
          result = json.loads((folder / "result.json").read_bytes())
          outputs = {
              "url": result["location"],
              "pull-request": result["pull_request"] or "",
              "commit": result["commit"],
              "passed": json.dumps(result["passed"]),
              "artifact": "reap-" + os.environ["TARGET"].replace("/", "--"),
          }
          with open(os.environ["GITHUB_OUTPUT"], "a") as file:
              file.writelines(f"{name}={value}\n" for name, value in outputs.items())
          card = REGEX_YAML_BLOCK.sub("", (folder / "README.md").read_text("utf-8"), count=1)
          summary = f"Review commit `{result['commit']}` at {result['location']}\n\n{card}"
          # GitHub drops a summary of more than 1 MiB.
          summary = summary.encode()[:1_000_000].decode(errors="ignore")
          Path(os.environ["GITHUB_STEP_SUMMARY"]).write_text(summary, "utf-8")

      - name: Keep the card and the report
        if: ${{ !cancelled() && steps.result.outputs.artifact }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: ${{ steps.result.outputs.artifact }}
          path: ${{ runner.temp }}/outputs
          overwrite: true
