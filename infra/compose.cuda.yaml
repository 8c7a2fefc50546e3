# Gives the worker a GPU: docker compose -f compose.yaml -f compose.cuda.yaml up
services:
  sluice:
    image: sluice:cuda
    build: { target: cuda }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
