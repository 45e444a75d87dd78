global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Any one tokenizer answers for its whole server, so a second target would count twice.
  - job_name: outrider
    static_configs:
      - targets: ["tokenizer:30000"]
