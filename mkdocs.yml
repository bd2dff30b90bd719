site_name: safe_rl
site_description: Deploy a policy only when a high-confidence bound on its return clears a baseline
use_directory_urls: false # so that site/index.html opens without a server

theme:
  name: material
  font: false # no requests to a font service
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - The guarantee: guarantee.md
  - Guides:
      - SafePPO: safeppo.md
      - SafeLearner: safelearner.md
      - Training an agent: training.md
      - Learning from a live system: live.md
      - One file a day: daily.md
      - Constraints: constraints.md
      - Deploying SB3 models: deployment.md
      - From comparison to rollback: lifecycle.md
      - Models as policies: models.md
      - Environments: environments.md
      - From a log to a report: logs.md
      - Signing off on a trial: analysis.md
      - The record: record.md
  - Reference:
      - Commands: commands.md
      - How tables are read: tables.md
      - Methods: methods.md
      - Files: files.md
      - Changelog: changelog.md
  - API:
      - The gate: api/gate.md
      - Evaluation and bounds: api/evaluation.md
      - Episodes and envs: api/data.md
      - Policies: api/policies.md
      - Training: api/training.md
      - Deployment: api/deployment.md
  - Measurements:
      - Benchmarks: benchmarks.md
      - Audit: audit.md
      - The thesis, reproduced: thesis.md
  - Contributing: development.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
