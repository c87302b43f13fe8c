site_name: shardflow
theme:
  name: material
  font: false  # so that the pages load nothing from elsewhere
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            members: false
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - install.md
  - concepts.md
  - troubleshooting.md
  - Guides:
      - guides/classification.md
      - guides/image-text.md
      - guides/pretraining.md
      - guides/fine-tuning.md
      - guides/speech-video.md
      - guides/cluster.md
      - porting.md
  - Making data: [writing.md, sources.md, views.md, tokens.md]
  - Reading it: [pipelines.md, decoders.md, mixing.md, storage.md, bad-samples.md]
  - Training on it: [loader.md, distributed.md, lanes.md, trainers.md, performance.md]
  - Reference: [api.md, formats.md, architecture.md, contributing.md]
