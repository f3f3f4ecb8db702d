site_name: gradsan
theme: readthedocs
use_directory_urls: false
strict: true
hooks: [tools/site_hooks.py]
validation:
  anchors: warn
  unrecognized_links: warn
  omitted_files: warn
not_in_nav: kinds/*
nav:
  - index.md
  - graph-life-cycle.md
  - kinds.md
  - fixing.md
  - memory.md
  - gradients.md
  - comparing.md
  - distributed.md
  - recipes.md
  - limits.md
  - Reference: [command-line.md, python-api.md, json.md, performance.md]
  - For contributors: [plug-ins.md, architecture.md, contributing.md]
