site_name: lm-datamodules
site_description: Exact, sharded, resumable language-model data and perplexity for PyTorch Lightning
site_dir: build/site
use_directory_urls: false # so that the site also opens from a folder

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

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
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - How to:
      - own-data.md
      - filters.md
      - stages.md
      - distributed.md
      - steering.md
      - token-files.md
      - buckets.md
      - chat.md
      - prompts.md
      - perplexity.md
      - comparing.md
      - tasks.md
      - loops.md
      - export.md
      - overlap.md
      - cache.md
      - migrating.md
      - adding-a-corpus.md
  - Reference:
      - api.md
      - glossary.md
      - command-line.md
      - corpora.md
      - file-formats.md
      - arguments.md
      - chunking.md
      - slices.md
      - formats.md
  - Background:
      - performance.md
      - sizing.md
      - architecture.md
      - changelog.md
