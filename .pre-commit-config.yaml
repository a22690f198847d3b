# The hook runs the linters of .venv, so a commit is checked as CI will check it.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
