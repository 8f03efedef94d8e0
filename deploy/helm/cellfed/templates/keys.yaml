{{- /* The files that `cellfed keys` writes, as one Secret per role. All are generated together, once. */}}
{{- $roles := list "central" "manager" "subnode" "redis" }}
{{- $secrets := dict }}
{{- range $roles }}
  {{- $role := . }}
  {{- with lookup "v1" "Secret" $.Release.Namespace (include "cellfed.name" (list $ (printf "%s-keys" $role))) }}
    {{- $_ := set $secrets $role .data }}
  {{- end }}
{{- end }}

{{- if not $secrets }}
  {{- $authority := genCA "cellfed" 3650 }}
  {{- $identities := dict }}
  {{- range list "central-node" "ai-mgmt-node" "redis" }}
    {{- $signed := genSignedCert . nil (list .) 3650 $authority }}
    {{- $_ := set $identities . (dict "certificate" $signed.Cert "private_key" $signed.Key) }}
  {{- end }}
  {{- $tokens := dict }}
  {{- range list "join_token" "operator_token" "management_token" "redis_password" }}
    {{- $_ := set $tokens . (randAlphaNum 48) }}
  {{- end }}
  {{- range $role, $entries := dict
        "central" (merge (dict) $tokens (get $identities "central-node"))
        "manager" (merge (pick $tokens "management_token") (get $identities "ai-mgmt-node"))
        "subnode" (pick $tokens "join_token") }}
    {{- $document := merge (dict "format_version" 1 "authority" $authority.Cert) $entries }}
    {{- $_ := set $secrets $role (dict "keys.json" (toJson $document | b64enc)) }}
  {{- end }}
  {{- $_ := set $secrets "redis" (dict
        "redis.conf" (printf "requirepass %s\n" $tokens.redis_password | b64enc)
        "certificate.pem" ($identities.redis.certificate | b64enc)
        "private_key.pem" ($identities.redis.private_key | b64enc)
        "authority.pem" ($authority.Cert | b64enc)) }}
{{- else if ne (len $secrets) (len $roles) }}
  {{- fail (printf "only some of the key Secrets exist (%s); restore the rest, or reinstall" (keys $secrets | sortAlpha | join ", ")) }}
{{- end }}

{{- range $role, $files := $secrets }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "cellfed.metadata" (list $ (printf "%s-keys" $role)) | nindent 2 }}
data: {{ toJson $files }}
{{- end }}
