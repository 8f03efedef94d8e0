{{- $storage := .Values.storage }}
{{- $claims := dict
      "runs" (list $storage.runsAccessMode $storage.runsSize)
      "manager-state" (list "ReadWriteOnce" $storage.managerSize) }}
{{- if not .Values.subnode.stateClaim }}
  {{- /* `helm upgrade --reuse-values` omits values that the previous chart version did not define. */}}
  {{- $claim := list ($storage.subnodeAccessMode | default "ReadWriteOnce") ($storage.subnodeSize | default "5Gi") }}
  {{- $_ := set $claims "subnode-state" $claim }}
{{- end }}
{{- range $name, $claim := $claims }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "cellfed.metadata" (list $ $name) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # uninstalling must not delete results
spec:
  accessModes: [{{ first $claim }}]
  {{- with $storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ last $claim | quote }} }
{{- end }}
