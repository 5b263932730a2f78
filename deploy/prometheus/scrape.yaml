# An example of Prometheus's settings, for the Kubernetes manifests.
scrape_configs:
  - job_name: rewarm
    scheme: https
    tls_config: {ca_file: /etc/rewarm/ca.crt, server_name: rewarm-server.rewarm.svc}
    # A viewer of the namespace "*" in the servers' tokens file, which works while Redis is away.
    authorization: {credentials_file: /etc/rewarm/prometheus.token}
    dns_sd_configs:
      - {names: [rewarm-server.rewarm.svc], type: A, port: 7415}
