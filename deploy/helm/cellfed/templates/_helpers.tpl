{{/* Most of these templates take the argument (list $ NAME). */}}

{{- define "cellfed.name" -}}
{{- $release := (first .).Release.Name -}}
{{- if gt (len $release) 40 }}{{ fail "the release's name may have at most 40 characters" }}{{ end -}}
{{ $release }}-{{ last . }}
{{- end }}

{{/* A Job's pod template is immutable, so a hash of the values in the name replaces all Jobs together on a change. */}}
{{- define "cellfed.jobName" -}}
{{- $root := first . -}}
{{- $fixed := omit (deepCopy $root.Values) "viewer" "redis" "storage" -}}
{{- $_ := unset $fixed.subnode "replicas" -}}
{{- $_ = unset $fixed.centralNode "serviceType" -}}
{{ include "cellfed.name" . }}-{{ list $fixed $root.Chart.Version | toJson | sha256sum | trunc 6 }}
{{- end }}

{{- define "cellfed.labels" -}}
app.kubernetes.io/name: cellfed
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "cellfed.metadata" -}}
name: {{ include "cellfed.name" . }}
labels: {{- include "cellfed.labels" . | nindent 2 }}
{{- end }}

{{- define "cellfed.scraped" -}}
prometheus.io/scrape: "true"
prometheus.io/port: "9464"
{{- end }}

{{- define "cellfed.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "cellfed.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/* The chart cannot inspect a scenario or plugin under /data, which may require torch on any node. */}}
{{- define "cellfed.container" -}}
{{- $values := (first .).Values -}}
{{- $mayNeedTorch := or $values.data $values.plugins (contains "similarity_of" (join " " $values.settings)) -}}
{{- $hasTorch := or (eq (last .) "subnode") (and $mayNeedTorch (ne (last .) "viewer")) -}}
image: {{ and (not $hasTorch) $values.serverImage | default $values.image | quote }}
imagePullPolicy: {{ $values.imagePullPolicy }}
command: [cellfed]
{{ include "cellfed.confined" . }}
{{- end }}

{{/* Kubernetes' built-in gRPC probe does not support TLS. The argument is the port. */}}
{{- define "cellfed.probes" -}}
{{- $check := dict "command" (list "cellfed" "health" (printf "127.0.0.1:%d" .)) | toJson -}}
startupProbe: { exec: {{ $check }}, periodSeconds: 5, timeoutSeconds: 15, failureThreshold: 120 }
livenessProbe: { exec: {{ $check }}, periodSeconds: 30, timeoutSeconds: 15, failureThreshold: 10 }
{{- end }}

{{- define "cellfed.keysVolume" -}}
- name: keys
  secret: { secretName: {{ include "cellfed.name" (list (first .) (printf "%s-keys" (last .))) }}, defaultMode: 288 } # 0440
{{- end }}

{{- define "cellfed.nodeVolumes" -}}
{{ include "cellfed.keysVolume" . }}
- { name: tmp, emptyDir: {} }
{{- with (first .).Values.data }}
- {{ merge (dict "name" "data") . | toJson }}
{{- end }}
{{- end }}

{{- define "cellfed.nodeMounts" -}}
- { name: keys, mountPath: /keys/{{ last . }}, readOnly: true }
- { name: tmp, mountPath: /tmp }
{{- if and (eq (last .) "central") (not (include "cellfed.hasCells" (first .))) }}
{{- /* A single central node stores the revocations, which must persist across pod restarts. */}}
- { name: runs, mountPath: /state, subPath: .central-state }
{{- else }}
- { name: state, mountPath: /state }
{{- end }}
{{- if (first .).Values.data }}
- { name: data, mountPath: /data, readOnly: true }
{{- end }}
{{- end }}

{{- define "cellfed.plugins" -}}
{{- range .Values.plugins }}
- {{ printf "--plugin=%s" . | quote }}
{{- end }}
{{- end }}

{{/* Non-empty with several central nodes. After `helm upgrade --reuse-values`, centralNode.count may be unset. */}}
{{- define "cellfed.hasCells" -}}
{{ if gt (int .Values.centralNode.count) 1 }}yes{{ end }}
{{- end }}

{{/* Applies to the node that coordinates the rounds. */}}
{{- define "cellfed.settings" -}}
- --set=federation.subnodes={{ int .Values.founders }}
- --set=federation.min_round_s={{ .Values.minRoundSeconds }}
{{- if include "cellfed.hasCells" . }}
- --set=federation.central_nodes={{ int .Values.centralNode.count }}
{{- end }}
{{- range .Values.settings }}
{{- if contains "federation.central_nodes" . }}{{ fail "give the number of central nodes as centralNode.count" }}{{ end }}
- {{ printf "--set=%s" . | quote }}
{{- end }}
{{- end }}

{{- define "cellfed.runsVolume" -}}
- name: runs
  persistentVolumeClaim: { claimName: {{ include "cellfed.name" (list . "runs") }} }
{{- end }}

{{/* The argument is a set of labels. The first matching pod runs on any host, and the rest on the same host. */}}
{{- define "cellfed.beside" -}}
affinity:
  podAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels: {{- . | nindent 12 }}
{{- end }}

{{- define "cellfed.mountsRuns" -}}
cellfed/mounts-runs: {{ .Release.Name | quote }}
{{- end }}

{{- define "cellfed.besideRuns" -}}
{{- if eq .Values.storage.runsAccessMode "ReadWriteOnce" -}}
{{ include "cellfed.beside" (include "cellfed.mountsRuns" .) }}
{{- end }}
{{- end }}
