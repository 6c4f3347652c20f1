site_name: ensemble-plugins
theme: readthedocs
nav:
  - index.md
  - Tutorials:
      - tutorials/classification.md
      - tutorials/retrieval.md
      - tutorials/detection.md
  - Guides:
      - timm.md
      - multi-label.md
      - retrieval.md
      - mmdet.md
      - choosing.md
      - teachers.md
      - merging.md
      - deploying.md
      - gallery.md
      - face-detector.md
  - Evidence:
      - results.md
      - speed.md
      - methods.md
  - Reference:
      - cli.md
      - formats.md
      - splits.md
      - api.md
      - architecture.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            heading_level: 3
            merge_init_into_class: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
