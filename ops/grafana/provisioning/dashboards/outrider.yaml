apiVersion: 1
providers:
  - {name: Outrider, type: file, options: {path: /etc/grafana/dashboards}}
