site_name: rllib_masked_trading
site_description: Action masking for Ray RLlib, and trading agents that obey an account's rules
use_directory_urls: false  # so that site/index.html also opens from the disk
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source-*.md
hooks: [docs/hooks.py]  # adds the README, the changelog, linked files and the docstrings
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences: [{name: mermaid, class: mermaid}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is read, so neither Ray nor torch is imported
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            line_length: 76
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - Trading:
          - trade-your-bars.md
          - walk-forward.md
          - trading-costs.md
          - trade-a-book.md
          - trade-futures.md
          - paper-trading.md
      - Any env:
          - mask-your-env.md
          - fast-env.md
      - Scaling up:
          - run-on-a-cluster.md
  - Reference:
      - glossary.md
      - settings.md
      - Markets:
          - data.md
          - calendars.md
          - features.md
          - rules.md
          - size.md
          - costs.md
          - book.md
          - futures.md
      - Learning:
          - training.md
          - learning.md
          - algorithms.md
          - networks.md
          - retraining.md
      - Evidence:
          - backtest.md
          - report.md
          - tuning.md
          - leaks.md
      - Masks and envs:
          - masking.md
          - envs.md
          - compiled-env.md
          - tours.md
          - job-shop.md
      - Operation:
          - live.md
          - brokers.md
          - live-accounts.md
          - serving.md
          - scaling.md
          - cluster.md
  - Python API: api.md
  - Project:
      - benchmarks.md
      - architecture.md
      - changelog.md
