{{/* The prefix of the names of one model's objects in one set. Takes root, set and model. */}}
{{- define "tokenbus.modelPrefix" -}}
{{- $whole := printf "%s-%s-%s" .root.Release.Name .set .model -}}
{{- $clean := regexReplaceAll "[^a-z0-9-]" (lower $whole) "-" -}}
{{- /* A StatefulSet's name has at most 52 characters. */ -}}
{{- if and (eq $clean $whole) (le (len $whole) 40) -}}
{{ $whole }}
{{- else -}}
{{ trunc 33 $clean }}-{{ sha256sum $whole | trunc 6 }}
{{- end -}}
{{- end }}

{{- define "tokenbus.releaseLabels" -}}
app.kubernetes.io/name: tokenbus
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The labels that select one workload's pods. Takes root, role and name. */}}
{{- define "tokenbus.labels" -}}
{{ include "tokenbus.releaseLabels" .root }}
app.kubernetes.io/component: {{ .role }}
tokenbus/workload: {{ .name }}
{{- end }}

{{- define "tokenbus.gatewayLabels" -}}
{{ include "tokenbus.labels" (dict "root" . "role" "gateway" "name" (printf "%s-gateway" .Release.Name)) }}
{{- end }}
