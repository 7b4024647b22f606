site_name: zeroload
use_directory_urls: false  # So that site/index.html opens without a server.
hooks: [scripts/mkdocs_hooks.py]

nav:
  - README.md
  - docs/quick-start.md
  - docs/unchanged-scripts.md
  - docs/recipes.md
  - Topics:
      - docs/loading.md
      - docs/saving.md
      - docs/resuming.md
      - docs/history.md
      - docs/damage.md
      - docs/second-model.md
      - docs/inference-engines.md
      - docs/sharded-checkpoints.md
      - docs/deepspeed-checkpoints.md
      - docs/frameworks.md
      - docs/quantized.md
      - docs/fsdp.md
      - docs/clusters.md
      - docs/object-stores.md
      - docs/layouts.md
  - Reference:
      - docs/api.md
      - docs/command-line.md
      - docs/errors.md
      - docs/formats.md
      - docs/glossary.md
      - docs/benchmarks.md
      - docs/scale.md
      - CHANGELOG.md
  - Development:
      - docs/how-it-works.md
      - CONTRIBUTING.md

theme:
  name: material
  font: false  # Its fonts would come from the internet.
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The source is only read, so the build imports neither torch nor DeepSpeed.
            docstring_section_style: list
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
