apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tokenbus.releaseLabels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tokenbus.gatewayLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: sdk, port: 5555, targetPort: sdk}
