site_name: trl-modules
theme: readthedocs
nav:
  - index.md
  - discrete.md
  - continuous.md
  - memory.md
  - targets.md
  - plasticity.md
  - multi-agent.md
  - ensembles.md
  - scaling.md
  - migration.md
  - tutorials.md
  - performance.md
  - architecture.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
