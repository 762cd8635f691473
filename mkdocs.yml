site_name: pdecode
site_description: Exact parallel decoding of language models in JAX
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            heading_level: 2
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Guides:
      - guides/generating.md
      - guides/chats.md
      - guides/from-vllm.md
      - guides/command-line.md
      - guides/choosing.md
      - guides/speculative-decoding.md
      - guides/set-blocks.md
      - guides/diffusion.md
      - guides/certified-head.md
      - guides/skeletons.md
      - guides/structured-outputs.md
      - guides/tools.md
      - guides/engine.md
      - guides/server.md
      - guides/batch.md
      - guides/models.md
      - guides/own-model.md
      - guides/accelerators.md
      - guides/sharding.md
      - guides/rollouts.md
      - guides/tunix.md
      - guides/evaluation.md
  - Reference:
      - reference/generating.md
      - reference/jax.md
      - reference/engine.md
      - reference/batch.md
      - reference/models.md
      - reference/methods.md
      - reference/constraints.md
      - reference/training.md
      - reference/errors.md
      - reference/protocol.md
      - reference/formats.md
  - figures.md
  - Contributing:
      - contributing/architecture.md
      - contributing/extending.md
      - contributing/kernels.md
