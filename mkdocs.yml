site_name: hpcsim
site_description: CMB B modes and the global 21-cm signal, from simulated skies to your own data
site_dir: build/docs
exclude_docs: hooks/
extra_css: [style.css]

# The site opens from the disk, and loads nothing from the network. Search would need a script from a CDN there.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks/root_pages.py, docs/hooks/keys.py, docs/hooks/equations.py]

plugins:
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            group_by_category: false
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Home: index.md
  - Tutorials:
      - From maps to r: tutorial-bmode.md
      - From a spectrum to a verdict: tutorial-21cm.md
  - How to:
      - Install: install.md
      - Run a job: jobs.md
      - Use your own maps: own-data.md
      - Use cut skies and splits: cut-skies.md
      - Use your own spectra: own-spectra.md
      - Write your own parts: parts.md
      - Work from Python: python.md
      - Run on a cluster: cluster.md
  - B-mode methods:
      - The robust estimator: robust.md
      - Cross-spectra: cross-spectra.md
      - The random Galaxies: galaxies.md
      - The ILCs and the paper's network: bmode.md
  - 21-cm methods:
      - Models, jobs and results: global21.md
      - The paper's recipe: global21-paper.md
      - The robust estimator: global21-robust.md
      - The verdict: verdict.md
      - Drift scans: drift.md
  - Reference:
      - Glossary: glossary.md
      - Job keys: keys.md
      - Scores: scores.md
      - Python reference: api.md
      - The run folder: format.md
      - Performance: performance.md
      - Development: development.md
      - Credits: credits.md
      - Changelog: changelog.md
