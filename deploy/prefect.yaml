# relight's flows as deployments on a process work pool. Register them with register.sh.
#
# Flows run in the folder where that was called, and a job's relative paths start there. The jobs
# below are examples: put yours in their place, or fill in the form in the UI for a single run.
#
# No deployment has a concurrency_limit. Prefect keeps those leases in memory, so a restart of its
# server would kill the runs that hold one. relight takes turns through storage instead.
name: relight

definitions:
  pool: &pool
    name: relight
  job: &job
    entrypoint: relight.examples.digits:train
    storage: "{{ $RELIGHT_STORAGE }}"
    cluster: auto
    workers: {min: 1, max: 2}

deployments:
  - name: train
    description: Train a job. Give the id of an earlier run to resume it.
    entrypoint: relight.flows.training:train
    work_pool: *pool
    parameters:
      job: *job

  - name: retrain
    description: Train, then promote the model if it beats the promoted one.
    entrypoint: relight.flows.retraining:retrain
    work_pool: *pool
    parameters:
      job:
        <<: *job
        promote: {metric: accuracy, mode: max}
    schedules:
      - slug: nightly
        cron: "0 2 * * *"
        timezone: UTC
        active: false  # turn it on once the job is yours

  - name: recover
    description: Find the runs whose owner has died, and resume them.
    entrypoint: relight.flows.recovery:recover
    work_pool: *pool
    parameters:
      storages: ["{{ $RELIGHT_STORAGE }}"]
      max_recoveries: 3
    schedules:
      - slug: every-minute
        interval: 60
