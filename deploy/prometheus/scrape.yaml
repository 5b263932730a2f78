# An example Prometheus configuration for the Kubernetes manifests.
scrape_configs:
  - job_name: rewarm
    scheme: https
    tls_config: {ca_file: /etc/rewarm/ca.crt, server_name: rewarm-server.rewarm.svc}
    # Use a viewer token for the namespace "*" from the servers' tokens file: it works while Redis is down.
    authorization: {credentials_file: /etc/rewarm/prometheus.token}
    dns_sd_configs:
      - {names: [rewarm-server.rewarm.svc], type: A, port: 7415}
