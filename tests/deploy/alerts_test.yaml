# For `promtool test rules`. Each case has a series that must fire, beside one that must not.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tokenbus-metrics", instance="a"}', values: 1 0 0 0}
      - {series: 'up{job="tokenbus-metrics", instance="b"}', values: 1 0 1 0}
      - {series: 'up{job="other", instance="c"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: TokenbusGatewayDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: tokenbus-metrics, instance: a}
            exp_annotations: {summary: The gateway a cannot be scraped.}

  - interval: 1m
    input_series:
      - {series: 'tokenbus_model_serving{model="chat", instance="a"}', values: 1 0 0 0}
      - {series: 'tokenbus_model_serving{model="embed", instance="a"}', values: 0 0 0 0}
      - {series: 'tokenbus_model_serving{model="embed", instance="b"}', values: 1 1 1 1}
    alert_rule_test:
      - {alertname: TokenbusModelDown, eval_time: 2m, exp_alerts: []}
      - alertname: TokenbusModelDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, model: chat}
            exp_annotations: {summary: No gateway can serve chat. /status has the cause.}

  - interval: 1m
    input_series:
      - {series: 'tokenbus_config_problems{job="wrong"}', values: 1+0x6}
      - {series: 'tokenbus_config_problems{job="mended"}', values: 1 1 1 0 0 0 0}
    alert_rule_test:
      - alertname: TokenbusConfigNotInForce
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: wrong}
            exp_annotations: {summary: "The config file, or a part of it, is not in force. /status has the cause."}

  - interval: 1m
    input_series:
      - {series: 'tokenbus_tenant_requests_total{model="chat", tenant="a", outcome="finished"}', values: 0+90x20}
      - {series: 'tokenbus_tenant_requests_total{model="chat", tenant="a", outcome="unavailable"}', values: 0+9x20}
      - {series: 'tokenbus_tenant_requests_total{model="chat", tenant="a", outcome="overloaded"}', values: 0+1x20}
      - {series: 'tokenbus_tenant_requests_total{model="embed", tenant="b", outcome="internal"}', values: 0+1x20}
      - {series: 'tokenbus_tenant_requests_total{model="embed", tenant="b", outcome="overloaded"}', values: 0+99x20}
    alert_rule_test:
      - alertname: TokenbusRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: chat}
            exp_annotations: {summary: Over 5% of the requests to chat fail by the server's fault.}
      - alertname: TokenbusTenantRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: b}
            exp_annotations: {summary: Over 10% of the requests of b get 429.}

  - interval: 1m
    input_series:
      - {series: 'tokenbus_model_queue_time_seconds_bucket{model="chat", le="5"}', values: 0+90x20}
      - {series: 'tokenbus_model_queue_time_seconds_bucket{model="chat", le="10"}', values: 0+100x20}
      - {series: 'tokenbus_model_queue_time_seconds_bucket{model="chat", le="+Inf"}', values: 0+100x20}
      - {series: 'tokenbus_model_queue_time_seconds_bucket{model="embed", le="5"}', values: 0+97x20}
      - {series: 'tokenbus_model_queue_time_seconds_bucket{model="embed", le="10"}', values: 0+100x20}
      - {series: 'tokenbus_model_queue_time_seconds_bucket{model="embed", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: TokenbusQueueSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat}
            exp_annotations: {summary: Over 5% of the requests to chat wait more than 5 s. Add workers.}

  - interval: 1m
    input_series:
      - {series: 'tokenbus_model_kv_blocks{model="chat", state="used"}', values: 99+0x20}
      - {series: 'tokenbus_model_kv_blocks{model="chat", state="total"}', values: 100+0x20}
      - {series: 'tokenbus_model_kv_blocks{model="idle", state="used"}', values: 1+0x20}
      - {series: 'tokenbus_model_kv_blocks{model="idle", state="cached"}', values: 99+0x20}
      - {series: 'tokenbus_model_kv_blocks{model="idle", state="total"}', values: 100+0x20}
      - {series: 'tokenbus_model_kv_blocks{model="embed", state="used"}', values: 0+0x20}
      - {series: 'tokenbus_model_kv_blocks{model="embed", state="total"}', values: 0+0x20}
    alert_rule_test:
      - alertname: TokenbusKvCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat}
            exp_annotations: {summary: Requests hold over 95% of the KV cache of chat.}
