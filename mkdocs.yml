site_name: fusedopt
site_description: Write an optimizer as a few lines of math, and run it as one fused kernel.
site_dir: build/manual
theme:
  name: readthedocs
  highlightjs: true
nav:
  - Start:
      - index.md
      - tutorial.md
  - Training:
      - pytorch.md
      - frameworks.md
      - arrays.md
      - catalogue.md
      - memory.md
      - precision.md
      - checkpoints.md
      - gpu.md
      - devices.md
      - opencl.md
      - migrating.md
  - Your own rule:
      - rules.md
      - matrices.md
      - debugging.md
  - Reference:
      - api.md
      - command-line.md
      - limits.md
      - performance.md
  - Inside:
      - architecture.md
      - extending.md
hooks:
  - tools/manual.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            heading_level: 2
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            members_order: source
validation:
  anchors: warn
  unrecognized_links: warn
