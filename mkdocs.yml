# pip install '.[docs]' && mkdocs build --strict
site_name: jaximpute
site_description: Fill the gaps in time series and sparse curves, in JAX and Flax.
site_dir: build/site
use_directory_urls: false  # The built pages then open from the disk, with no server.
exclude_docs: /hooks/
watch: [jaximpute]

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the network. Pygments colours the code instead.
extra_css: [manual.css]

nav:
  - Start:
      - index.md
      - tutorial.md
      - how-to.md
      - faq.md
  - Tables:
      - tables.md
      - containers.md
      - files.md
      - large-tables.md
      - uncertainty.md
      - constraints.md
      - methods.md
  - Curves:
      - curves.md
  - Research:
      - training.md
      - studies.md
      - results.md
      - speed.md
      - st-impute.md
  - JAX:
      - layers.md
      - functional.md
      - scaling.md
      - architecture.md
  - Reference:
      - api/index.md
      - api/commands.md
      - api/tables.md
      - api/curves.md
      - api/errors.md
      - api/layers.md
      - api/models.md
      - api/training.md
      - api/data.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

hooks:
  - docs/hooks/commands.py
  - docs/hooks/repository_links.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/docstrings.py]
            docstring_options: {returns_multiple_items: false}
            docstring_section_style: list
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            show_root_heading: true
            show_bases: false
            show_labels: false
            show_source: false
