# Build this image from deploy/Dockerfile and push it to a registry that the cluster can pull from.
image: cellfed:local
# The image built with --build-arg TORCH=no. The viewer uses it. The central node and the management node use it unless
# they may require torch: if `data` is set, or the settings include personalization.similarity_of.
serverImage: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The name of a built-in scenario, or a scenario file under /data.
scenario: positioning
# Setting overrides, each as KEY=VALUE, as for `--set`.
settings: []
# The number of subnodes that must join before training starts. Additional replicas attach during training.
founders: 6
# Minimum round duration, which leaves time to observe the run and attach subnodes; 0 runs at full speed.
minRoundSeconds: 5
# Change this value to start a new run with the same settings.
attempt: 1

# A volume source, such as {configMap: {name: NAME}}, which the nodes mount read-only at /data.
data: {}
# Python files under /data, for the management node, the subnodes, and the central nodes if there are several.
plugins: []

storage:
  # Empty selects the cluster's default storage class.
  className: ""
  # With ReadWriteOnce, the viewer and the node that writes the runs are scheduled on the same host.
  runsAccessMode: ReadWriteOnce
  runsSize: 5Gi
  managerSize: 2Gi
  # The subnodes share one claim, so that a shard's state is available to the next pod that leases the shard.
  # ReadWriteOnce schedules all subnodes on one host; ReadWriteMany allows several hosts.
  subnodeAccessMode: ReadWriteOnce
  subnodeSize: 5Gi

centralNode:
  # One central node per cell. With several, the management node loads the scenario and writes the run directory.
  count: 1
  # With several central nodes: each cell's HOST:PORT, to which subnodes are redirected. The default is the address of
  # the cell's Service, which is reachable only inside the cluster.
  addresses: []
  resources:
    requests: { cpu: 250m, memory: 256Mi }
  # NodePort or LoadBalancer accepts invited subnodes from outside the cluster.
  serviceType: ClusterIP

aiMgmtNode:
  resources:
    requests: { cpu: 250m, memory: 256Mi }

subnode:
  replicas: 6
  resources:
    requests: { cpu: 250m, memory: 512Mi }
  # The name of an existing ReadWriteMany claim to use instead of the chart's claim.
  stateClaim: ""

redis:
  image: redis:7
  resources:
    requests: { cpu: 50m, memory: 64Mi }

viewer:
  resources:
    requests: { cpu: 50m, memory: 128Mi }
  # The viewer has no authentication, so it listens on loopback, for `kubectl port-forward` only.
  # With false, every pod can read each subnode's exact metrics and which subnodes were sampled, even under [privacy].
  isolated: true
  # Host names, other than localhost, that browsers use to access the viewer.
  allowHosts: []
