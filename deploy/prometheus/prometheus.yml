# A sample. The rules and the dashboard rely on the two job names and on the label `cluster`.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager.example.org:9093"]

scrape_configs:
  # The cluster, from every web service. They give the same figures, so queries take the `max`.
  - job_name: rota
    scheme: https
    # tls_config: {ca_file: /etc/prometheus/rota-ca.pem}
    static_configs:
      - targets: ["ctl1:6820", "ctl2:6820"]
        labels: {cluster: main}

  # Each process for itself, at its `monitor_listen`.
  - job_name: rota-services
    scrape_interval: 30s
    static_configs:
      # submit, tracker, accounting, watchdog, and the watchdog's scheduler.
      - targets: ["ctl1:9651", "ctl1:9652", "ctl1:9653", "ctl1:9654", "ctl1:9655"]
        labels: {cluster: main}
      # Agents.
      - targets: ["login1:9656", "node001:9656"]
        labels: {cluster: main}
