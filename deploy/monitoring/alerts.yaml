# Prometheus's alert rules for tokenbus. `namespace` and `job` tell one server's gateways from another's.
groups:
  - name: tokenbus
    rules:
      - alert: TokenbusGatewayDown
        expr: up{job=~".*tokenbus.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} cannot be scraped.

      - alert: TokenbusModelDown
        expr: max by (namespace, job, model) (tokenbus_model_serving) == 0
        for: 2m # the default --recovery-timeout, after which requests fail
        labels: {severity: critical}
        annotations:
          summary: No gateway can serve {{ $labels.model }}. /status has the cause.

      - alert: TokenbusConfigNotInForce
        expr: max by (namespace, job) (tokenbus_config_problems) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The config file, or a part of it, is not in force. /status has the cause.

      - alert: TokenbusRequestsFailing
        expr: |
          sum by (namespace, job, model) (rate(tokenbus_tenant_requests_total{outcome=~"internal|unavailable"}[5m]))
            / sum by (namespace, job, model) (rate(tokenbus_tenant_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the requests to {{ $labels.model }} fail by the server's fault.

      - alert: TokenbusTenantRefused
        expr: |
          sum by (namespace, job, tenant) (rate(tokenbus_tenant_requests_total{outcome="overloaded"}[5m]))
            / sum by (namespace, job, tenant) (rate(tokenbus_tenant_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of the requests of {{ $labels.tenant }} get 429.

      - alert: TokenbusQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, model, le) (rate(tokenbus_model_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests to {{ $labels.model }} wait more than 5 s. Add workers.

      - alert: TokenbusKvCacheFull
        expr: |
          max by (namespace, job, model) (tokenbus_model_kv_blocks{state="used"})
            / max by (namespace, job, model) (tokenbus_model_kv_blocks{state="total"}) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests hold over 95% of the KV cache of {{ $labels.model }}.
