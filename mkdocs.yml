site_name: pytest-policyeval
site_description: Evaluate robot policies as tests.
site_dir: build/site
# The built pages also open straight from the disk.
use_directory_urls: false
exclude_docs: /_mkdocs/
hooks:
  - docs/_mkdocs/flags.py
  - docs/_mkdocs/repository_files.py
extra_css: [site.css]
watch: [README.md, pytest_policyeval]

# The site asks nothing of other hosts. So it has no web fonts, no `extra.analytics`, and no `repo_url`, for which the
# theme would call GitHub's API. docs/_mkdocs/theme/main.html has the browser enforce that.
theme:
  name: material
  custom_dir: docs/_mkdocs/theme
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            # Reads the `#:` comments above attributes.
            extensions: [griffe_sphinx]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/first-evaluation.md
      - tutorial/your-own-task.md
      - tutorial/comparing-checkpoints.md
      - tutorial/finding-the-cause.md
      - tutorial/gating-in-ci.md
      - tutorial/where-it-stops-working.md
      - tutorial/finding-a-rare-fall.md
  - How-to:
      - writing-evaluations.md
      - policies.md
      - simulators.md
      - vector-environments.md
      - recipes.md
      - conditions.md
      - built-in-conditions.md
      - sweeps.md
      - search.md
      - pinned-cases.md
      - suites-and-metrics.md
      - safety.md
      - hardware.md
      - verify.md
      - troubleshooting.md
      - training.md
      - trackers.md
      - ci.md
      - cache.md
      - gpu.md
      - many-machines.md
      - stored-baselines.md
      - choosing-checkpoints.md
      - comparing-runs.md
      - leaderboards.md
  - Reference:
      - reference.md
      - api.md
      - results.md
      - limits.md
      - glossary.md
  - Explanation:
      - how-it-works.md
      - statistics.md
      - spot-check.md
      - performance.md
  - Project:
      - development.md
      - CONTRIBUTING.md
      - CHANGELOG.md
