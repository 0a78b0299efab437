# Notifications on relight's events. Make a notification block in the UI (Slack, email, ...), put
# its id below, and run:
#   prefect automation create --from-file deploy/automations.yaml
automations:
  - name: relight, a run ended badly
    trigger:
      type: event
      posture: Reactive
      expect: [relight.run.ended]
      match:
        prefect.resource.id: relight.run.*
        relight.status: [ERRORED, CRASHED]
    actions:
      - &notify
        type: send-notification
        block_document_id: 00000000-0000-0000-0000-000000000000
        subject: "{{ event.resource['relight.name'] }} is {{ event.resource['relight.status'] }}"
        body: "{{ event.event }} for {{ event.resource.id }}: {{ event.payload }}"

  - name: relight, a run keeps losing its workers
    trigger:
      type: event
      posture: Reactive
      expect: [relight.attempt.failed, relight.attempt.preempted]
      match:
        prefect.resource.id: relight.run.*
      for_each: [prefect.resource.id]
      threshold: 5
      within: 3600
    actions:
      - <<: *notify
        subject: "{{ event.resource['relight.name'] }} has restarted five times in an hour"

  - name: relight, a model was promoted
    trigger:
      type: event
      posture: Reactive
      expect: [relight.model.promoted]
      match:
        prefect.resource.id: relight.run.*
    actions:
      - <<: *notify
        subject: "{{ event.resource['relight.name'] }} has a new model"
