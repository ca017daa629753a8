{{- /* The metrics need no key, so they have a Service of their own, which no load balancer publishes. */ -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- include "tokenbus.gatewayLabels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "tokenbus.gatewayLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ merge (include "tokenbus.releaseLabels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "tokenbus.gatewayLabels" . | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
