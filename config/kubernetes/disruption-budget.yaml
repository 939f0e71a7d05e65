apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: skillgate
  labels: {app.kubernetes.io/name: skillgate}
spec:
  maxUnavailable: 1
  # No pod is ready while the database is down, and that should not block draining a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: skillgate}
