{{- /* The first set's file, and the tenants. No other pod needs those, or mounts their keys. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "tokenbus.gatewayLabels" . | nindent 4 }}
data:
  fleet.toml: |
    {{- include "tokenbus.configFile" (dict "root" . "set" (first .Values.sets).name) | nindent 4 }}
    {{- range $name, $limits := .Values.tenants }}

    [tenants.{{ toJson $name }}]
    keys-file = "/keys/tenant-{{ $name }}"
    {{- include "tokenbus.tomlEntries" $limits | replace "\n" "\n    " }}
    {{- end }}
