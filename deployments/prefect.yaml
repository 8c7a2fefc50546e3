# Sluice's deployments. `sluice serve` applies this file, and so does, on a team's own server:
#
#   prefect deploy --all --no-prompt --prefect-file deployments/prefect.yaml
#
# A work pool serves one store. The runs read their settings (SLUICE_STORE and so on) from its environment.
name: sluice

# Workers have Sluice installed, so there is nothing to build, push or pull.
build: null
push: null
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  # The same as the setting work_pool. The deployments are named after it.
  pool: &pool sluice

deployments:
  - name: *pool
    entrypoint: sluice.flows.inbox.arrival
    description: Takes one batch in the inbox through the gate.
    work_pool:
      name: *pool
    triggers:
      - type: event
        name: sluice-arrival
        expect: [sluice.batch.arrived]
        match:
          sluice.work-pool: *pool
        for_each: [prefect.resource.id]
        parameters:
          dataset: "{{ event.payload.dataset }}"
          batch: "{{ event.payload.batch }}"

  - name: *pool
    entrypoint: sluice.flows.inbox.sweep
    description: Starts a run for each batch in the inbox that was missed.
    work_pool:
      name: *pool
      job_variables:
        gpus: 0 # Read by infra/kubernetes/work-pool.json; a process pool ignores it.
    schedules:
      - cron: "*/10 * * * *"
