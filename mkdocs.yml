site_name: trainlib
nav:
  - Tour: index.md
  - Estimators: estimators.md
  - Datasets: datasets.md
  - Tables: tables.md
  - Forecasting: forecasting.md
  - Training options: training.md
  - Before a long run: checking.md
  - Folds, seeds and grids: studies.md
  - Sessions and checkpoints: sessions.md
  - Forks and records: research.md
  - Guarantees and their limits: guarantees.md
  - Checkpoints for large models: large.md
  - GPUs and other devices: devices.md
  - Several processes: processes.md
  - Watching and comparing runs: watching.md
  - Export and trackers: export.md
  - Performance: performance.md
  - Tested on: tested.md
  - Examples: examples.md
  - Recipes: recipes.md
  - Coming from elsewhere: migrating.md
  - Checkpoint format: format.md
  - API reference: api.md
  - Architecture and contributing: architecture.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_overloads: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warnings: false
