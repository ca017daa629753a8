{{/* The entries of a TOML table. JSON's strings, numbers, booleans and arrays are also TOML's. */}}
{{- define "tokenbus.tomlEntries" -}}
{{- range $key, $value := . }}
{{ toJson $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{/* The config file of one set, without tenants. Takes root and set. */}}
{{- define "tokenbus.configFile" -}}
{{- $values := .root.Values -}}
{{- $names := keys $values.models | sortAlpha -}}
{{- with $values.defaultModel -}}
{{- if not (has . $names) }}{{ fail (printf "defaultModel is %s, which is not among the models" .) }}{{ end -}}
{{- $names = prepend (without $names .) . -}}
{{- end -}}
graceful-termination-timeout = {{ int $values.drain.streamSeconds }}
{{- include "tokenbus.tomlEntries" $values.settings }}
{{- range $name := $names }}
{{- $model := get $values.models $name }}

[models.{{ toJson $name }}]
bus = "tcp://{{ include "tokenbus.modelPrefix" (dict "root" $.root "set" $.set "model" $name) }}-scheduler"
{{- include "tokenbus.tomlEntries" $model.settings }}
{{- with $model.adapters }}

[models.{{ toJson $name }}.adapters]
{{- include "tokenbus.tomlEntries" . }}
{{- end }}
{{- end }}
{{- end }}
