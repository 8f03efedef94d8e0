# Three cells with one central node each: docker compose -f docker-compose.cells.yml up -d
# To add a cell, add another central node service and increase federation.central_nodes.

name: cellfed-cells

x-cell: &cell
  extends: { file: docker-compose.yml, service: central-node }
  # Subnodes connect to this alias, which resolves to any running central node. That node redirects them to their cells.
  networks:
    default: { aliases: [central-node] }
  volumes:
    - runs:/runs:ro # for the operator's commands

services:
  keys:
    extends: { file: docker-compose.yml, service: keys }
  redis:
    extends: { file: docker-compose.yml, service: redis }
  viewer:
    extends: { file: docker-compose.yml, service: viewer }

  # With several cells, the management node loads the scenario and writes the run directory.
  ai-mgmt-node:
    extends: { file: docker-compose.yml, service: ai-mgmt-node }
    command: >-
      cellfed ai-mgmt-node --scenario "${CELLFED_SCENARIO:-handover}" --listen 0.0.0.0:50052 --metrics 0.0.0.0:9464
    environment:
      CELLFED_SET: >-
        federation.central_nodes=3 federation.subnodes=${CELLFED_SUBNODES:-6} federation.min_round_s=5 ${CELLFED_SET:-}
    volumes:
      - runs:/runs

  central-node-0:
    <<: *cell
    command: >-
      cellfed central-node --cell 0 --advertise central-node-0:50051 --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464
      --manager ai-mgmt-node:50052 --redis rediss://redis:6379

  central-node-1:
    <<: *cell
    command: >-
      cellfed central-node --cell 1 --advertise central-node-1:50051 --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464
      --manager ai-mgmt-node:50052 --redis rediss://redis:6379

  central-node-2:
    <<: *cell
    command: >-
      cellfed central-node --cell 2 --advertise central-node-2:50051 --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464
      --manager ai-mgmt-node:50052 --redis rediss://redis:6379

  subnode:
    extends: { file: docker-compose.yml, service: subnode }
    depends_on: !override
      central-node-0: { condition: service_healthy }
      central-node-1: { condition: service_healthy }
      central-node-2: { condition: service_healthy }

networks:
  viewer:

volumes:
  runs:
  central-keys:
  manager-keys:
  subnode-keys:
  redis-keys:
  central-state:
  manager-state:
  subnode-state:
