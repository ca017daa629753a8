{{- /* Only this release's pods reach its inner services, and only on the ports of the buses and of KV transfer. */ -}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-bus
  labels: {{- include "tokenbus.releaseLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenbus.releaseLabels" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [gateway]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "tokenbus.releaseLabels" . | nindent 14 }}
      ports:
        - {protocol: TCP, port: 5602, endPort: 7601}
        - {protocol: TCP, port: 7700, endPort: 7763}
{{- end }}
