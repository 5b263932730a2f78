# scripts/generate.py supplies buf/validate/validate.proto, so that no registry is needed.
version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
breaking:
  use:
    - FILE
