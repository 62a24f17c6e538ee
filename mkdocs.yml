site_name: fl_experiments
site_description: Federated-learning experiments on PyTorch, configured by Hydra
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
exclude_docs: "*.py"
extra_css: [site.css]
hooks: [docs/formulas.py]
theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
  - toc: {permalink: true}
nav:
  - Home: index.md
  - tutorial.md
  - faq.md
  - Guides:
      - data.md
      - splits.md
      - runs.md
      - sweeps.md
      - report.md
      - python.md
      - algorithms.md
      - training.md
      - extending.md
      - privacy.md
      - robustness.md
      - time.md
      - vision.md
      - sequences.md
      - language.md
      - pretrained.md
      - hardware.md
  - Studies:
      - Published figures: results.md
      - leaderboard.md
      - studies.md
      - speed.md
  - Reference:
      - Config keys: config.md
      - Python names: reference.md
      - architecture.md
