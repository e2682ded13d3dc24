site_name: keras-fused
strict: true
theme: readthedocs
hooks: [docs/figures.py]
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn

nav:
  - User guide:
      - index.md
      - install.md
      - fuse.md
      - memory.md
      - differences.md
      - transformers.md
      - layers.md
      - backends.md
      - pytorch.md
      - distributed.md
      - performance.md
      - troubleshooting.md
      - api.md
  - Internals:
      - architecture.md
      - convolution.md
      - memory_bound.md
      - sample_norms.md
      - attention.md
      - testing.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
