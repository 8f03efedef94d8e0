# An override file for docker-compose.yml, so its paths are relative to the repository root.

x-code: &code ./examples/own-method:/code:ro

# All three node types run a part of a method. The central node loads the plugin files that the scenario lists.
x-with-plugins: &with-plugins
  image: &with-torch ${CELLFED_IMAGE:-cellfed:local} # from_flower.py imports torch, which the server image lacks
  environment:
    CELLFED_PLUGINS: /code/feddyn.py:/code/from_flower.py
  volumes: [*code]

services:
  central-node:
    image: *with-torch
    command: >-
      cellfed central-node /code/methods.toml --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464
      --manager ai-mgmt-node:50052 --redis rediss://redis:6379
    volumes: [*code]
  ai-mgmt-node: *with-plugins
  subnode: *with-plugins
