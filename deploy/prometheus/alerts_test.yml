# Every rule is seen quiet, and then firing.
rule_files: [alerts.yml]
evaluation_interval: 15s

tests:
  - name: a stall fires once for two web services, and resolves
    interval: 15s
    input_series:
      - {series: 'rota_scheduler_last_cycle_age_seconds{cluster="a",instance="1"}', values: 0 5 10 15 0}
      - {series: 'rota_scheduler_last_cycle_age_seconds{cluster="a",instance="2"}', values: 0 5 10 16 0}
      - {series: 'rota_store_up{cluster="a",instance="1"}', values: 1x4}
      - {series: 'rota_store_up{cluster="a",instance="2"}', values: 1x4}
    alert_rule_test:
      - {alertname: RotaSchedulerStalled, eval_time: 30s}
      - alertname: RotaSchedulerStalled
        eval_time: 45s
        exp_alerts:
          - exp_labels: {cluster: a, severity: critical}
            exp_annotations: {summary: "No cycle has finished for 15s, so no job starts."}
      - {alertname: RotaSchedulerStalled, eval_time: 1m}

  - name: an outage of Redis is one alert, and not also a stall
    interval: 15s
    input_series:
      - {series: rota_scheduler_last_cycle_age_seconds, values: 0+15x5}
      - {series: rota_store_up, values: 1 0x5}
    alert_rule_test:
      - {alertname: RotaStoreUnreachable, eval_time: 15s}
      - {alertname: RotaSchedulerStalled, eval_time: 30s}
      - alertname: RotaStoreUnreachable
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Redis does not answer, so no job is accepted or started."}

  - name: a cluster that never had a scheduler
    interval: 1m
    input_series:
      - {series: 'rota_scheduler_cycles_total{cluster="a"}', values: 0 0 0}
      - {series: 'rota_scheduler_cycles_total{cluster="b"}', values: 0 9 99}
    alert_rule_test:
      - {alertname: RotaSchedulerMissing, eval_time: 30s}
      - alertname: RotaSchedulerMissing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {cluster: a, severity: critical}
            exp_annotations: {summary: No scheduler has ever finished a cycle.}

  - name: one web service that reaches submit is enough
    interval: 1m
    input_series:
      - {series: 'rota_submit_up{instance="1"}', values: 0 0 0 0}
      - {series: 'rota_submit_up{instance="2"}', values: 1 1 0 0}
    alert_rule_test:
      - {alertname: RotaSubmitUnreachable, eval_time: 2m}
      - alertname: RotaSubmitUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No submit service gives the cluster's figures. It, NATS or Redis is away.

  - name: the web services stop answering
    interval: 1m
    input_series:
      - {series: 'up{job="rota",cluster="a",instance="1"}', values: 0x6}
      - {series: 'up{job="rota",cluster="a",instance="2"}', values: 1 1 1 0x3}
      - {series: 'up{job="other"}', values: 0x6}
    alert_rule_test:
      - {alertname: RotaMetricsAbsent, eval_time: 3m}
      - alertname: RotaMetricsAbsent
        eval_time: 4m
        exp_alerts:
          - exp_labels: {cluster: a, severity: critical}
            exp_annotations: &blind
              summary: No web service is being scraped, so the other rules see nothing.
      - {alertname: RotaServiceDown, eval_time: 4m}
      - alertname: RotaServiceDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: rota, cluster: a, instance: "1", severity: warning}
            exp_annotations: {summary: 1 does not answer.}

  - name: nothing is scraped at all
    alert_rule_test:
      - alertname: RotaMetricsAbsent
        eval_time: 2m
        exp_alerts:
          - {exp_labels: {job: rota, severity: critical}, exp_annotations: *blind}

  - name: a scrape job of another name is not taken for none
    interval: 1m
    input_series:
      - {series: 'rota_submit_up{job="batch"}', values: 1x3}
    alert_rule_test:
      - {alertname: RotaMetricsAbsent, eval_time: 3m}

  - name: a watchdog's alert keeps its name and severity
    interval: 1m
    input_series:
      - {series: 'rota_alerts_firing{name="StoreFull",severity="critical"}', values: 0 1 0}
    alert_rule_test:
      - {alertname: RotaWatchdogAlert, eval_time: 30s}
      - alertname: RotaWatchdogAlert
        eval_time: 1m
        exp_alerts:
          - exp_labels: {name: StoreFull, severity: critical}
            exp_annotations: {summary: "StoreFull is firing: see `rota alerts -v`."}
      - {alertname: RotaWatchdogAlert, eval_time: 2m}

  - name: one restart is reported for a while, and one takeover is not flapping
    interval: 1m
    input_series:
      - {series: 'rota_scheduler_restarts_total{cause="crashed"}', values: 3 3 4x20}
      - {series: 'rota_scheduler_restarts_total{cause="stalled"}', values: 7x22}
      - {series: rota_scheduler_leader_changes_total, values: 5 5 6x12 7+1x7}
    alert_rule_test:
      - {alertname: RotaSchedulerRestarted, eval_time: 1m}
      - alertname: RotaSchedulerRestarted
        eval_time: 3m
        exp_alerts:
          - exp_labels: {cause: crashed, severity: warning}
            exp_annotations: {summary: "A scheduler crashed, and its watchdog restarted it."}
      - {alertname: RotaSchedulerRestarted, eval_time: 13m}
      - {alertname: RotaLeaderFlapping, eval_time: 13m}
      - alertname: RotaLeaderFlapping
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The lead keeps passing from one scheduler to another.}

  - name: conditions that matter only when they last
    interval: 1m
    input_series:
      - {series: rota_scheduler_standbys, values: 0x61}
      - {series: rota_scheduler_paused, values: 1x61}
      - {series: rota_accounting_lag_seconds, values: 0+60x61}
      - {series: 'rota_service_ready{instance="ctl1:9651",need="NATS"}', values: 0x61}
    alert_rule_test:
      - {alertname: RotaServiceNotReady, eval_time: 4m}
      - alertname: RotaServiceNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: "ctl1:9651", need: NATS, severity: warning}
            exp_annotations: {summary: "ctl1:9651 is not ready: NATS."}
      - {alertname: RotaAccountingLagging, eval_time: 5m}
      - alertname: RotaAccountingLagging
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: History is 6m 0s behind the event log.}
      - {alertname: RotaNoStandby, eval_time: 14m}
      - alertname: RotaNoStandby
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: No scheduler is ready to take over.}
      - {alertname: RotaSchedulingPaused, eval_time: 59m}
      - alertname: RotaSchedulingPaused
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Scheduling has been paused for an hour. `sdiag` says by whom."}

  - name: the slow phase is named
    interval: 1m
    input_series:
      - {series: 'rota_scheduler_cycle_phase_seconds_bucket{phase="plan",le="0.25"}', values: 0+100x15}
      - {series: 'rota_scheduler_cycle_phase_seconds_bucket{phase="plan",le="1.0"}', values: 0+100x15}
      - {series: 'rota_scheduler_cycle_phase_seconds_bucket{phase="plan",le="+Inf"}', values: 0+100x15}
      - {series: 'rota_scheduler_cycle_phase_seconds_bucket{phase="commit",le="0.25"}', values: 0+90x15}
      - {series: 'rota_scheduler_cycle_phase_seconds_bucket{phase="commit",le="1.0"}', values: 0+100x15}
      - {series: 'rota_scheduler_cycle_phase_seconds_bucket{phase="commit",le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - {alertname: RotaSlowCycles, eval_time: 9m}
      - alertname: RotaSlowCycles
        eval_time: 12m
        exp_alerts:
          - exp_labels: {phase: commit, severity: warning}
            exp_annotations: {summary: One cycle in a hundred spends over 0.5 s in the phase commit.}

  - name: a few silent nodes are routine, and a fifth are not
    interval: 1m
    input_series:
      - {series: 'rota_nodes{state="idle"}', values: 60x16}
      - {series: 'rota_nodes{state="mixed"}', values: 40x16}
      - {series: 'rota_nodes_flagged{flag="not_responding"}', values: 5x8 20x7}
    alert_rule_test:
      - {alertname: RotaNodesNotResponding, eval_time: 8m}
      - alertname: RotaNodesNotResponding
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 20% of the nodes do not respond.}

  - name: alerts that a watchdog cannot deliver
    interval: 1m
    input_series:
      - {series: 'rota_watchdog_alerts_firing{name="AlertsUndelivered",instance="1"}', values: 0 1}
      - {series: 'rota_watchdog_alerts_firing{name="NodeDown",instance="1"}', values: 1 1}
    alert_rule_test:
      - {alertname: RotaAlertsUndelivered, eval_time: 30s}
      - alertname: RotaAlertsUndelivered
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: An Alertmanager does not take the watchdogs' alerts. `rota alerts` has them.
